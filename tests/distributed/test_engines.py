"""DDP and every ZeRO stage, on real processes, against one process."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.device_reads import ONLY_WHEN_LOGGING, WATCHED
from tests.small_baselines import BASELINES, UNDER_ZERO, baseline
from tests.support import (
    NO_NAMES,
    TEST_IMAGES,
    assert_same_state,
    checkpoints_of,
    environment,
    flags,
    launcher,
    metrics_of,
    run,
    state_of,
)
from tests.warm import run_ranks
from trainer.engine.stepper import Stepper
from trainer.recipes.checking import flatten

# Without batch statistics an untrained network's features barely depend on the image, unless its input is large.
SGD = {"network.batch_norm": "frozen", "network.std": 0.02, "optim.name": "sgd", "optim.lr": 0.03, "steps": 4}
RCE = {"method": "rce", "data.shots": 2, "data.validation_shots": 1}
UNIFIED = SGD | RCE | {"method": "unified", "backbone": "test_vit", "network.pretrained": False, "data.image_size": 32}
UNIFIED |= {"optim.lr": 0.003, "unified.threshold": 0.3, "unified.tau": 5, "unified.contrast_width": 24}
UNIFIED |= {"unified.discriminator_width": 16, "views.strong.erase": 0.5, "eval_every": 2}
# Without target labels, adapting follows the teacher's mean confidence over all ranks.
UNLABELLED = UNIFIED | {"data.shots": 0, "unified.start": 0, "unified.sureness": 0.41, "unified.threshold": 0}
UNLABELLED |= {"unified.wait": 0}
ADAPT = {"method": "adapt", "optim.lr": 0.003, "precision": "fp32"}
ADAPT |= {"adapt.lambda_contrast": 0.1}  # with these it has every loss
ADAPT |= NO_NAMES
MATCH_ONE_PROCESS = {
    "concept_uda": SGD | {"concept_uda.lambda_d": 2, "concept_uda.randint": 0.3},
    "rce": SGD | RCE | {"optim.lr": 0.003, "select": "validation", "eval_every": 2},
    "source_target": SGD | RCE | {"method": "source_target", "optim.lr": 0.003, "optim.clip": 0.5},
    "adam": SGD | {"optim.name": "adamw", "optim.lr": 1e-4, "method": "source_target"},
    "synchronised": SGD | {"network.batch_norm": "synchronised", "concept_uda.tau": 5, "optim.lr": 0.001, "steps": 2},
    "large_backbone": SGD
    | {"backbone": "test_vit", "network.pretrained": False, "data.image_size": 32, "optim.layer_decay": 0.5}
    | {"network.frozen_layers": 1, "network.activation_checkpointing": True, "optim.lr": 0.003},
    "unified": UNIFIED,
    "unlabelled": UNLABELLED,
    "adapt": SGD | RCE | ADAPT,
    "words": SGD | ADAPT | {"adapt.class_names": "always", "data.balanced": True},
    "uncapped": SGD
    | {
        "concept_uda.alignment": "uncapped",
        "concept_uda.lambda_swap": 0,
        "concept_uda.shared_scorer": True,
        "concept_uda.discriminator_lr_scale": 3,
        "optim.clip": 0.5,
        "data.concepts": "complete",
        "seed": 1,  # with 0, rounding decides between two results, as it does for a ReLU's input at 0
    },
}
# Per-rank batch norm and Adam, as in a real run.
RESUMED = RCE | {"rce.bank": "rolling", "rce.separate_passes": True}
HALF = {"concept_uda.tau": 5, "optim.name": "sgd", "optim.lr": 0.01, "optim.clip": 0.5, "steps": 2}
WATCHED_UNDER_DDP = ("concept_uda-fp32", "rce-fp32", "unified-fp32", "unified-bf16")
WITH_STATE = ("srdc", "utep", "conda")
ENGINES = {"ddp": "cpu", "zero1": "zero1", "zero2": "zero2", "zero3": "zero3"}


def launch(task, folder, engine, processes, plan):
    if engine != "ddp":
        pytest.importorskip("deepspeed")
    runs = [(flags(task, folder / name, settings), stop_at) for name, settings, stop_at in plan]
    (folder / "plan.json").write_text(json.dumps(runs))
    script = Path(__file__).with_name("run_many.py")
    own_store = environment(CONCEPTSHIFT_DATA_CACHE=str(folder / "cache"))  # so that the ranks compute the features
    run_ranks(launcher(ENGINES[engine], processes), [script, folder / "plan.json"], folder / "log", own_store)


def logged(run_dir, tag):
    """The mean over the steps since the log line before."""
    return EventAccumulator(str(run_dir / "tensorboard")).Reload().Scalars(tag)[-1].value


@pytest.fixture(scope="module")
def cases(task, siglip, dinov2, tmp_path_factory):
    # Under accumulation a masked mean is per micro-batch, so that case has no unknown concepts.
    table = tmp_path_factory.mktemp("table") / "complete.csv"
    table.write_text("class,round,straight\nzero,1,0\none,0,1\ntwo,0,1\nthree,1,1\n")
    # A threshold among the discriminator's losses, so that the gate both opens and shuts.
    run(task, table.parent / "probe", MATCH_ONE_PROCESS["concept_uda"] | {"concept_uda.tau": 0.01})
    tau = logged(table.parent / "probe", "loss/discriminator")
    changes = {"uncapped": {"data.concepts": table}, "concept_uda": {"concept_uda.tau": tau}}
    (table.parent / "words.txt").write_text("round\nis thin\nhas a loop\n")
    changes["words"] = {"backbone": dinov2, "text_model": siglip, "data.concept_words": table.parent / "words.txt"}
    changes["words"] |= {"network.std": 0.2}
    return {name: settings | changes.get(name, {}) for name, settings in MATCH_ONE_PROCESS.items()}


@pytest.fixture(scope="module")
def alone(task, cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    for name, settings in cases.items():
        run(task, folder / name, settings)
    run(task, folder / "half-way", cases["adam"] | {"checkpoint_every": 2})
    shutil.rmtree(checkpoints_of(folder / "half-way")[-1])
    return folder


@pytest.fixture(scope="module", params=list(ENGINES))
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def runs(engine, task, cases, alone, tmp_path_factory):
    folder = tmp_path_factory.mktemp(engine)
    shutil.copytree(alone / "half-way", folder / "from-one-process")
    plan = [(name, settings, None) for name, settings in cases.items()]
    plan += [
        ("accumulated", cases["uncapped"] | {"accumulate": 2}, None),
        ("unbroken", RESUMED, None),
        ("resumed", RESUMED, 1),
        ("resumed", RESUMED, None),
        ("unified-resumed", UNLABELLED, 0),
        ("unified-resumed", UNLABELLED, None),
        ("stopped", cases["adam"], 0),
        ("from-one-process", cases["adam"], None),
        *((precision, HALF | {"precision": precision}, None) for precision in ("fp32", "bf16", "fp16")),
        ("overflow", HALF | {"precision": "fp16", "concept_uda.lambda_c": 1e6}, None),
    ]
    if engine == "ddp":
        plan += [(f"watched-{name}", WATCHED[name], None) for name in WATCHED_UNDER_DDP]
        plan += [(name, baseline(settings), None) for name, settings in BASELINES.items()]
        plan += [(f"{name}-resumed", baseline(BASELINES[name]), at) for name in WITH_STATE for at in (0, None)]
    elif engine == "zero3":
        plan += [(name, baseline(BASELINES[name]), None) for name in UNDER_ZERO]
    if engine in ("zero1", "zero2"):
        plan.append(("compiled", cases["source_target"] | {"compile": True}, None))
    if engine != "ddp":
        plan.append(("offloaded", cases["adam"] | {"distributed.offload_optimizer": True}, 0))
        plan.append(("offloaded", cases["adam"] | {"distributed.offload_optimizer": True}, None))
    launch(task, folder, engine, 2, plan)
    return folder


def assert_ran_on(folder, engine, world_size):
    metrics = metrics_of(folder)
    assert (metrics["engine"], metrics["world_size"]) == (engine, world_size)
    return metrics


@pytest.mark.parametrize("case", list(MATCH_ONE_PROCESS))
def test_two_ranks_equal_one_process(engine, runs, alone, case):
    ours, expected = assert_ran_on(runs / case, engine, 2), assert_ran_on(alone / case, "single", 1)
    assert_same_state(runs / case, alone / case, 1e-5)
    assert ours["target"]["class_accuracy"] == expected["target"]["class_accuracy"]
    assert ours["target"]["n"] == TEST_IMAGES


def test_compiled_backbones_train_alike_under_zero(engine, runs, alone):
    if engine not in ("zero1", "zero2"):
        pytest.skip("only these are launched with it")
    assert assert_ran_on(runs / "compiled", engine, 2)["compiled"]
    assert_same_state(runs / "compiled", alone / "source_target", 1e-5)


def test_the_ranks_share_the_feature_pass(engine, runs):
    features = metrics_of(runs / "adapt")["features"]
    assert features["computed"] == features["images"] == 96 + 64 + TEST_IMAGES


def test_logged_values_are_global(engine, runs, alone):
    assert 0 < logged(alone / "concept_uda", "train/gate_open") < 1
    for tag in ("loss/class", "loss/concept", "loss/discriminator", "train/gate_open"):
        assert logged(runs / "concept_uda", tag) == pytest.approx(logged(alone / "concept_uda", tag), abs=1e-5)


def test_accumulation_equals_one_large_batch(engine, runs, alone):
    assert_ran_on(runs / "accumulated", engine, 2)
    assert_same_state(runs / "accumulated", alone / "uncapped", 1e-5)


def test_a_signal_to_one_rank_stops_all_and_resuming_is_exact(engine, runs):
    assert assert_ran_on(runs / "resumed", engine, 2)["resumed_from_step"] == 3
    assert_same_state(runs / "resumed", runs / "unbroken")


def test_the_teacher_prototypes_and_class_shares_resume_exactly(engine, runs):
    assert assert_ran_on(runs / "unified-resumed", engine, 2)["resumed_from_step"] == 2
    assert_same_state(runs / "unified-resumed", runs / "unlabelled")
    state = state_of(runs / "unlabelled")
    assert state["prototypes.totals"].any() and state["class_shares.totals"].all()
    assert not torch.equal(state["model.head.weight"], state["student.head.weight"])
    assert logged(runs / "unified", "train/confident") > 0
    assert logged(runs / "unlabelled", "train/confident") > 0 and 0 < logged(runs / "unlabelled", "train/trust") < 1


@pytest.fixture(scope="module")
def baselines_alone(task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("baselines")
    for name, settings in BASELINES.items():
        run(task, folder / name, baseline(settings))
    return folder


@pytest.mark.parametrize("name", list(BASELINES))
def test_a_baseline_on_two_ranks_equals_one_process_and_resumes_exactly(engine, runs, baselines_alone, name):
    if engine != "ddp" and (engine != "zero3" or name not in UNDER_ZERO):
        pytest.skip("run under DDP and, where it can be, ZeRO 3")
    assert_ran_on(runs / name, engine, 2)
    assert_same_state(runs / name, baselines_alone / name, 1e-4)
    if engine == "ddp" and name in WITH_STATE:
        assert metrics_of(runs / f"{name}-resumed")["resumed_from_step"] == 2
        assert_same_state(runs / f"{name}-resumed", runs / name)


def test_no_step_under_ddp_reads_from_the_device(engine, runs):
    if engine != "ddp":
        pytest.skip("DeepSpeed reads its overflow flag in every step")
    for name in WATCHED_UNDER_DDP:
        for rank in (0, 1):
            assert (runs / f"watched-{name}" / f"reads-{rank}.txt").read_text() == ONLY_WHEN_LOGGING


def test_one_process_hands_over_to_two_ranks(engine, runs, alone):
    assert assert_ran_on(runs / "from-one-process", engine, 2)["resumed_from_step"] == 2
    assert_same_state(runs / "from-one-process", alone / "adam", 1e-5)


def test_two_ranks_hand_over_to_one_process_and_no_sample_is_lost(engine, runs, alone, task, cases, monkeypatch):
    def seen_in(name):
        return Counter(int(row) for file in (runs / name).glob("seen-*") for row in file.read_text().split())

    seen, take_step = seen_in("stopped"), Stepper.step

    def recording(self, batches, step):
        seen.update(batches["source"].index.tolist())
        return take_step(self, batches, step)

    monkeypatch.setattr(Stepper, "step", recording)
    assert run(task, runs / "stopped", cases["adam"])["resumed_from_step"] == 2
    assert seen == seen_in("adam") and seen.total() == 32
    assert_same_state(runs / "stopped", alone / "adam", 1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.25), ("fp16", 0.08)])
def test_half_precision_follows_the_float32_gradient(engine, runs, precision, tolerance):
    assert assert_ran_on(runs / precision, engine, 2)["precision"] == precision
    ours, exact = (state_of(runs / name)["model.head.weight/momentum_buffer"] for name in (precision, "fp32"))
    assert 0 < (ours - exact).norm() < tolerance * exact.norm()


def test_float16_skips_updates_that_overflow_and_lowers_its_scale(engine, runs):
    state = json.loads((checkpoints_of(runs / "overflow")[-1] / "state.json").read_text())
    assert state["optimizer"]["loss_scale"] == 2**12
    momentum = state_of(runs / "overflow")["model.head.weight/momentum_buffer"]
    assert torch.equal(momentum, torch.zeros_like(momentum))


def test_an_offloaded_optimiser_trains_and_resumes_alike(engine, runs, alone):
    if engine == "ddp":
        pytest.skip("only ZeRO offloads")
    assert assert_ran_on(runs / "offloaded", engine, 2)["resumed_from_step"] == 2
    assert_same_state(runs / "offloaded", alone / "adam", 1e-5)


@pytest.mark.parametrize(("kind", "processes"), [("zero3", 3), ("ddp", 4)])
def test_one_shard_and_ragged_evaluation_on_more_ranks(task, tmp_path, kind, processes):
    # In batches of 7 on 3 ranks, the 22nd image gives only the first rank a second batch.
    settings = MATCH_ONE_PROCESS["rce"] | {"batch_size": 12, "eval_batch_size": 7, "steps": 3}
    launch(task, tmp_path, kind, processes, [("many", settings, None)])
    expected = run(task, tmp_path / "one", settings)
    scores = assert_ran_on(tmp_path / "many", kind, processes)["target"]
    assert flatten(scores) == pytest.approx(flatten(expected["target"]), abs=1e-5)
    assert expected["target"]["n"] == 22
    assert_same_state(tmp_path / "many", tmp_path / "one", 1e-5)
