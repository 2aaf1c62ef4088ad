"""A small real task, and ways to train on it in this process or through a launcher."""

import contextlib
import json
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_digits

from data_shards import Batch
from tests.warm import WarmProcess
from trainer.config import Network
from trainer.models.spec import ModelSpec
from trainer.pipeline import train
from trainer.recipes.loading import load_config

REPOSITORY = Path(__file__).resolve().parents[1]
CLASSES = ("zero", "one", "two", "three")
CONCEPTS = "class,round,straight,curl\nzero,1,0,0\none,0,1,0\ntwo,0,1,1\nthree,0,,1\n"
TEST_IMAGES = 22
AWKWARD_CLASS = "=<img src=x onerror=document.title=1>"
AWKWARD_CONCEPT = "@</script><i>$x^$ 輪"
AWKWARD_FILE = '+"><b>&amp;'
TINY_RUN = {"method": "rce", "rce.concepts": 3, "steps": 2, "batch_size": 4, "optim.schedule": "constant"}
TINY_RUN |= dict.fromkeys(("data.target", "data.test", "data.concepts"), "null")
NO_NAMES = {"adapt.class_names": "never"}  # they would download the text model
ACCELERATE = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch"]


def make_task(root):
    digits = load_digits()
    rows = iter(np.flatnonzero(digits.target < len(CLASSES)))
    for domain, count, tint in (("source", 96, 1.0), ("target", 64, 0.6), ("test", TEST_IMAGES, 0.6)):
        for _ in range(count):
            row = next(rows)
            pixels = digits.images[row][..., None] * 15 * np.array([1, tint, tint]) + (1 - tint) * 30
            file = root / domain / CLASSES[digits.target[row]] / f"{row}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).resize((16, 16), Image.Resampling.BILINEAR).save(file)
    (root / "concepts.csv").write_text(CONCEPTS)
    return root


def flags(task, run_dir, changes=None):
    values = {
        "data.source": task / "source",
        "data.target": task / "target",
        "data.test": task / "test",
        "data.concepts": task / "concepts.csv",
        "data.image_size": 16,
        "backbone": "small",
        "batch_size": 8,
        "steps": 6,
        "concept_uda.embedding_size": 8,
        "concept_uda.discriminator_width": 16,
        "rce.head_width": 16,
        "run_dir": run_dir,
    }
    return [f"--{key}={value}" for key, value in (values | (changes or {})).items()]


def run(task, run_dir, changes=None):
    return train(load_config(flags(task, run_dir, changes))).metrics


def metrics_of(run_dir):
    return json.loads((run_dir / "metrics.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@contextlib.contextmanager
def files_limited_to(size):
    """Writes past it fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # Python would keep a late import's cut-off .pyc file
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def checkpoints_of(run_dir):
    return sorted((run_dir / "checkpoints").glob("step-*"))


def state_of(run_dir):
    """Every weight, buffer and optimiser tensor of the newest checkpoint."""
    newest = checkpoints_of(run_dir)[-1]
    return load_file(newest / "weights.safetensors") | load_file(newest / "optimizer.safetensors")


def assert_same_state(first, second, tolerance=0.0):
    torch.testing.assert_close(state_of(first), state_of(second), rtol=tolerance, atol=tolerance)


def environment(**extra):
    path = os.pathsep.join([str(REPOSITORY), str(REPOSITORY / "kernels"), os.environ.get("PYTHONPATH", "")])
    # Tests of several ranks run on CPU processes, so that they do not need several GPUs.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ACCELERATE_")}
    return inherited | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | extra


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(settings, processes):
    file = REPOSITORY / "launch" / f"{settings}.yaml"
    return [*ACCELERATE, f"--config_file={file}", f"--num_processes={processes}", f"--main_process_port={free_port()}"]


def start(command, log, **extra):
    with log.open("ab") as stream:
        return subprocess.Popen(
            command, stdout=stream, stderr=subprocess.STDOUT, env=environment(**extra), start_new_session=True
        )


def start_warm(command, log, **extra):
    """The same for a Python command, in a fraction of the time."""
    return WarmProcess(command[1:], log, environment(**extra))


def wait_until(condition, process, log, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.001)


def spec(classes=4, concepts=3, size=16, backbone="small", **network):
    names = tuple(f"c{k}" for k in range(concepts))
    return ModelSpec(backbone, size, tuple(map(str, range(classes))), names, names, Network(**network))


def random_batch(rows, views=("train",), classes=None, concepts=0, size=16, dtype=torch.float64):
    return Batch(
        views={view: torch.rand(rows, 3, size, size, dtype=dtype) for view in views},
        labels=torch.randint(classes, (rows,)) if classes else None,
        concepts=torch.randint(2, (rows, concepts)).float() if concepts else None,
        index=torch.arange(rows),
        valid=torch.ones(rows, dtype=torch.bool),
        random=torch.rand(rows, concepts),
    )


def signal_tree(process, number):
    victims = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for victim in reversed(victims):
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(number)


def kill_and_resume(task, folder, command, kills, seed):
    """SIGKILL a run again and again, in turns in mid-save and at a random moment, and compare it with an unbroken one.

    Returns how many kills left a checkpoint half written.
    """
    settings = {"steps": 40 + 12 * kills, "checkpoint_every": 2, "concept_uda.randint": 0.3, "eval_every": 10}
    folder.mkdir(exist_ok=True)
    chance, log, broken = random.Random(seed), folder / "log", folder / "broken"

    def half_written():
        newest = max((path.name for path in checkpoints_of(broken)), default="")
        return [path for path in broken.glob("checkpoints/.partial-*") if path.name.removeprefix(".partial-") > newest]

    def caught_in_mid_save(job):
        if not half_written():
            return False
        signal_tree(job, signal.SIGSTOP)
        time.sleep(0.05)
        if not half_written():  # the save ended first; wait for the next
            signal_tree(job, signal.SIGCONT)
            return False
        return True

    in_mid_save = 0
    for number in range(kills):
        before = checkpoints_of(broken)[-1:]
        job = start_warm([*command(), *flags(task, broken, settings)], log)
        wait_until(lambda before=before: checkpoints_of(broken)[-1:] != before, job, log)
        if number % 2:
            time.sleep(chance.uniform(0, 0.1))
        else:
            wait_until(lambda job=job: caught_in_mid_save(job), job, log)
        signal_tree(job, signal.SIGKILL)
        job.wait()
        in_mid_save += bool(half_written())
    for run_dir in (broken, folder / "unbroken"):
        assert start_warm([*command(), *flags(task, run_dir, settings)], log).wait(timeout=900) == 0, log.read_text()
    assert 0 < metrics_of(broken)["resumed_from_step"] < settings["steps"]
    assert_same_state(broken, folder / "unbroken")
    assert not list(broken.glob("checkpoints/.partial-*"))
    return in_mid_save
