import os
import signal

import pytest
import torch

import trainer
from tests.support import assert_same_state, metrics_of
from trainer.commands.cli import main
from trainer.methods.baselines.source_target import SourceTarget


def settings(task, run_dir):
    return {"method": "source_target", "data.source": task / "source", "steps": 4, "batch_size": 4, "run_dir": run_dir}


def test_two_calls_in_one_process_equal_the_command_and_leave_torch_as_it_was(task, tmp_path):
    threads, random_state = torch.get_num_threads(), torch.get_rng_state()
    first = trainer.train(settings(task, tmp_path / "first"), optim={"lr": 0.01}, data={"test": task / "test"})
    with torch.no_grad():
        trainer.train(**settings(task, tmp_path / "other"), seed=1, threads=2)
    assert torch.get_num_threads() == threads and torch.equal(torch.get_rng_state(), random_state)
    flags = [f"--{key}={value}" for key, value in settings(task, tmp_path / "command").items()]
    assert main(["train", *flags, "--optim.lr=0.01"]) == 0
    assert_same_state(first.run_dir, tmp_path / "command")
    assert first.metrics == metrics_of(tmp_path / "first") and first.metrics["target"]["n"] == 22
    assert first.predict(task / "test") == trainer.load(first, "cpu").predict(task / "test")


def test_adapt_takes_two_folders(task, tmp_path, dinov2):
    more = {"backbone": dinov2, "data": {"image_size": 32}, "steps": 4, "batch_size": 8}
    own = {"grouped": False, "class_names": "never"}
    run = trainer.adapt(task / "source", task / "target", adapt=own, run_dir=tmp_path, **more)
    assert run.description.settings["grouped"] is False and len(run.predict(task / "test")) == 22


def test_mistakes_are_exceptions(task, tmp_path):
    with pytest.raises(ValueError, match="Did you mean steps"):
        trainer.train(stpes=3)
    with pytest.raises(trainer.InputError, match=r"data\.target"):
        trainer.adapt(task / "source", tmp_path / "absent", run_dir=tmp_path / "run")


def test_ctrl_c_is_raised_after_a_checkpoint_and_the_same_call_goes_on(task, tmp_path):
    class Interrupted(SourceTarget):
        def after_step(self, step):
            if step.index == 1:
                os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        trainer.train(settings(task, tmp_path), method=Interrupted)
    assert trainer.train(settings(task, tmp_path), method=Interrupted).metrics["resumed_from_step"] == 2
