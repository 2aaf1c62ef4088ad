"""A process that has joined other ranks stands in for one beside a GPU: neither may fork."""

import itertools
import os
import shutil
import time
from contextlib import closing, suppress

import psutil
import pytest
import torch
import torch.distributed as dist

from data_shards import DataError, Stream, View, eval_batches, open_images, pack, train_batches
from data_shards.loaders import workers
from data_shards.processes import JOB_SIGNALS

VIEWS = {"plain": View(32), "weak": View(24, scale=(0.3, 1), flip=0.5)}


@pytest.fixture(scope="module", autouse=True)
def no_fork_in_a_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fork", lambda: pytest.fail("a rank forked"))
        yield
    dist.destroy_process_group()
    workers._SERVER.stop()


def training(images, count):
    streams = {"source": Stream(images, 12, VIEWS), "target": Stream(images.subset(range(9)), 5, {"small": View(8)})}
    return closing(train_batches(streams, loader="workers", seed=3, start_step=2, device="cpu", workers=count))


def pixels(steps, count):
    batches = (batch for step in itertools.islice(steps, count) for batch in step.values())
    return torch.cat([view.flatten() for batch in batches for view in batch.views.values()])


def evaluated(images, count):
    return torch.cat([batch.views["eval"] for batch in eval_batches(images, View(16), 8, device="cpu", workers=count)])


def server_and_workers():
    (server,) = (
        child for child in psutil.Process().children() if "data_shards.fork_server" in " ".join(words_of(child))
    )
    return server, server.children()


def words_of(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []


def eventually(is_true):
    return any(is_true() or time.sleep(0.02) for _ in range(3000))


def test_packing_and_a_lone_short_pass_need_no_process(pets, photos, tmp_path):
    workers._SERVER.stop()
    assert len(pack(pets, tmp_path / "out", shard_size=1, workers=2)) == 4
    assert torch.equal(evaluated(photos, 2), evaluated(photos, 0)) and not workers._SERVER.is_running


def test_one_server_serves_training_and_evaluation_through_the_jobs_signals(photos):
    with training(photos, 2) as steps, training(photos, 0) as expected:
        assert torch.equal(pixels(steps, 6), pixels(expected, 6))
        server, its_workers = server_and_workers()
        for process, number in itertools.product([server, *its_workers], JOB_SIGNALS):
            process.send_signal(number)
        assert torch.equal(evaluated(photos, 2), evaluated(photos, 0))
        assert torch.equal(pixels(steps, 8), pixels(expected, 8))
    assert eventually(lambda: server_and_workers() == (server, []))


def test_a_dead_worker_is_reported(photos):
    with training(photos, 1) as steps:
        next(steps)
        assert eventually(lambda: len(server_and_workers()[1]) == 1)
        server_and_workers()[1][0].kill()
        with pytest.raises(RuntimeError, match="A data worker died"):
            pixels(steps, 8)


@pytest.mark.parametrize("length", [None, 100])  # found by a worker, and by the server
def test_damage_reaches_the_trainer_as_a_message(photos, tmp_path, length):
    images = open_images(str(shutil.copytree(photos.packs[0].folder, tmp_path / "copy")))
    shard = tmp_path / "copy/shard-00001.tar"
    shard.write_bytes(bytes(shard.stat().st_size)[:length])
    with training(images, 2) as steps, pytest.raises(DataError, match=r"shard-00001\.tar"):
        pixels(steps, 8)


def test_the_server_and_its_workers_end_when_the_trainer_is_gone(photos):
    with training(photos, 2) as steps:
        pixels(steps, 2)
        server, its_workers = server_and_workers()
        workers._SERVER._socket.close()  # all that the server sees of a kill
        assert its_workers and eventually(lambda: not any(map(words_of, [server, *its_workers])))
