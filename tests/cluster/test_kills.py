"""100 SIGKILLs at random moments of `adapt`, from packing to the last save. `make cluster-check`."""

import collections
import functools
import itertools
import multiprocessing
import os
import pkgutil
import random
import signal
import time

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from tests.support import assert_same_state, environment
from trainer.commands.cli import main

pytestmark = pytest.mark.cluster
KILLS = 100
# The function that each phase is spent in, and how many of a run's kills are aimed at it.
PHASES = {
    "packing": ("data_shards.packing", "write_pack", 5),
    "features": ("trainer.features.table:FeatureTable", "_compute", 5),
    "training": ("trainer.engine.loop:Loop", "run", 5),
    "checkpoint": ("trainer.engine.checkpoints:Checkpoints", "_write", 3),
    "last save": ("trainer.pipeline", "write_results", 2),
}


def attempt(words, cache, inside, longest):
    """Runs the command, and shows in shared memory which phases it is in and how long each call took."""

    def watched(number, function, *arguments, **options):
        inside[number], began = 1, time.monotonic()
        result = function(*arguments, **options)
        inside[number], longest[number] = 0, max(longest[number], time.monotonic() - began)
        return result

    for number, (place, name, _) in enumerate(PHASES.values()):
        owner = pkgutil.resolve_name(place)
        watching = functools.partial(watched, number, getattr(owner, name))
        setattr(owner, name, lambda *arguments, watching=watching, **options: watching(*arguments, **options))
    os.environ["CONCEPTSHIFT_DATA_CACHE"] = str(cache)
    raise SystemExit(main(words))


def write_digits(root):
    digits = load_digits()
    for row, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        file = root / ("source", "target")[row % 2] / str(label) / f"{row}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * (15, 9)[row % 2]).astype(np.uint8)).resize((32, 32)).save(file)


def test_a_hundred_kills_change_no_bit(dinov2, tmp_path, monkeypatch):
    for name in ("PYTHONPATH", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, environment()[name])
    # Attempts are forked from a process that has done the slow imports and nothing else.
    processes = multiprocessing.get_context("forkserver")
    libraries = ["transformers.models.dinov2.modeling_dinov2", "transformers.models.auto.modeling_auto"]
    processes.set_forkserver_preload([__name__, "data_shards.packing", "trainer.methods.adapt", *libraries])
    write_digits(tmp_path)
    words = ["adapt", str(tmp_path / "source"), str(tmp_path / "target"), f"--backbone={dinov2}", "--steps=200"]
    words.append("--adapt.class_names=never")
    words += ["--data.image_size=32", "--batch_size=32", "--checkpoint_every=10", "--precision=fp32"]

    def start(name):
        inside, longest = (processes.RawArray("d", len(PHASES)) for _ in range(2))
        arguments = ([*words, f"--run_dir={tmp_path / name}"], tmp_path / f"{name}-cache", inside, longest)
        (job := processes.Process(target=attempt, args=arguments)).start()
        return job, inside, longest

    def finish(name):
        job, _, longest = start(name)
        job.join()
        assert job.exitcode == 0
        return list(longest)

    seconds, chance, fell_in = finish("unbroken"), random.Random(0), collections.Counter()
    plan = [(number, count) for number, (*_, count) in enumerate(PHASES.values()) for _ in range(count)]
    for runs in itertools.count(1):
        name = f"broken-{runs}"
        for aim, count in plan[: KILLS - fell_in.total()]:
            job, inside, _ = start(name)
            while job.is_alive() and not any(inside[aim:]):
                time.sleep(0.0005)
            # Steps that were saved are not taken again, so the kills in training share its time.
            time.sleep(chance.uniform(0, seconds[aim] / (count if aim == list(PHASES).index("training") else 1)))
            job.kill()
            job.join()
            assert job.exitcode in (0, -signal.SIGKILL)
            if job.exitcode:
                fell_in[["between", *itertools.compress(PHASES, inside)][-1]] += 1
        finish(name)
        assert_same_state(tmp_path / name, tmp_path / "unbroken")
        for file in ("model.safetensors", "model.json"):
            assert (tmp_path / name / "model" / file).read_bytes() == (tmp_path / "unbroken/model" / file).read_bytes()
        assert not [*(tmp_path / name).rglob(".*partial*")]
        if fell_in.total() == KILLS:
            break
    print(f"{KILLS} kills of {runs} runs: {dict(fell_in)}")
    assert all(fell_in[phase] for phase in PHASES)
