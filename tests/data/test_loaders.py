import io
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from data_shards import DataError, Stream, View, choose_loader, eval_batches, eval_pixels, open_images, train_batches
from data_shards.loaders import api, reduced
from data_shards.loaders.reduced import least_size
from data_shards.loaders.schedule import Schedule
from data_shards.processes import JOB_SIGNALS, map_in_order, map_in_threads

REPOSITORY = Path(__file__).resolve().parents[2]
HAS_DALI = bool(find_spec("nvidia") and find_spec("nvidia.dali"))
DALI = pytest.param("dali", marks=pytest.mark.skipif(not HAS_DALI, reason="needs the dali extra"))
LOADERS = ["memory", "workers", DALI]
JITTER = View(32, jitter=0.8, brightness=0.8, contrast=0.8, saturation=0.8, hue=0.2, greyscale=0.2)
VIEWS = {
    "plain": View(32),
    "weak": View(24, crop_fraction=0.8, random_crop=True, flip=0.5, rotate=15, translate=0.1, zoom=0.1, shear=5),
    "strong": replace(JITTER, scale=(0.2, 1), flip=0.5, blur=0.5),
    "redrawn": View(32, convolve=0.3, noise=0.5, erase=0.4),
}


def steps_of(images, count, batch_size=12, views=VIEWS, **options):
    options = {"loader": "workers", "seed": 3, "start_step": 0, "device": "cpu", "workers": 0, **options}
    with closing(train_batches({"source": Stream(images, batch_size, views, 2)}, **options)) as steps:
        return [step["source"] for step in itertools.islice(steps, count)]


def assert_identical(batch, whole, rows=slice(None)):
    assert torch.equal(batch.index, whole.index[rows]) and torch.equal(batch.random, whole.random[rows])
    for name, pixels in batch.views.items():
        assert torch.equal(pixels, whole.views[name][rows]), name


def assert_alike(batch, other):
    """The same samples, and pixels within resampling error: a wrong crop, flip or colour is ten times this."""
    for name in ("index", "labels", "random", "valid"):
        assert torch.equal(getattr(batch, name).cpu(), getattr(other, name))
    for name, pixels in batch.views.items():
        assert (pixels.cpu() - other.views[name]).abs().mean(dim=(1, 2, 3)).max() < 2 / 255, name


@pytest.mark.parametrize("loader", LOADERS)
def test_a_batch_is_as_described(photos, loader):
    (batch,) = steps_of(photos, 1, loader=loader)
    for name, pixels in batch.views.items():
        assert pixels.shape == (12, 3, VIEWS[name].size, VIEWS[name].size) and pixels.dtype == torch.float32
        assert pixels.is_contiguous(memory_format=torch.channels_last) and 0 <= pixels.min() < pixels.max() <= 1
    rows = batch.index.numpy()
    assert batch.labels.tolist() == photos.labels[rows].tolist() and batch.valid.all()
    assert batch.concepts.dtype == torch.float32 and batch.concepts.tolist() == photos.concepts[rows].tolist()
    (bare,) = steps_of(photos.without_labels(), 1, loader=loader)
    assert bare.labels is None and bare.concepts is None
    assert_identical(bare, batch)


@pytest.mark.parametrize("loader", ["memory", DALI])
@pytest.mark.parametrize("name", ["photos", "thumbnails"])
def test_all_loaders_give_the_same_samples_and_views(request, name, loader):
    images = request.getfixturevalue(name)
    for batch, expected in zip(steps_of(images, 5, loader=loader), steps_of(images, 5), strict=True):
        assert_alike(batch, expected)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("name", ["photos", "thumbnails"])
def test_resuming_at_another_world_size_gives_the_very_same_pixels(request, name, loader):
    images = request.getfixturevalue(name)
    unbroken = steps_of(images, 5, loader=loader)
    for world_size, rank in [(1, 0), (2, 1), (5, 0), (5, 4), (12, 7)]:
        resumed = steps_of(images, 2, loader=loader, start_step=3, rank=rank, world_size=world_size)
        for batch, whole in zip(resumed, unbroken[3:], strict=True):
            assert_identical(batch, whole, slice(rank, None, world_size))


def test_the_callers_autocast_changes_nothing(thumbnails):
    with torch.autocast("cpu", torch.bfloat16):
        (batch,) = steps_of(thumbnails, 1, loader="memory")
    assert_identical(batch, steps_of(thumbnails, 1, loader="memory")[0])


