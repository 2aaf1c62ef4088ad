"""Which runs are captured and compiled without being asked."""

import dataclasses
import logging

import pytest
import torch

from tests.support import flags, spec
from trainer.data.splits import open_splits
from trainer.distributed.launch import Launch
from trainer.engine import speed_ups
from trainer.methods.building import build_method
from trainer.models.backbones import build_backbone
from trainer.models.compiling import forward_operations
from trainer.recipes.loading import load_config

GPU = Launch(0, 1, torch.device("cuda"), "bf16", deepspeed=False)


def choices(task, settings, launch=GPU, ran_with=None):
    config = load_config(flags(task, "unused", settings))
    method = build_method(config, open_splits(config.data, needs_concept_labels=False))
    return (
        speed_ups.captures(config, launch, method),
        speed_ups.compiles(config, launch, method, 2 * config.batch_size, ran_with),
    )


def test_operations_are_counted_as_published():
    backbone = build_backbone(spec(size=224, backbone="resnet18", pretrained=False))
    assert forward_operations(backbone, 224) == pytest.approx(2 * 1.814e9, rel=0.01)  # torchvision's multiply-adds


def test_only_a_long_run_on_a_gpu_is_captured_and_only_a_very_long_one_compiled(task):
    assert choices(task, {"steps": 100}) == (False, False)
    assert choices(task, {"steps": 2000}) == (True, False)
    assert choices(task, {"steps": 10**10}) == (True, True)
    assert choices(task, {"steps": 10**10, "graph": False, "compile": False}) == (False, False)
    assert choices(task, {"steps": 10**10}, dataclasses.replace(GPU, device=torch.device("cpu"))) == (False, False)


@pytest.mark.parametrize(("steps", "compiled"), [(100, True), (10**10, False)])
def test_a_resumed_run_keeps_its_choice(task, steps, compiled):
    assert choices(task, {"steps": steps}, ran_with={"device": "cuda", "compiled": compiled})[1] == compiled


def test_a_method_that_cannot_goes_on_with_a_line_each(task, caplog):
    caplog.set_level(logging.INFO, "trainer")
    assert choices(task, {"steps": 10**10, "method": "senn"}) == (False, False)
    assert caplog.text.count("The run goes without") == 2


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_is_compiled_up_to_stage_2(task, monkeypatch, stage):
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", str(stage))
    assert choices(task, {"steps": 10**10}, dataclasses.replace(GPU, deepspeed=True)) == (False, stage < 3)
