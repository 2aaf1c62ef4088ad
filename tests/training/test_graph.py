"""The static step, and the CUDA graphs that it allows."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks.speed.launches import recorded_calls
from benchmarks.speed.workload import make_trainer
from tests.support import NO_NAMES, REPOSITORY, assert_same_state, environment, flags, metrics_of, run
from trainer.engine.dials import Dials, shapes_of
from trainer.engine.tally import Tally
from trainer.errors import InputError
from trainer.methods.unified import Unified

STATIC = {
    "concept_uda": {"concept_uda.randint": 0.3},
    "rce": {"method": "rce", "data.shots": 2, "optim.name": "sgd"},
    "unified": {"method": "unified", "unified.wait": 0, "unified.start": 0, "unified.ramp": 1, "unified.sureness": 0},
    "adapt": {"method": "adapt", "data.shots": 2, "adapt.lambda_contrast": 0.1} | NO_NAMES,
}


@pytest.mark.parametrize("method", list(STATIC))
def test_steps_with_the_same_schedule_shapes_make_the_same_calls(task, tmp_path, method):
    given = flags(task, tmp_path, STATIC[method] | {"steps": 40, "optim.warmup_steps": 5, "optim.clip": 1})
    trainer = make_trainer("common/own_data", dict(flag[2:].split("=", 1) for flag in given), torch.device("cpu"))
    stepper, by_shapes = trainer.stepper, {}
    for index in range(12):
        batches, step = next(trainer.batches), trainer.feed.step(index, stepper.method)
        calls = recorded_calls(lambda batches=batches, step=step: stepper.step(batches, step))
        if index > 1:
            by_shapes.setdefault(shapes_of(stepper.method.schedule(step)), []).append(calls)
    assert len(by_shapes) <= (2 if method == "rce" else 1)
    for first, *others in by_shapes.values():
        assert len(first) > 100
        for calls in others:
            assert [pair for pair in zip(first, calls, strict=True) if pair[0] != pair[1]] == []


def test_dials_keep_their_memory_and_take_new_values():
    dials = Dials(torch.device("cpu"))
    first = dials.set({"rate": 0.5, "rows": np.arange(3)})
    dials.set({"rate": 0.1, "rows": np.arange(4)})
    again = dials.set({"rate": 0.25, "rows": np.array([7, 8, 9])})
    assert again["rows"] is first["rows"] and first["rate"] == 0.25 and first["rows"].tolist() == [7, 8, 9]


def test_the_tally_survives_its_tensor_being_overwritten():
    tally, values = Tally(), torch.tensor([1.0])
    tally.add(values)
    tally.add(values.fill_(5))
    assert tally.read(["loss/total"], 2) == {"loss/total": 3}


@pytest.mark.parametrize(
    ("settings", "reason"), [({}, "needs a GPU"), ({"method": "dann"}, "dann does not declare a static step")]
)
def test_a_graph_is_refused_with_the_reason(task, tmp_path, settings, reason):
    with pytest.raises(InputError, match=reason):
        run(task, tmp_path, settings | {"graph": True})


@pytest.fixture
def same_kernels(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("method", list(STATIC))
def test_a_captured_and_resumed_run_equals_an_eager_one(task, tmp_path, same_kernels, method, precision):
    settings = STATIC[method] | {"precision": precision, "steps": 30, "optim.clip": 1}
    settings |= {"accumulate": 2} if method == "concept_uda" else {}
    settings |= {"eval_every": 10, "checkpoint_every": 10, "backbone": "lenet", "data.image_size": 32}  # it has dropout
    run(task, tmp_path / "eager", settings)
    assert run(task, tmp_path / "graph", settings | {"graph": True})["graph"] == "captured"
    assert_same_state(tmp_path / "graph", tmp_path / "eager")
    (tmp_path / "graph/checkpoints/step-00000030").rename(tmp_path / "gone")
    assert run(task, tmp_path / "graph", settings | {"graph": True})["resumed_from_step"] == 20
    assert_same_state(tmp_path / "graph", tmp_path / "eager")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "said"),
    [("reads a value", "capture failed"), ("voids the capture", "capture failed"), ("has a ramp", "differs from")],
)
def test_a_step_that_is_not_static_goes_on_eagerly(task, tmp_path, monkeypatch, same_kernels, fault, said):
    forward = Unified.forward

    def faulty(self, batches, step):
        losses = forward(self, batches, step)
        if fault == "reads a value":
            losses.terms["class"].item()
        elif fault == "voids the capture":
            torch.cuda.synchronize()
        else:
            losses.weights["class"] = float(step.index % 2)
        return losses

    monkeypatch.setattr(Unified, "forward", faulty)
    settings = STATIC["unified"] | {"steps": 10, "backbone": "lenet", "data.image_size": 32}
    assert said in run(task, tmp_path / "graph", settings | {"graph": True})["graph"]
    run(task, tmp_path / "eager", settings)
    assert_same_state(tmp_path / "graph", tmp_path / "eager")


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_under_ddp_is_captured(task, tmp_path, compiled):
    settings = STATIC["unified"] | {"steps": 150, "graph": True, "compile": compiled, "batch_size": 16}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=gpu"]
    env = {name: value for name, value in environment().items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [*launcher, REPOSITORY / "tests/distributed/always_ddp.py", *flags(task, tmp_path, settings)]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-3000:]
    metrics = metrics_of(tmp_path)
    assert (metrics["engine"], metrics["graph"]) == ("ddp", "captured")
    assert metrics["target"]["accuracy"] > 0.8
