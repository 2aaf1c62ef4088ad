"""The few-shot protocol and the choice of the model."""

import logging
import re
import shutil

import numpy as np
import pytest
import tifffile

import trainer
from data_shards import Conversion, open_images
from tests.support import flags, run
from trainer.commands.cli import main
from trainer.config import Data
from trainer.data.splits import open_splits
from trainer.engine.selection import choose
from trainer.errors import InputError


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
    model = trainer.load(shutil.copytree(tmp_path / "run", tmp_path / "moved"))
    scores = model.evaluate(open_images(str(task / "target")))
    assert (scores["n"], scores["test_images_left_out"]) == (44, 20)
    model.report(tmp_path / "report.html", source=str(task / "source"), test=str(task / "target"))
    assert "Scored on 44 test images" in (tmp_path / "report.html").read_text()


def test_a_class_that_the_source_lacks_can_be_declared(task, tmp_path):
    shutil.copytree(task / "source", tmp_path / "source", ignore=shutil.ignore_patterns("two"))
    settings = {"method": "rce", "data.source": tmp_path / "source", "data.concepts": "null", "data.shots": 1}
    metrics = run(task, tmp_path / "run", settings | {"data.extra_classes": "[two]", "steps": 2})
    assert metrics["classes_short_of_anchors"] == {"source": {"two": 0}} and metrics["data"]["classes"] == 4


def table_of(task, domain, file, header, cells):
    """A table of a domain's images, with `cells(class name)` after each path."""
    images = sorted((task / domain).glob("*/*.png"))
    file.write_text("\n".join([header, *(f"{path.relative_to(task)},{cells(path.parent.name)}" for path in images)]))
    return str(file)


def test_the_column_settings_serve_every_table_and_all_are_read_before_any_is_packed(task, tmp_path, monkeypatch):
    monkeypatch.setenv("CONCEPTSHIFT_DATA_CACHE", str(tmp_path / "cache"))
    tables = {
        "source": table_of(task, "source", tmp_path / "s.csv", "path,label", str),
        "target": table_of(task, "target", tmp_path / "t.csv", "path,scanner", len),
        "test": table_of(task, "test", tmp_path / "e.csv", "path,digit", str),
        "root": str(task),
    }
    with pytest.raises(InputError, match=r"data\.test: .*--label-column digit"):
        splits_of(task, **tables)
    with pytest.raises(InputError, match="no column is named 'digt'"):
        splits_of(task, **tables, label_column="digt")
    assert not (tmp_path / "cache").exists()
    splits = splits_of(task, **tables, label_column="digit")
    assert len(splits.target) == 64
    assert all(
        f"/{splits.test.class_names[label]}/" in splits.test.name(i) for i, label in enumerate(splits.test.labels)
    )


def test_concepts_of_other_names_are_reported_by_train_and_evaluate(task, tmp_path, capsys, monkeypatch):
    for logger in map(logging.getLogger, ("trainer", "data_shards", "concept_kernels")):
        for name in ("handlers", "propagate", "level"):  # the command changes them
            monkeypatch.setattr(logger, name, getattr(logger, name))
    source = table_of(task, "source", tmp_path / "s.csv", "path,label,loop", lambda name: f"{name},1")
    test = table_of(task, "test", tmp_path / "e.csv", "path,label,loops", lambda name: f"{name},-1")
    settings = {"data.root": task, "data.source": source, "data.test": test, "data.concepts": "null", "steps": 1}
    for command in (
        ["train", *flags(task, tmp_path / "run", settings), "--data.absent_values", "-1"],
        ["evaluate", str(tmp_path / "run"), test, "--root", str(task), "--absent-values", "-1"],
    ):
        assert main(command) == 0
        assert re.search(r"'loops' of .* match none of the model's \('loop'\)", capsys.readouterr().err)


