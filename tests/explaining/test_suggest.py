"""`suggest`: its picks, its file's way back into training, and its doubts."""

import csv
import dataclasses
import shlex
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import make_blobs

import trainer
from data_shards import open_images
from tests.support import AWKWARD_FILE, CLASSES, run
from trainer.commands.cli import main
from trainer.explain import suggesting
from trainer.explain.doubting import doubts_of
from trainer.explain.label_sheet import write_sheet
from trainer.explain.suggesting import suggest
from trainer.trust.picking import pick

NAMES = ("=1+1.png", "-a, b.png", "輪 é;.png", f"{AWKWARD_FILE}.png", "a\\b.png", "a_b.png", " x\ny.png", "lossy.webp")


def read(file):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def fill(file, labels, encoding="utf-8", delimiter=","):
    rows = [row | {"label": label} for row, label in zip(read(file), labels, strict=True)]
    with file.open("w", encoding=encoding, newline="") as stream:
        table = csv.DictWriter(stream, rows[0], delimiter=delimiter)
        table.writeheader()
        table.writerows(rows)


@pytest.fixture(scope="module")
def adapted(task, dinov2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("suggest") / "run"
    settings = {"config": "adapt", "backbone": dinov2, "data.image_size": 32, "adapt.class_names": "never"}
    run(task, folder, settings | {"data.test": task / "target", "text_model": folder / "absent"})
    return folder


def test_two_rounds_of_the_printed_command_train_on_all_the_labels(task, adapted, tmp_path, capsys, monkeypatch):
    target, folder, labelled = open_images(str(task / "target")), adapted, set()
    ids = {target.name(row): int(target.content_ids[row]) for row in range(len(target))}
    for turn in ("first", "second"):
        monkeypatch.chdir(tmp_path)
        sheet, arguments = tmp_path / f"{turn} round.csv", [str(folder), str(task / "target"), "--count=6"]
        assert main(["suggest", *arguments, f"--out={sheet.name}", "--doubtful=doubts.csv"]) == 0
        change_directory, command = capsys.readouterr().out.splitlines()[-1].split(" && ")
        names = [row["original_name"] for row in read(sheet)]
        assert len({ids[name] for name in names} - labelled) == 6
        assert all(row["label"] == "" and row["model_guess"] in CLASSES for row in read(sheet))
        fill(sheet, [*(name.partition("/")[0] for name in names[:4]), "", ""], "utf-8-sig", ";")
        before = sheet.read_bytes()
        assert main(["suggest", *arguments, f"--out={sheet}"]) == 2
        assert "would be lost" in capsys.readouterr().err and sheet.read_bytes() == before

        monkeypatch.chdir(shlex.split(change_directory)[1])
        assert main(shlex.split(command)[1:]) == 0
        model, labelled = trainer.load(folder := shlex.split(command)[-1]), labelled | {ids[n] for n in names[:4]}
        assert set(model.description.few_shot_images) == labelled
        assert model.metrics["target"]["n"] == len(target) - len(labelled)


@pytest.mark.parametrize("out", ["new/=sheet.csv", "sheet.csv", "elsewhere/-sheet.csv"])
def test_awkward_names_come_back_as_the_same_images(tmp_path, out):
    (tmp_path / "new").mkdir()
    for shade, name in enumerate(NAMES):
        Image.new("RGB", (8, 8), (30 * shade, 0, 0)).save(tmp_path / "new" / name)
    images, labels = open_images(str(tmp_path / "new")), ["'+ve", "1"] * 4
    write_sheet(tmp_path / out, images, ["0", "1"], [("0", 1), ("1", 1)] * 4)
    assert not any(cell.startswith(tuple("=+-@")) for row in read(tmp_path / out) for cell in row.values())
    fill(tmp_path / out, labels, "utf-16", "\t")
    back = open_images(str(tmp_path / out))
    assert back.content_ids.tolist() == images.content_ids.tolist() and back.concept_names == ()
    assert [back.class_names[label] for label in back.labels] == ["+ve", "1"] * 4


def test_images_without_files_come_back_and_guesses_are_never_labels(tmp_path):
    images, sheet = open_images("demo:test").subset(range(6)), tmp_path / "sheet.csv"
    write_sheet(sheet, images, ["yes", "no"], [("yes", 1), ("no", 1)] * 3)
    blank = open_images(str(sheet))
    assert (blank.class_names, blank.concept_names) == ((), ())
    assert blank.content_ids.tolist() == images.content_ids.tolist()
    assert all(blank.read(row) == images.read(row) for row in range(6))


def test_picks_ignore_labels_order_and_duplicates(task, adapted, monkeypatch):
    model, target = trainer.load(adapted), open_images(str(task / "target"))
    names = [one.name for one in suggest(model, target, 8)]
    jumbled = dataclasses.replace(target, labels=np.roll(target.labels, 1)).subset([*range(63, -1, -1), *range(64)])
    assert [one.name for one in suggest(model, jumbled, 8)] == names
    assert len(suggest(model, jumbled, 100)) == 64
    monkeypatch.setattr(suggesting, "POOL", 10)
    monkeypatch.setattr(suggesting, "_PICKS_FROM_A_POOL", 3)
    assert len({one.row for one in suggest(model, target, 8)}) == 8


def test_a_run_on_pixels_whose_source_is_gone_still_suggests(task, tmp_path, capsys):
    source = shutil.copytree(task / "source", tmp_path / "source")
    run(task, tmp_path / "run", {"method": "cbm", "data.source": source, "steps": 1})
    shutil.rmtree(source)
    assert main(["suggest", str(tmp_path / "run"), str(task / "target"), f"--out={tmp_path / 'sheet.csv'}"]) == 0
    said = capsys.readouterr()
    assert "labels are not checked" in said.err and "cbm learns nothing" in said.out
    assert len(read(tmp_path / "sheet.csv")) == 50


def blobs():
    features, groups = make_blobs([40] * 5, 16, random_state=0, shuffle=False)
    return torch.from_numpy(features).float(), torch.from_numpy(groups)


def test_picks_go_to_unsure_groups_first_then_cover_those_without_a_label():
    features, groups = blobs()
    probabilities = torch.where(groups[:, None] == 3, torch.tensor([0.6, 0.4]), torch.tensor([1.0, 0.0]))
    probabilities[50] = 0.5  # the least confident row, among sure ones
    chosen = groups[pick(features, probabilities, 4, labelled=1)].tolist()
    assert chosen[0] == 3 and sorted(chosen) == [1, 2, 3, 4]


def test_only_the_changed_labels_are_doubted():
    features, true = blobs()
    labels = true.clone()
    labels[[3, 77, 150]], labels[199] = 4, 9  # a class of one image has nobody to speak for it
    doubts, likelier = doubts_of(features, labels)
    assert torch.nonzero(doubts > 0.5)[:, 0].tolist() == [3, 77, 150]
    assert likelier[:199].tolist() == true[:199].tolist()
