"""What earlier releases stored still works. Their files lie beside the public data sets."""

import csv
import shutil
from pathlib import Path

import pytest

from data_shards import open_images
from tests.support import metrics_of
from trainer.commands.cli import main


@pytest.fixture
def releases(real_data):
    if not (folders := sorted(file.parent for file in real_data.parent.glob("released/*/concepts.csv"))):
        pytest.skip("the released files are absent")
    return folders


@pytest.mark.parametrize("name", ["unified", "concept_uda", "rce", "adapt"])
def test_runs_predict_the_same_and_resume(releases, tmp_path, monkeypatch, name):
    def rows(file):
        with Path(file).open(encoding="utf-8-sig") as stream:
            return list(csv.reader(stream))

    for release in (release for release in releases if (release / name).is_dir()):
        monkeypatch.chdir(shutil.copytree(release, tmp_path / release.name, copy_function=shutil.copyfile))
        flags = ["--unfamiliar"] * ("unfamiliar" in rows(f"{name}.csv")[0])
        assert main(["predict", name, "target", "--out=now.csv", *flags]) == 0
        (header, *now), (old_header, *then) = rows("now.csv"), rows(f"{name}.csv")
        assert header == old_header and [row[:2] for row in now] == [row[:2] for row in then]
        for ours, theirs in zip(now, then, strict=True):
            assert list(map(float, ours[2:])) == pytest.approx(list(map(float, theirs[2:])), abs=2e-4)
        assert main(["train", f"--config={name}/config.yaml", "--steps=24"]) == 0
        assert metrics_of(tmp_path / release.name / name)["resumed_from_step"] == 20


def test_shards_hold_the_same_images_and_train(releases, tmp_path, monkeypatch):
    for release in releases:
        monkeypatch.chdir(shutil.copytree(release, tmp_path / release.name, copy_function=shutil.copyfile))
        then, now = open_images("shards"), open_images("source")
        assert (then.class_names, then.labels.tolist()) == (now.class_names, now.labels.tolist())
        assert all(then.image(row).tobytes() == now.image(row).tobytes() for row in range(len(now)))
        assert main(["inspect", "shards", "--sheet=sheet.png"]) == 0
        assert main(["train", "--method=source_target", "--data.source=shards", "--steps=2"]) == 0