def test_worker_processes_change_nothing_and_end_on_close(photos):
    before = set(psutil.Process().children())
    for batch, expected in zip(steps_of(photos, 12, workers=2), steps_of(photos, 12), strict=True):
        assert_identical(batch, expected)
    assert set(psutil.Process().children()) <= before


def test_a_stream_smaller_than_its_batch_repeats_evenly_with_fresh_views(photos):
    (batch,) = steps_of(photos.subset(range(5)), 1, batch_size=20, loader="memory")
    assert batch.index.bincount().tolist() == [4] * 5
    assert len(batch.views["plain"].unique(dim=0)) == 5 and len(batch.views["strong"].unique(dim=0)) == 20


def test_a_view_depends_on_its_own_name_alone_and_never_on_torchs_generator(photos):
    state = torch.get_rng_state()
    (both,) = steps_of(photos, 1, views={"other": VIEWS["strong"], "strong": VIEWS["strong"]})
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert_identical(steps_of(photos, 1, views={"strong": VIEWS["strong"]})[0], both)
    assert not torch.equal(both.views["other"], both.views["strong"])


@pytest.mark.parametrize("loader", LOADERS)
def test_several_streams_have_their_own_sizes_and_orders(photos, loader):
    streams = {"source": Stream(photos, 12, VIEWS, 2), "target": Stream(photos, 7, {"plain": View(16)})}
    with closing(train_batches(streams, loader=loader, seed=3, start_step=0, device="cpu", workers=0)) as steps:
        step = next(steps)
    assert_identical(step["source"], steps_of(photos, 1, loader=loader)[0])
    assert step["target"].random.shape == (7, 0) and step["target"].index.tolist() != step["source"].index[:7].tolist()


def test_micro_batches_hold_the_same_samples_at_any_world_size(photos):
    (whole,) = steps_of(photos, 1)
    ranks = [steps_of(photos, 1, rank=rank, world_size=2)[0].chunk(3) for rank in range(2)]
    for i, piece in enumerate(whole.chunk(3)):
        assert len(piece) == 4 and torch.equal(piece.concepts, whole.concepts[4 * i : 4 * i + 4])
        for rank in range(2):
            assert_identical(ranks[rank][i], piece, slice(rank, None, 2))


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    ("count", "world_size", "batch_size"), [(22, 3, 8), (42, 1, 16), (26, 4, 6), (1, 4, 2), (5, 2, 1)]
)
def test_evaluation_counts_each_sample_once_and_no_rank_runs_dry(photos, loader, count, world_size, batch_size):
    images, options = photos.subset(range(count)), {"loader": loader, "world_size": world_size, "device": "cpu"}
    ranks = [list(eval_batches(images, View(8), batch_size, rank=rank, **options)) for rank in range(world_size)]
    assert len({tuple(len(batch.views["eval"]) for batch in batches) for batches in ranks}) == 1
    assert all(0 < len(batch) <= batch_size for batch in ranks[0])
    counted = torch.cat([batch.index[batch.valid] for batches in ranks for batch in batches])
    assert sorted(counted.tolist()) == list(range(count))


@pytest.mark.parametrize(("loader", "workers"), [("memory", 0), ("workers", 2)])
@pytest.mark.parametrize("name", ["photos", "thumbnails"])
def test_prediction_sees_the_very_pixels_of_evaluation(request, name, loader, workers):
    images, view = request.getfixturevalue(name), View(20, crop_fraction=0.875)
    batches = eval_batches(images, view, 8, loader=loader, device="cpu", workers=workers)
    loose = eval_pixels([images.image(i) for i in range(len(images))], view)
    assert torch.equal(torch.cat([batch.views["eval"] for batch in batches]), loose)


