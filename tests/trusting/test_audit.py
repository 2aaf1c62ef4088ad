"""`audit`, and what `predict` and `export` do after it."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from scipy.stats import binomtest

import trainer
from data_shards import open_images
from tests.support import contents, metrics_of, run
from tests.trusting.sheets import audit, command, filled_sheet, read, truth, write


def test_an_audit_measures_recalibrates_and_travels(run_dir, new_images, tmp_path):
    before = trainer.load(run_dir)
    rows = read(sheet := filled_sheet(run_dir, new_images / "first", 100))
    assert list(rows[0]) == ["path", "label"] and len({row["path"] for row in rows}) == 100
    assert command("audit", run_dir, "--labels", sheet) == 0

    files, found = [tmp_path / row["path"] for row in rows], metrics_of(run_dir)["audit"]
    right = np.array([answer.label == truth(row) for answer, row in zip(before.predict(files), rows, strict=True)])
    assert (found["n"], found["accuracy"], found["caveats"]) == (100, right.mean(), [])
    assert found["interval"] == pytest.approx(list(binomtest(right.sum(), 100).proportion_ci()))
    ones = right[[truth(row) == "one" for row in rows]]
    assert (found["by_class"]["one"]["n"], found["by_class"]["one"]["accuracy"]) == (len(ones), ones.mean())

    handed = trainer.load(shutil.copytree(run_dir / "model", tmp_path / "handed"))
    answers = handed.predict(files)
    assert [answer.label for answer in answers] == [answer.label for answer in before.predict(files)]
    assert np.mean([answer.confidence for answer in answers]) == pytest.approx(right.mean(), abs=0.02)
    assert (handed.verdict.basis, handed.verdict.accuracy) == ("audit", right.mean())

    assert command("report", run_dir, "--out", tmp_path / "report.html") == 0
    top = (tmp_path / "report.html").read_text().partition("</section>")[0]
    assert f"{right.mean():.1%} of 100 audited" in top and "100 images of first" in top and "estimate" not in top

    assert command("export", handed.folder, "--out", tmp_path / "model.pt2") == 0
    assert command("predict", handed.folder, *files, "--max-error=0.1", "--out", tmp_path / "out.csv") == 0
    extra = {"conceptshift.json": ""}
    program = torch.export.load(tmp_path / "model.pt2", extra_files=extra).module()
    carried = json.loads(extra["conceptshift.json"])
    assert carried["audit"] == found and carried["verdict"]["n"] == 100 and carried["target_labels"] == 4
    assert carried["data"] == {"source": "source", "target": "target"} and carried["date"] == found["date"]
    (threshold,) = [own["log_ratio"] for own in found["thresholds"] if own["max_error"] == 0.1]
    best = program(torch.cat([handed.pixels(file) for file in files]))[0].topk(2).values.log()
    accepted = [row["accepted"] == "1" for row in read(tmp_path / "out.csv")]
    assert sum(accepted) > 50 and sum((best[:, 0] - best[:, 1] > threshold).numpy() != accepted) <= 1


def test_predict_abstains_and_tells_another_kind_of_image(run_dir, new_images, tmp_path, capsys):
    audit(run_dir, new_images / "first", 200)
    out, later = tmp_path / "out.csv", new_images / "later"
    capsys.readouterr()
    assert command("predict", run_dir, later, "--max-error=0.05", "--precision=bf16", "--out", out) == 2
    assert command("predict", run_dir, later, "--max-error=0.05", "--coverage=0.98", "--out", out) == 0
    rows, said = read(out), capsys.readouterr().err
    wrong = [row["label"] != truth(row) for row in rows if row["accepted"] == "1"]
    assert len(wrong) > 50 and np.mean(wrong) <= 0.05 < np.mean([row["label"] != truth(row) for row in rows])
    assert f"{200 - len(wrong)} ({(200 - len(wrong)) / 200:.0%}) are left for a person" in said and "Drift" not in said
    assert np.mean([truth(row) in row["label_set"].split(" | ") for row in rows]) >= 0.95

    (tmp_path / "inverted").mkdir()
    for file in sorted(later.rglob("*.png"))[::8]:
        ImageOps.invert(Image.open(file)).save(tmp_path / "inverted" / file.name)
    for flags in (["--max-error=0.05"], []):
        assert command("predict", run_dir, tmp_path / "inverted", *flags, "--out", out) == 0
        assert "Drift" in (said := capsys.readouterr().err) and "90% confidence" not in said


def test_no_guarantee_without_enough_labels_or_for_a_wrong_model(run_dir, new_images, tmp_path, capsys):
    out = tmp_path / "out.csv"
    predict = "predict", run_dir, new_images / "later", "--out", out, "--max-error"
    assert command(*predict, 0.05) == 2 and "needs an audit" in capsys.readouterr().err
    sheet = audit(run_dir, new_images / "first", 40)
    assert command(*predict, 0.05) == 2 and "needs 45" in capsys.readouterr().err
    assert command(*predict, 5) == 2 and not out.exists()
    more = filled_sheet(run_dir, new_images / "first", 30, "--extend", sheet, name="more.csv")
    write(more, [row | {"label": "None of these"} for row in read(more)])
    assert command("audit", run_dir, "--labels", sheet, more) == 0
    found = metrics_of(run_dir)["audit"]
    assert found["n"] == 70 and found["by_class"]["none of these"] | {"interval": 0} == {
        "accuracy": 0,
        "interval": 0,
        "n": 30,
    }
    assert command(*predict, 0.05) == 0 and "No answer is accepted" in capsys.readouterr().err
    assert {row["accepted"] for row in read(out)} == {"0"}


def test_trained_and_suggested_images_never_count(task, run_dir, tmp_path, capsys):
    picks = tmp_path / "picks.csv"
    assert command("suggest", run_dir, task / "target", "--count=10", "--out", picks) == 0
    write(picks, picked := [row | {"label": truth(row)} for row in read(picks)])
    assert command("audit", run_dir, "--labels", picks) == 2 and "is from `suggest`" in capsys.readouterr().err
    write(picks, [{"path": row["path"], "label": row["label"]} for row in picked])
    assert command("audit", run_dir, "--labels", picks) == 2 and "cannot be an audit" in capsys.readouterr().err
    assert command("audit", run_dir, task / "source", "--out", tmp_path / "source.csv") == 2

    assert len(read(audit(run_dir, task / "target", 100))) == 64 - 10 - 4
    assert "adapted to these very images" in " ".join(metrics_of(run_dir)["audit"]["caveats"])
    assert command("suggest", run_dir, task / "target", "--count=64", "--out", tmp_path / "again.csv") == 0
    assert len(read(tmp_path / "again.csv")) == 10

    shutil.copytree(task / "target", tmp_path / "all")
    files = [file.relative_to(tmp_path) for file in (tmp_path / "all").rglob("*.png")]
    write(tmp_path / "own.csv", [{"path": file, "label": file.parent.name} for file in files])
    assert command("audit", run_dir, "--labels", tmp_path / "own.csv") == 0
    assert metrics_of(run_dir)["audit"]["n"] == 50 and "chosen at random" in capsys.readouterr().out


def test_labels_that_trained_the_starting_model_never_count(task, trained, tmp_path):
    run(task, tmp_path / "next", {"init": trained, "steps": 1, "data.source": task / "test", "data.test": "null"})
    drawn = open_images(str(filled_sheet(tmp_path / "next", task / "target", 64))).content_ids.tolist()
    assert len(drawn) == 60 and not set(drawn) & set(trainer.load(trained).description.few_shot_images)


def test_stopping_early_is_fair_and_skipping_widens_the_interval(run_dir, new_images, tmp_path):
    rows = read(sheet := filled_sheet(run_dir, new_images / "first", 60))
    found = []
    for blank in (range(50, 60), range(10, 20)):
        saved = tmp_path / "far" / "from" / "the" / "images" / "sheet (1).csv"
        saved.parent.mkdir(parents=True, exist_ok=True)
        write(saved, [row | {"label": ""} if place in blank else row for place, row in enumerate(rows)])
        assert command("audit", run_dir, "--labels", saved) == 0
        found.append(metrics_of(run_dir)["audit"])
    assert [(own["n"], own["skipped"]) for own in found] == [(50, 0), (50, 10)]
    worst = binomtest(round(50 * found[1]["accuracy"]), 60).proportion_ci().low
    assert found[1]["interval"][0] == pytest.approx(worst)
    assert command("audit", run_dir, new_images / "first", "--out", sheet) == 2


def test_mistakes_in_a_sheet_are_named_and_change_nothing(run_dir, new_images, tmp_path, capsys):
    rows = read(sheet := filled_sheet(run_dir, new_images / "first", 20))
    before = contents(run_dir)
    for changed, cause in (
        ([row | {"label": ""} for row in rows], "no labels yet"),
        ([rows[0] | {"label": "threee"}, *rows[1:]], "Did you mean three?"),
        ([rows[0] | {"path": "gone.png"}, *rows[1:]], "gone.png"),
    ):
        write(sheet, changed)
        assert command("audit", run_dir, "--labels", sheet) == 2 and cause in capsys.readouterr().err
    for words in ([], [new_images], ["--labels", new_images], ["--width=10"], [new_images, "--labels", sheet]):
        assert command("audit", run_dir, *words) == 2
    assert contents(run_dir) == before


def test_an_edited_audit_is_refused(run_dir, new_images):
    audit(run_dir, new_images / "first", 20)
    file = run_dir / "model" / "audit.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"accuracy": 0.999}))
    with pytest.raises(trainer.InputError, match="damaged or was edited"):
        trainer.load(run_dir)


def test_an_audit_lasts_as_long_as_its_weights(run_dir, new_images, capsys):
    audit(run_dir, new_images / "first", 30)
    found, again = metrics_of(run_dir), ("train", "--config", run_dir / "config.yaml", "--run_dir", run_dir)
    assert command(*again) == 0 and "30 audited images" in " ".join(
        capsys.readouterr().out.split("Finished")[1].split()
    )
    assert (metrics_of(run_dir)["audit"], metrics_of(run_dir)["verdict"]) == (found["audit"], found["verdict"])
    assert command(*again, "--steps=81") == 0 and "audit" not in metrics_of(run_dir)
    assert trainer.load(run_dir).verdict.basis != "audit" and "changed since its audit" in capsys.readouterr().err
