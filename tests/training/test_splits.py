"""The few-shot protocol and the choice of the model."""

import shutil

import numpy as np
import pytest

import trainer
from data_shards import open_images
from tests.support import run
from trainer.config import Data
from trainer.engine.splits import open_splits
from trainer.evaluation.selection import choose


def splits_of(task, **settings):
    paths = {"source": str(task / "source"), "target": str(task / "target"), "test": str(task / "target")}
    return open_splits(Data(**paths | settings), needs_concept_labels=False)


def ids(images):
    return set(images.content_ids.tolist())


def test_drawn_shots_are_per_class_seeded_and_never_scored(task):
    splits = splits_of(task, shots=2)
    assert np.bincount(splits.labelled.labels).tolist() == [2] * 4
    assert np.bincount(splits.validation.labels).tolist() == [3] * 4
    assert len(splits.test) == 44 and len(ids(splits.labelled) | ids(splits.validation) | ids(splits.test)) == 64
    assert splits.protocol["test_images_left_out"] == 20
    assert not splits.target.class_names and (splits.target.labels == -1).all()
    assert ids(splits_of(task, shots=2).labelled) == ids(splits.labelled)
    assert ids(splits_of(task, shots=2, split_seed=1).labelled) != ids(splits.labelled)


def test_a_class_with_too_few_images_gives_what_it_has(task, tmp_path):
    shutil.copytree(task / "target", tmp_path / "target")
    for file in sorted((tmp_path / "target" / "one").iterdir())[1:]:
        file.unlink()
    labelled = splits_of(task, shots=3, target=str(tmp_path / "target")).labelled
    assert (
        dict(zip(labelled.class_names, np.bincount(labelled.labels), strict=True))["one"] == 1 and len(labelled) == 10
    )


@pytest.mark.parametrize(("drop", "scored", "overlap"), [(False, 60, 4), (True, 56, 0)])
def test_published_lists_report_their_overlap(task, tmp_path, drop, scored, overlap):
    shutil.copytree(task / "target", tmp_path / "target")
    lines = {"labelled": [], "validation": [], "test": []}
    for label, folder in enumerate(sorted((tmp_path / "target").iterdir())):
        listed = [f"{file.relative_to(tmp_path)} {label}" for file in sorted(folder.iterdir())]
        for name, part in (("labelled", listed[:1]), ("validation", listed[1:2]), ("test", listed[1:])):
            lines[name] += part
    for name, part in lines.items():
        (tmp_path / f"{name}.txt").write_text("\n".join(part))
    splits = splits_of(task, shots=1, drop_overlap=drop, **{name: str(tmp_path / f"{name}.txt") for name in lines})
    assert (len(splits.labelled), len(splits.test), splits.protocol.get("test_overlap", 0)) == (4, scored, overlap)


def test_held_out_images_do_not_train(task):
    splits = splits_of(task, development=10, source_validation=0.25, shots=1)
    assert len(splits.test) == 10 and not ids(splits.test) & (ids(splits.target) | ids(splits.labelled))
    assert len(splits.source_validation) == 24 and not ids(splits.source_validation) & ids(splits.source)


def test_the_choice_ignores_test_scores_and_ties_go_to_the_later():
    pairs = [(0.5, 0.9), (0.7, 0.1), (0.7, 0.2), (0.6, 1.0)]
    history = [{"validation": {"accuracy": v}, "target": {"accuracy": t}} for v, t in pairs]
    assert choose(history, "validation") is history[2]


def test_early_stopping_keeps_the_best_validated_model_across_a_resume(task, tmp_path):
    settings = {"method": "source_target", "data.shots": 1, "select": "validation", "patience": 2, "eval_every": 2}
    settings |= {"optim.lr": 0.03, "optim.schedule": "constant"}
    run(task, tmp_path, settings | {"steps": 4})
    metrics = run(task, tmp_path, settings | {"steps": 200})
    scores = {entry["step"]: entry["validation"]["accuracy"] for entry in metrics["evaluations"]}
    assert metrics["steps"] == metrics["selected_step"] + 4 < 200
    assert scores[metrics["selected_step"]] == max(scores.values()) > scores[metrics["steps"]]
    stored = trainer.load(tmp_path).evaluate(open_images(str(task / "test")))
    assert stored["class_accuracy"] == metrics["target"]["class_accuracy"]
    assert run(task, tmp_path, settings | {"steps": 200})["selected_step"] == metrics["selected_step"]


def test_a_stored_model_never_scores_its_own_shots(task, tmp_path):
    run(task, tmp_path / "run", {"method": "source_target", "data.shots": 2, "data.development": 10, "steps": 1})
    model = trainer.load(shutil.copytree(tmp_path / "run" / "model", tmp_path / "moved"))
    scores = model.evaluate(open_images(str(task / "target")))
    assert (scores["n"], scores["test_images_left_out"]) == (44, 20)
    model.report(tmp_path / "report.html", source=str(task / "source"), test=str(task / "target"))
    assert "Scored on 44 test images" in (tmp_path / "report.html").read_text()


def test_a_class_that_the_source_lacks_can_be_declared(task, tmp_path):
    shutil.copytree(task / "source", tmp_path / "source", ignore=shutil.ignore_patterns("two"))
    settings = {"method": "rce", "data.source": tmp_path / "source", "data.concepts": "null", "data.shots": 1}
    metrics = run(task, tmp_path / "run", settings | {"data.extra_classes": "[two]", "steps": 2})
    assert metrics["classes_short_of_anchors"] == {"source": {"two": 0}} and metrics["data"]["classes"] == 4