@pytest.mark.parametrize(
    ("loader", "workers"), [("memory", 0), ("workers", 2), *(pytest.param("dali", n, marks=DALI.marks) for n in (0, 1))]
)
def test_an_image_that_went_bad_is_named_with_its_shard(photos, tmp_path, loader, workers):
    images = open_images(str(shutil.copytree(photos.packs[0].folder, tmp_path / "copy")))
    shard = tmp_path / "copy/shard-00001.tar"
    row = next(row for row in range(10, 20) if images.name(row).endswith("jpg"))
    spoilt = bytearray(images.read(row))
    spoilt[-5] ^= 1
    Image.open(io.BytesIO(spoilt)).load()  # no decoder would notice
    shard.write_bytes(shard.read_bytes().replace(images.read(row), spoilt))
    with pytest.raises(DataError, match=rf"shard-00001\.tar: cannot read '{images.name(row)}': .* its checksum"):
        steps_of(images, 4, loader=loader, workers=workers)


def test_dali_accepts_the_graph_for_a_gpu(photos):
    dali = pytest.importorskip("nvidia.dali")
    from data_shards.loaders.dali import _graph

    plan = Schedule({"source": Stream(photos, 4, VIEWS)}, 0, 1).plan("source", 0)
    with dali.Pipeline(batch_size=4, num_threads=1, device_id=None):  # defined, not built: that needs a driver
        encoded, table = (dali.fn.external_source(name=name) for name in ("encoded", "table"))
        assert [output.device for output in _graph(encoded, table, plan, True, [64, 64])] == ["gpu"] * len(VIEWS)


@pytest.fixture(scope="module")
def large_photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    for number, photo in enumerate(load_sample_images().images):
        Image.fromarray(photo).resize((2403 + 500 * number, 1801)).save(folder / f"{number}.jpg", quality=90)
    return open_images(folder)


@pytest.mark.parametrize("view", [View(crop_fraction=0.875), View(squash=True), View(scale=(0.3, 1))])
def test_reduced_decoding_gives_nearly_the_whole_images_pixels(large_photos, monkeypatch, view):
    assert large_photos.image(0, least_size=least_size([view])).height <= 1801 / 2 + 1
    (batch,), (kept,) = (steps_of(large_photos, 1, 4, {"one": view}, loader=name) for name in ("workers", "memory"))
    assert_identical(kept, batch)
    if view.has_fixed_crop:
        loose = [large_photos.image(row, least_size=least_size([view])) for row in batch.index.tolist()]
        assert torch.equal(eval_pixels(loose, view), batch.views["one"])
    monkeypatch.setattr(reduced, "_OVERSAMPLING", 100)
    (whole,) = steps_of(large_photos, 1, 4, {"one": view})
    ours, exact = batch.views["one"], whole.views["one"]
    error, of_a_shift = ((other - exact).abs().mean(dim=(1, 2, 3)) for other in (ours, exact.roll(1, 3)))
    assert error.min() > 0 and (error < of_a_shift).all()


def test_large_photos_are_decoded_in_threads_to_the_same_pixels(large_photos, monkeypatch):
    (alone,), threads, decode = steps_of(large_photos, 1, 4), set(), type(large_photos).image

    def watched(*arguments, **options):
        threads.add(threading.current_thread())
        return decode(*arguments, **options)

    monkeypatch.setattr(type(large_photos), "image", watched)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with torch.inference_mode():  # which other threads do not share
        assert_identical(steps_of(large_photos, 1, 4, workers=None)[0], alone)
    assert len(threads) == 2


def test_dali_decodes_large_batches_in_parts(photos, monkeypatch):
    dali = pytest.importorskip("data_shards.loaders.dali")
    whole = steps_of(photos, 3, loader="dali")
    monkeypatch.setattr(dali, "PIXELS_AT_ONCE", 3 * int(photos.sizes.prod(axis=1).mean()))
    assert len(dali._cut(photos.sizes[:12].prod(axis=1))) > 2
    for batch, expected in zip(steps_of(photos, 3, loader="dali"), whole, strict=True):
        assert_identical(batch, expected)


def test_large_photos_go_to_the_workers_on_a_gpu(large_photos, monkeypatch):
    monkeypatch.setattr(api, "prepare_workers", lambda device: None)
    assert choose_loader("auto", [large_photos], 64, "cuda") == "workers"


def test_dali_takes_over_only_where_workers_would_fall_behind(photos, monkeypatch):
    monkeypatch.setattr(api, "prepare_workers", lambda device: None)
    monkeypatch.setattr(api, "_has_dali", lambda: True)
    assert [choose_loader("auto", [photos], 224, "cuda", rate) for rate in (100, 10**6)] == ["workers", "dali"]


