import pytest
import timm
import torch
from safetensors.torch import save_file

from benchmarks.speed.workload import make_trainer
from tests.support import NO_NAMES, run, state_of

pytestmark = pytest.mark.gpu
METHODS = {
    "concept_uda": {"concept_uda.embedding_size": 64},
    "rce": {"method": "rce", "data.shots": 2},
    "unified": {"method": "unified"},
}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("method", list(METHODS))
def test_it_learns_and_resumes_on_the_native_kernels(task, tmp_path, method, precision):
    settings = METHODS[method] | {"precision": precision, "batch_size": 16, "optim.lr": 0.003}
    run(task, tmp_path, settings | {"steps": 20})
    metrics = run(task, tmp_path, settings | {"steps": 150})
    assert (metrics["device"], metrics["kernels"], metrics["resumed_from_step"]) == ("cuda", "native", 20)
    assert metrics["target"]["accuracy"] > 0.8
    assert all(tensor.isfinite().all() for tensor in state_of(tmp_path).values())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("method", list(METHODS))
def test_a_step_never_waits_for_the_device(task, method, precision):
    data = {f"data.{name}": task / name for name in ("source", "target")} | {"data.concepts": task / "concepts.csv"}
    settings = data | METHODS[method] | {"precision": precision, "optim.clip": 1, "data.test": "null"}
    trainer = make_trainer("demo", settings, torch.device("cuda"))
    for _ in range(3):
        trainer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.isfinite().all() for parameter in trainer.stepper.method.parameters())


def test_adapt_learns_with_a_tuned_teacher(task, tmp_path):
    save_file(timm.create_model("resnet18").state_dict(), weights := tmp_path / "random.safetensors")
    teacher = {"adapt.tune": "always", "adapt.teacher_steps": 100, "adapt.teacher_weights": weights}
    metrics = run(task, tmp_path / "run", {"method": "adapt", "steps": 200, "batch_size": 32} | teacher | NO_NAMES)
    assert (metrics["device"], metrics["graph"]) == ("cuda", "captured")
    assert metrics["adaptation"]["teachers"] == ["probe", "tuned"] and metrics["target"]["accuracy"] > 0.7