def test_test_images_that_trained_the_model_are_left_out_and_counted(task, tmp_path):
    shutil.copytree(task / "target", tmp_path / "test")
    for number, file in enumerate(sorted((task / "source" / "one").iterdir())[:5]):
        shutil.copy(file, tmp_path / "test" / "one" / f"renamed{number}.png")
    for name in ("one", "two"):
        (tmp_path / "few" / name).mkdir(parents=True)
        shutil.copy(min((task / "target" / name).iterdir()), tmp_path / "few" / name)
    splits = splits_of(task, test=str(tmp_path / "test"), labelled=str(tmp_path / "few"))
    assert (len(splits.test), splits.protocol["test_images_left_out"]) == (62, 7)
    assert not ids(splits.test) & (ids(splits.source) | ids(splits.labelled))
    assert "training_accuracy" not in splits.protocol
    splits = splits_of(task, test=str(task / "source"))
    assert splits.protocol["training_accuracy"] and len(splits.test) == len(splits.source)


def test_a_runs_sets_share_one_scale_which_the_test_set_does_not_move(tmp_path):
    levels = {"source": (3000, 6000), "target": (4000, 12000), "test": (6000, 40000), "later": (2500, 5000)}
    for setting, pair in levels.items():
        for name, level in zip("ab", pair, strict=True):
            (tmp_path / setting / name).mkdir(parents=True)
            bands = np.full((5, 8, len(setting) + 8), 7, "u2")
            bands[1] = level
            tifffile.imwrite(tmp_path / setting / name / "x.tif", bands, photometric="minisblack", description=setting)

    def tones(images):
        return sorted(images.image(i).getpixel((0, 0))[0] for i in range(2))

    splits = splits_of(tmp_path, test=str(tmp_path / "test"), bands="2")
    assert splits.conversion == Conversion((2,), (0, 16383))
    assert [tones(images) for images in (splits.source, splits.target, splits.test)] == [[47, 93], [62, 187], [93, 255]]
    data = Data(source=str(tmp_path / "source"), target=str(tmp_path / "later"))
    later = open_splits(data, needs_concept_labels=False, conversion=splits.conversion)
    assert later.conversion == splits.conversion and tones(later.target) == [39, 78]
    assert later.source.fingerprint == splits.source.fingerprint
    assert tones(splits_of(tmp_path, bands=[2], levels="0,6000").source) == [128, 255]


def test_a_sheet_keeps_the_classes_na_and_minus_one(task, tmp_path):
    source = shutil.copytree(task / "source", tmp_path / "source")
    (source / "one").rename(source / "NA"), (source / "two").rename(source / "-1")
    for number, file in enumerate(sorted((task / "target" / "one").iterdir())[:3]):
        shutil.copy(file, tmp_path / f"{number}.png")
    (tmp_path / "sheet.csv").write_text("path,label\n0.png,NA\n1.png,-1\n2.png,\n")
    labelled = open_splits(Data(source=str(source), labelled=str(tmp_path / "sheet.csv")), False).labelled
    assert {labelled.name(i): labelled.class_names[k] for i, k in enumerate(labelled.labels)} == {
        "0.png": "NA",
        "1.png": "-1",
    }


def test_a_source_images_concepts_do_not_go_to_its_namesake_in_another_domain(task, tmp_path):
    for domain in ("source", "test"):
        for name in ("one", "two"):
            (tmp_path / domain / name).mkdir(parents=True)
            shutil.copy(min((task / domain / name).iterdir()), tmp_path / domain / name / "0.png")
    settings = {name: str(tmp_path / name) for name in ("source", "test")} | {"concepts": str(tmp_path / "c.csv")}
    for more, expected in (("", [-1, -1]), ("test/two/0.png,1\n", [-1, 1])):
        (tmp_path / "c.csv").write_text("path,loop\none/0.png,1\ntwo/0.png,0\n" + more)
        test = open_splits(Data(**settings), needs_concept_labels=True).test
        assert test.concepts[np.argsort(test.labels), 0].tolist() == expected