def test_the_choice_of_loader(photos, thumbnails, monkeypatch):
    assert choose_loader("auto", [photos, thumbnails], 64, "cpu") == "memory"
    assert choose_loader("auto", [photos] * 1000, 224, "cpu") == "workers"
    assert choose_loader("auto", [thumbnails], 32, "cuda") == "memory"
    assert choose_loader("auto", [photos], 224, "cuda") == ("dali" if HAS_DALI else "workers")
    with pytest.raises(DataError, match="GiB of memory"):
        choose_loader("memory", [photos] * 20_000, 4096, "cpu")
    monkeypatch.setattr(api, "_has_dali", lambda: False)
    with pytest.raises(DataError, match=r'pip install "\.\[dali\]"'):
        choose_loader("dali", [photos], 224, "cuda")


def test_an_empty_stream_or_rank_is_refused_at_once(photos):
    with pytest.raises(DataError, match="has no images"):
        steps_of(photos.subset([]), 0)
    with pytest.raises(DataError, match="leaves some of 13 ranks empty"):
        steps_of(photos, 0, world_size=13)


def test_a_dead_worker_is_reported_not_waited_for():
    with pytest.raises(RuntimeError, match="died with status -9"):
        list(map_in_order(lambda task: task == 3 and os.kill(os.getpid(), signal.SIGKILL), range(8), 2))


def test_threads_keep_the_order_too():
    assert list(map_in_threads(lambda task: task * task, iter(range(9)), 3)) == [task * task for task in range(9)]


JOB = """
import signal, sys
from data_shards import Stream, View, open_images, train_batches

for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
streams = {"source": Stream(open_images(sys.argv[1]), 12, {"plain": View(32)})}
steps = train_batches(streams, loader=sys.argv[2], seed=3, start_step=0, device="cpu", workers=2)
for line in sys.stdin:
    print(sum(next(steps)["source"].views["plain"].double().sum().item() for _ in range(10)), flush=True)
"""


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("loader", "ending"),
    [
        ("workers", "kill"),
        ("workers", "exit"),
        pytest.param("dali", "exit", marks=DALI.marks),
    ],
)
def test_workers_sit_out_the_jobs_signals_but_end_with_their_parent(photos, loader, ending):
    sums = [
        batch.views["plain"].double().sum().item()
        for batch in steps_of(photos, 20, views={"plain": View(32)}, loader=loader)
    ]
    command = [sys.executable, "-c", JOB, photos.packs[0].folder, loader]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=REPOSITORY, start_new_session=True, **pipes) as job:

        def ten_steps():
            print(file=job.stdin, flush=True)
            return float(job.stdout.readline())

        try:
            assert ten_steps() == pytest.approx(sum(sums[:10]), rel=1e-9)
            workers = [child for child in psutil.Process(job.pid).children() if "tracker" not in child.cmdline()[-1]]
            assert len(workers) == (2 if loader == "workers" else 0)
            for number in JOB_SIGNALS:
                for process in (job, *workers):
                    process.send_signal(number)
            assert ten_steps() == pytest.approx(sum(sums[10:]), rel=1e-9)
            if ending == "exit":  # without closing the generator
                job.stdin.close()
                assert job.wait(120) == 0
        finally:
            job.kill()
    for _ in range(1200):
        if all(map(has_ended, workers)):
            break
        time.sleep(0.05)
    assert all(map(has_ended, workers))


@pytest.mark.gpu
@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("name", ["photos", "thumbnails"])
def test_a_gpu_gives_the_cpus_batches(request, name, loader):
    images = request.getfixturevalue(name)
    for batch, expected in zip(
        steps_of(images, 8, loader=loader, device="cuda", workers=2), steps_of(images, 8), strict=True
    ):
        assert all(pixels.is_cuda for pixels in batch.views.values()) and batch.labels.is_cuda
        assert_alike(batch, expected)
    on_gpu, on_cpu = (eval_batches(images, View(32), 8, loader=loader, device=device) for device in ("cuda", "cpu"))
    for batch, expected in zip(on_gpu, on_cpu, strict=True):
        assert_alike(batch, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("loader", LOADERS)
def test_loading_never_waits_for_the_gpu(thumbnails, loader):
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(steps_of(thumbnails, 4, loader=loader, device="cuda")) == 4
    finally:
        torch.cuda.set_sync_debug_mode("default")
