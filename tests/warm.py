"""Real processes without the wait: each is forked from one that has done the slow imports and nothing else."""

import gc
import json
import multiprocessing
import os
import runpy
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

_ROOT = Path(__file__).resolve().parents[1]
_METHODS = sorted(_ROOT.glob("trainer/methods/**/[!_]*.py"))
_PROCESSES = multiprocessing.get_context("forkserver")
_SLOW_IMPORTS = ["trainer.commands.cli", "trainer.pipeline", "data_shards.packing", "timm"]
_SLOW_IMPORTS += ["torch._dynamo", "accelerate.commands.accelerate_cli", "sklearn.svm", "deepspeed", __name__]
_SLOW_IMPORTS += [".".join(file.relative_to(_ROOT).with_suffix("").parts) for file in _METHODS]
_SLOW_IMPORTS += ["transformers.models.dinov2.modeling_dinov2", "transformers.models.siglip.modeling_siglip"]
_WRITE_ENVIRONMENT = "import json, os, sys; json.dump({**os.environ}, open(sys.argv[1] + os.environ['RANK'], 'w'))"


def take_turns_on_one_core():
    """For ranks that mostly wait for each other. On a busy machine, gloo's messages then take a third as long."""
    if sys.platform == "linux":
        cores, worker = sorted(os.sched_getaffinity(0)), int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
        os.sched_setaffinity(0, {cores[worker % len(cores)]})
        # Otherwise gloo's thread interrupts the holder of a lock, and spins on it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def fork_benchmark_cases():
    """Each has a spawned process, for CUDA's sake, which would import everything anew."""
    from benchmarks import timing

    timing.ProcessPoolExecutor = lambda count, *_, **__: ProcessPoolExecutor(count, multiprocessing.get_context("fork"))


def _become(words, log, environment, folder, prepare):
    gc.freeze()  # DeepSpeed collects several times a run, and would go through all that has been imported
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with Path(log).open("ab") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    if prepare:
        prepare()
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


class WarmProcess:
    """`python WORDS...`, with as much of Popen as the tests need. The new process first calls `prepare`."""

    def __init__(self, words, log, environment, prepare=None):
        _PROCESSES.set_forkserver_preload(_SLOW_IMPORTS)
        log.touch()
        arguments = list(map(str, words)), log, environment, Path.cwd(), prepare
        self._process = _PROCESSES.Process(target=_become, args=arguments)
        # The first start also starts the server, whose libraries read these as they are imported.
        read_early = ("PYTHONPATH", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
        with mock.patch.dict(os.environ, {name: environment[name] for name in read_early}):
            self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            self.kill()
            raise subprocess.TimeoutExpired("a warm process", timeout)
        return self.poll()


def run_ranks(launcher, words, log, environment):
    """Runs `python WORDS...` once for each rank, in the very environment that the real launcher gives that rank."""
    script = log.with_name("write_environment.py")
    script.write_text(_WRITE_ENVIRONMENT)
    asked = WarmProcess([*launcher[1:], script, log.with_name("environment-")], log, environment)
    assert asked.wait(120) == 0, log.read_text()
    ranks = []
    for file in sorted(log.parent.glob("environment-*")):
        given = json.loads(file.read_text())
        # The launcher has gone, so the first rank has to host their meeting.
        own = {name: value for name, value in given.items() if not name.startswith("TORCHELASTIC_")}
        ranks.append(WarmProcess(words, log, own, take_turns_on_one_core))
    try:
        assert ranks and all(rank.wait(900) == 0 for rank in ranks), log.read_text()[-8000:]
    finally:
        for rank in ranks:
            rank.kill()
