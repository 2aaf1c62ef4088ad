"""Stopping, resuming, and everything that must not cost a run its checkpoints."""

import json
import os
import shutil
import signal

import pytest
import torch
from filelock import FileLock

from tests.support import (
    assert_same_state,
    checkpoints_of,
    contents,
    files_limited_to,
    flags,
    metrics_of,
    run,
    state_of,
)
from trainer.commands.cli import main
from trainer.methods.concept_uda import ConceptUda

SETTINGS = {"checkpoint_every": 2, "concept_uda.randint": 0.3, "concept_uda.alignment": "uncapped"}


@pytest.fixture(scope="module")
def unbroken(task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    run(task, folder, SETTINGS)
    return folder


@pytest.fixture
def at_step(monkeypatch):
    """Calls `action(losses)` in the step that follows `index` updates."""

    def install(index, action):
        forward = ConceptUda.forward

        def interrupted(self, batches, step):
            losses = forward(self, batches, step)
            if step.index == index:
                action(losses)
            return losses

        monkeypatch.setattr(ConceptUda, "forward", interrupted)

    return install


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_checkpoints_and_the_same_command_resumes(task, unbroken, tmp_path, at_step, number):
    at_step(2, lambda _: os.kill(os.getpid(), number))
    assert main(["train", *flags(task, tmp_path, SETTINGS)]) == 128 + number
    assert not (tmp_path / "metrics.json").exists()
    assert run(task, tmp_path, SETTINGS)["resumed_from_step"] == 3
    assert_same_state(unbroken, tmp_path)
    assert [path.name[-1] for path in checkpoints_of(tmp_path)] == ["3", "4", "6"]


@pytest.mark.parametrize(("precision", "optimiser"), [("bf16", "adamw"), ("fp16", "sgd")])
def test_mixed_precision_resumes_exactly(task, tmp_path, precision, optimiser):
    settings = {"precision": precision, "optim.name": optimiser, "optim.schedule": "constant", "optim.clip": 1}
    run(task, tmp_path / "unbroken", settings | {"steps": 3})
    run(task, tmp_path / "resumed", settings | {"steps": 2})
    assert run(task, tmp_path / "resumed", settings | {"steps": 3})["precision"] == precision
    assert_same_state(tmp_path / "unbroken", tmp_path / "resumed")
    run(task, tmp_path / "exact", settings | {"steps": 3, "precision": "fp32"})
    ours, exact = (state_of(tmp_path / name)["model.head.weight"] for name in ("resumed", "exact"))
    assert ours.dtype == torch.float32 and 0 < (ours - exact).norm() < 0.02 * exact.norm()


def test_a_finished_run_is_left_as_it_is(task, unbroken, tmp_path):
    shutil.copytree(unbroken, tmp_path / "moved")
    before = metrics_of(unbroken)
    assert run(task, tmp_path / "moved", SETTINGS) == before | {"resumed_from_step": 6}
    assert_same_state(unbroken, tmp_path / "moved")


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-5] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: flip_a_bit(path / "weights.safetensors"),
        lambda path: os.truncate(path / "optimizer.safetensors", 100),
        lambda path: (path / "weights.safetensors").unlink(),
        lambda path: (path / "state.json").write_text(""),
        lambda path: (path / "state.json").write_text((path / "state.json").read_text().replace('p": 6', 'p": 5')),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(task, unbroken, tmp_path, capsys, damage):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    damage(checkpoints_of(tmp_path)[-1])
    assert main(["train", *flags(task, tmp_path, SETTINGS)]) == 0
    assert "step-00000006 is damaged" in capsys.readouterr().err
    assert metrics_of(tmp_path)["resumed_from_step"] == 4
    assert_same_state(unbroken, tmp_path)


def test_a_checkpoint_from_a_later_release_is_refused(task, unbroken, tmp_path, capsys):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    file = checkpoints_of(tmp_path)[-1] / "state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 99}))
    assert main(["train", *flags(task, tmp_path, SETTINGS)]) == 2
    assert "format version 99" in capsys.readouterr().err


def test_a_non_finite_loss_is_named_and_the_last_good_checkpoint_stays(task, unbroken, tmp_path, at_step, capsys):
    at_step(2, lambda losses: losses.terms.update(concept=losses.terms["concept"] * float("nan")))
    assert main(["train", *flags(task, tmp_path, SETTINGS)]) == 1
    error = capsys.readouterr().err
    assert "The concept loss turned non-finite at step 3" in error and "step-00000002" in error
    assert len(checkpoints_of(tmp_path)) == 1 and all(tensor.isfinite().all() for tensor in state_of(tmp_path).values())


def test_weights_spoilt_by_a_finite_loss_are_not_checkpointed(task, tmp_path, at_step, capsys):
    at_step(3, lambda losses: losses.terms["class"].register_hook(lambda gradient: gradient * float("inf")))
    assert main(["train", *flags(task, tmp_path, SETTINGS)]) == 1
    assert "is not finite at step 4" in capsys.readouterr().err
    assert len(checkpoints_of(tmp_path)) == 1


def test_a_full_disk_stops_the_run_and_harms_no_checkpoint(task, unbroken, tmp_path, capsys):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path / "checkpoints")
    with files_limited_to(200_000):
        status = main(["train", *flags(task, tmp_path, SETTINGS | {"steps": 12})])
    assert status == 1 and "step-00000008 could not be written" in capsys.readouterr().err
    assert contents(tmp_path / "checkpoints") == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"seed": 1}, "seed was 0 and is now 1"), ({"method": "rce"}, "method was"), ({"steps": 4}, "already at step 6")],
)
def test_another_experiment_is_never_overwritten(task, unbroken, capsys, changes, message):
    before = contents(unbroken)
    assert main(["train", *flags(task, unbroken, SETTINGS | changes)]) == 2
    assert message in capsys.readouterr().err
    assert contents(unbroken) == before


def test_changed_data_is_another_experiment(task, tmp_path, capsys):
    shutil.copytree(task, tmp_path / "task")
    run(tmp_path / "task", tmp_path / "run", {"steps": 1})
    next((tmp_path / "task" / "source").rglob("*.png")).unlink()
    assert main(["train", *flags(tmp_path / "task", tmp_path / "run")]) == 2
    assert "the source images or their labels have changed" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["config.yaml", "metrics.json", "model/weights.pt", "checkpoints/epoch1.pt"])
def test_somebody_elses_folder_is_refused(task, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("steps: 1")
    assert main(["train", *flags(task, tmp_path)]) == 2
    assert contents(tmp_path) == {tmp_path / name: b"steps: 1"}


def test_two_jobs_cannot_share_a_folder(task, tmp_path, capsys):
    with FileLock(tmp_path / ".lock"):
        assert main(["train", *flags(task, tmp_path)]) == 2
    assert "Another job is running" in capsys.readouterr().err
