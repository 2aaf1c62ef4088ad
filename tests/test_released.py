"""What earlier releases stored and offered still works. Their files lie beside the public data sets."""

import csv
import importlib
import json
import shutil
from pathlib import Path

import pytest

from tests.support import metrics_of
from trainer.cli import main
from trainer.recipes import flatten, load_config


@pytest.fixture
def releases(real_data):
    if not (folders := sorted(file.parent for file in real_data.parent.glob("released/*/names.txt"))):
        pytest.skip("the released files are absent")
    return folders


def test_names_and_recipes_are_kept(releases):
    for release in releases:
        for module, name in (line.split(":") for line in (release / "names.txt").read_text().split()):
            assert hasattr(importlib.import_module(module), name), f"{module}:{name}"
        for line in (release / "recipes.jsonl").read_text().splitlines():
            recipe = json.loads(line)
            now = flatten(load_config(["--config", recipe["recipe"]]).as_written())
            assert flatten(recipe["settings"]).items() <= now.items(), recipe["recipe"]


@pytest.mark.parametrize("name", ["unified", "concept_uda", "rce"])
def test_runs_predict_the_same_and_resume(releases, tmp_path, monkeypatch, name):
    def rows(file):
        with Path(file).open(encoding="utf-8-sig") as stream:
            return list(csv.reader(stream))

    for release in releases:
        monkeypatch.chdir(shutil.copytree(release, tmp_path / release.name, copy_function=shutil.copyfile))
        assert main(["predict", name, "target", "--out=now.csv"]) == 0
        (header, *now), (old_header, *then) = rows("now.csv"), rows(f"{name}.csv")
        assert header == old_header and [row[:2] for row in now] == [row[:2] for row in then]
        for ours, theirs in zip(now, then, strict=True):
            assert list(map(float, ours[2:])) == pytest.approx(list(map(float, theirs[2:])), abs=2e-4)
        assert main(["train", f"--config={name}/config.yaml", "--steps=24"]) == 0
        assert metrics_of(tmp_path / release.name / name)["resumed_from_step"] == 20
