"""What keeps the whole step fast, and the tools that measure it."""

import argparse
import functools
import json
import subprocess
import sys
import threading
from pathlib import Path

import joblib
import pytest
import torch

from benchmarks.scale import scaling
from benchmarks.speed import gpu_check, step
from tests.device_reads import ONLY_WHEN_LOGGING, WATCHED, noting_reads
from tests.support import ACCELERATE, REPOSITORY, assert_same_state, environment, run
from tests.traced import compile_with
from tests.warm import WarmProcess, fork_benchmark_cases

STARTING = threading.Lock()


@pytest.mark.parametrize("case", list(WATCHED))
def test_only_a_step_that_logs_reads_from_the_device(task, tmp_path, case):
    with noting_reads(tmp_path / "reads"):
        run(task, tmp_path / "run", WATCHED[case])
    assert (tmp_path / "reads").read_text() == ONLY_WHEN_LOGGING


@pytest.mark.parametrize(("steps", "traced"), [(7, 5), (2, 2)])
def test_profile_writes_a_trace_of_whole_steps(task, tmp_path, steps, traced):
    run(task, tmp_path, {"profile": True, "steps": steps})
    names = [event.get("name") for event in json.loads((tmp_path / "profile/rank-0.json").read_text())["traceEvents"]]
    assert names.count("data") == names.count("Optimizer.step#Adam.step") == traced


@pytest.mark.parametrize("fault", ["raises", "is wrong"])
def test_a_faulty_compiler_gives_way_to_eager_steps(task, tmp_path, monkeypatch, caplog, fault):
    def backend(graph, _):
        assert fault != "raises"
        return lambda *inputs: [2 * output for output in graph(*inputs)]

    monkeypatch.setattr(torch, "compile", functools.partial(compile_with, backend))
    settings = {"method": "source_target", "steps": 2, "backbone": "lenet", "data.image_size": 32}
    assert run(task, tmp_path / "compiled", settings | {"compile": True})["compiled"] is False
    assert caplog.text.count("goes on without compiling") == 1
    run(task, tmp_path / "plain", settings)
    assert_same_state(tmp_path / "compiled", tmp_path / "plain")


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiled_backbones_train_the_same_weights_under_the_same_names(task, tmp_path, monkeypatch, backend):
    monkeypatch.setattr(torch, "compile", functools.partial(compile_with, backend))
    settings = {"method": "source_target", "optim.name": "sgd", "steps": 2, "precision": "fp32"}
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    run(task, tmp_path / "compiled", settings | {"compile": True})
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1
    run(task, tmp_path / "plain", settings)
    assert_same_state(tmp_path / "compiled", tmp_path / "plain", 1e-5 if backend == "aot_eager" else 1e-2)


@pytest.mark.parametrize("name", ["resnet18", "rce"])
def test_the_step_benchmark_runs_all_three(tmp_path, monkeypatch, name):
    small = step.CASES[name]._replace(backbone="test_resnet", classes=3, cpu=(40, 4))
    monkeypatch.setitem(step.CASES, name, small)
    monkeypatch.setattr(step, "_MIN_TURN_SECONDS", 0)
    monkeypatch.setenv("CONCEPTSHIFT_DATA_CACHE", "")  # the benchmark sets it, and this puts it back
    row = step.measure(name, tmp_path, argparse.Namespace(device=torch.device("cpu"), rounds=1, compile=False))
    assert row["share_of_floor"] == pytest.approx(row["floor_seconds"] / row["ours_seconds"])
    assert row["speed_over_straightforward"] == pytest.approx(row["straightforward_seconds"] / row["ours_seconds"])


def test_the_projection_prices_an_all_reduce_within_a_node_as_a_ring():
    speed, delay = scaling.WITHIN_NODE
    assert scaling.message_seconds("allreduce", 1, 8e9, 8) == pytest.approx(14 * (delay + 1e9 / speed))


def warm_popen(command, stdout, env, **_):
    prepare = None if "benchmarks.speed.features" in command else fork_benchmark_cases  # one stage still spawns
    with STARTING:
        return WarmProcess(command[1:], Path(stdout.name), env | environment(), prepare)


def test_every_stage_of_the_gpu_check_runs_at_a_tiny_size(tmp_path, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--rehearse", f"--out={tmp_path}"])
    monkeypatch.setattr(gpu_check.subprocess, "Popen", warm_popen)
    assert gpu_check.main() == 0, (tmp_path / "report.md").read_text()
    assert len(list(tmp_path.glob("*.csv"))) == len(gpu_check.stages(tmp_path)) - 1


@pytest.mark.parametrize(
    ("variables", "flags", "threads"),
    [({}, [], None), ({"OMP_NUM_THREADS": "1"}, [], 1), ({}, ["--num_cpu_threads_per_process=1"], 1)],
)
def test_accelerates_one_thread_is_kept_only_if_the_user_chose_it(tmp_path, variables, flags, threads):
    script = tmp_path / "count.py"
    script.write_text(
        "import torch; from trainer.distributed.threads import share_cores\n"
        "share_cores(None, torch.device('cpu')); print(torch.get_num_threads())"
    )
    env = {name: value for name, value in environment().items() if name != "OMP_NUM_THREADS"} | variables
    result = subprocess.run([*ACCELERATE, *flags, script], env=env, capture_output=True, text=True, check=True)
    assert int(result.stdout) == (threads or joblib.cpu_count())
