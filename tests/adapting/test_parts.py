"""Part concepts, shortcuts and `edit`, on drawn images whose parts are known."""

import csv
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from safetensors import safe_open
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import cohen_kappa_score, roc_auc_score

import trainer
from tests.support import REPOSITORY, assert_same_state, checkpoints_of, environment, launcher, metrics_of
from tests.warm import run_ranks
from trainer.adaptation.concept_probe import fit_concept_probe
from trainer.adaptation.dictionary import PER_CLASS, choose_parts
from trainer.adaptation.shortcuts import class_and_domain, contradicts, directions_of, lost_ties, ranks
from trainer.commands.cli import main
from trainer.features.store import FeatureStore
from trainer.models.parts import PartModel
from trainer.models.regions import COUNT, Regions, find_regions
from trainer.prediction.answers import as_odds, negated

COLOURS = {"red": (230, 30, 30), "green": (30, 200, 30), "blue": (40, 40, 240)}
CLASSES = {"rg": ("red", "green"), "gb": ("green", "blue"), "br": ("blue", "red")}
PLACES = [(8, 8), (8, 16), (16, 8), (16, 16)]


def draw(folder, count, has_mark, grey):
    """Each class has two of three coloured squares in the middle. The mark is a yellow corner."""
    random, rows = np.random.default_rng(len(folder.name)), []
    for name, colours in CLASSES.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            image = Image.fromarray(np.uint8(random.normal(grey, 6, (32, 32, 3))))
            for colour, place in zip(colours, random.permutation(PLACES), strict=False):
                ImageDraw.Draw(image).rectangle([*place, *(place + 7)], COLOURS[colour])
            if marked := has_mark(name, number):
                ImageDraw.Draw(image).rectangle([0, 0, 7, 7], (250, 240, 20))
            image.save(folder / name / f"{number}.png")
            rows.append([f"{name}/{number}.png", int(marked), int("red" in colours)])
    with folder.with_suffix(".csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([["path", "has a mark", "has red"], *rows])


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    root = tmp_path_factory.mktemp("squares")
    draw(root / "source", 30, lambda name, _: name == "rg", 120)
    draw(root / "new", 30, lambda _, number: number % 3 == 0, 135)
    return root


@pytest.fixture(scope="module")
def words(squares, dinov2):
    def flags(run_dir, *more):
        data = {"source": squares / "source", "target": squares / "new", "test": squares / "new", "image_size": 32}
        small = ["--config=adapt", f"--backbone={dinov2}", "--steps=60", "--batch_size=32", "--precision=fp32"]
        small += ["--adapt.class_names=never", "--adapt.tune=never", "--checkpoint_every=40", f"--run_dir={run_dir}"]
        return [*small, *(f"--data.{key}={value}" for key, value in data.items()), *more]

    return flags


@pytest.fixture(scope="module")
def run_dir(words, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts") / "run"
    assert main(["train", *words(folder)]) == 0
    return folder


def truth_of(model, squares):
    images = model.image_set(squares / "new", concepts=squares / "new.csv")
    return images, images.concepts[:, images.concept_names.index("has a mark")]


def reliance_on_the_mark(model, squares):
    """How much likelier `rg` is, in log-odds, for images of the other classes if they have the mark."""
    images, marks = truth_of(model, squares)
    odds = torch.from_numpy(model.outputs(images).probabilities[:, model.class_names.index("rg")]).logit(1e-6)
    others = images.labels != images.class_names.index("rg")
    return float(odds[others & (marks == 1)].mean() - odds[others & (marks == 0)].mean())


def test_regions_are_the_patches_that_look_alike():
    random = torch.Generator().manual_seed(0)
    looks, patches = torch.randn(2, 24, generator=random), 0.05 * torch.randn(1, 8, 8, 24, generator=random)
    is_odd = torch.zeros(8, 8, dtype=torch.bool)
    is_odd[:2, 6:] = True
    packed, shares = find_regions((patches + looks[is_odd.long()]).flatten(1, 2))
    regions = Regions.unpacked(packed)
    odd = int(shares[0][:, is_odd].sum(1).argmax())
    assert shares.shape == (1, COUNT, 8, 8) and torch.allclose(shares.sum(1), torch.ones(1, 8, 8))
    assert shares[0, odd][is_odd].min() > 0.9 and shares[0, odd][~is_odd].max() < 0.01
    assert torch.cosine_similarity(regions.features[0, odd], looks[1] - looks[1].mean(), dim=0) > 0.99
    across, down = regions.hearts[0, odd]
    assert across > 0.75 and down < 0.25 and regions.outwards[0, odd] == pytest.approx(0.8125, abs=0.02)


@given(st.integers(2, 12), st.integers(1, 20), st.integers(0, 99))
def test_each_class_takes_a_few_positive_weights_from_the_pool(classes, pool, seed):
    random = torch.Generator().manual_seed(seed)
    labels = torch.arange(60) % classes
    values = torch.randn(60, 30, generator=random) + torch.randn(classes, 30, generator=random)[labels]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainer.adaptation.dictionary._STEPS", 20)
        weight = choose_parts(values, labels, classes, pool, random)
    assert weight.min() >= 0 and (weight > 0).sum(1).max() <= PER_CLASS and 0 < weight.any(0).sum() <= pool


def test_the_concept_probe_is_scikit_learns():
    random = np.random.default_rng(0)
    rows = random.normal(size=(200, 5)) / 5**0.5
    truth = rows[:, 0] + 0.3 * random.normal(size=200) > 0.2
    known = np.arange(200) % 4 > 0
    weight, bias = fit_concept_probe(torch.tensor(rows), torch.tensor(np.where(known, truth, -1.0))[:, None])
    theirs = LogisticRegression(C=100).fit(rows[known], truth[known]).predict_proba(rows)[:, 1]
    np.testing.assert_allclose((torch.tensor(rows) @ weight[0] + bias).sigmoid(), theirs, atol=0.01)


def test_a_shortcuts_direction_is_neither_the_classes_nor_the_domains():
    random, is_target = torch.Generator().manual_seed(0), torch.arange(400) >= 200
    labels = torch.arange(400) % 2
    mark = (labels.bool() & ~is_target).float()
    features = torch.stack([labels.float(), mark, is_target.float()], 1) + 0.02 * torch.randn(400, 3, generator=random)
    (direction,) = directions_of(features, mark[:, None], class_and_domain(labels, is_target, 2))
    torch.testing.assert_close(direction.abs(), torch.tensor([0.0, 1, 0]), atol=0.02, rtol=0)


def test_only_answers_that_agree_less_than_chance_contradict():
    random = torch.Generator().manual_seed(0)
    subject = (torch.rand(300, generator=random) < 0.2).long()
    for flipped in (0.1, 0.45, 0.6, 0.9):
        answers = subject ^ (torch.rand(300, generator=random) < flipped)
        assert contradicts(answers, subject, 2) == (cohen_kappa_score(answers, subject) < -0.1)
    assert contradicts(1 - subject, subject, 2)


def test_a_tie_is_lost_if_it_is_gone_and_by_rank_not_if_it_is_fainter():
    labels = torch.arange(40) % 2
    source, noise = labels.float()[:, None].repeat(1, 3), (torch.arange(40) // 2 % 2).float()
    target = torch.stack([labels.float(), 0.1 * labels, noise], 1)
    kept, faint, gone = lost_ties(source, labels, target, labels, 2)
    assert kept is None and faint == (1, 1, pytest.approx(0.1)) and gone == (1, 1, 0)
    assert [bool(tie) for tie in lost_ties(ranks(source), labels, ranks(target), labels, 2)] == [False, False, True]


def test_absent_concepts_and_odds_in_words():
    names = ["has wings", "has a trunk", "is red", "size::big", "concept_3"]
    assert [*map(negated, names)] == ["no wings", "no trunk", "not red", "not size::big", "no concept_3"]
    assert [as_odds(np.log(own))[1:] for own in (2.5, 1 / 40, 1e9)] == ["2.5", "40", "1000+"]
    assert as_odds(-1)[0] == "÷" != as_odds(1)[0]


def test_the_default_is_a_few_parts_a_class_and_the_store_stays_small(run_dir, squares):
    model = trainer.load(run_dir)
    assert isinstance(model.model, PartModel) and metrics_of(run_dir)["concepts"]["parts"]["used"]
    assert (model.model.head.weights() > 0).sum(1).max() <= PER_CLASS
    chunk = next(FeatureStore(model.model.backbone, model.view).folder.glob("*.safetensors"))
    with safe_open(chunk, "pt") as stored:
        assert stored.metadata()["format"] == "conceptshift-features 2"
        assert stored.get_tensor("regions").dtype == torch.float16
    images = model.image_set(squares / "new")
    from_pixels = [list(model.predict(images.image(row))[0].concepts.values()) for row in range(5)]
    np.testing.assert_allclose(from_pixels, model.outputs(images).concepts[:5], atol=0.01)


def test_effects_are_what_switching_does_and_contributions_add_up(run_dir, squares):
    model = trainer.load(run_dir)
    found = model.explain(image := squares / "new/gb/1.png")
    assert sum(found.contributions.values()) + found.bias == pytest.approx(found.logit, abs=1e-4)
    assert list(found.effects.values()) == sorted(found.effects.values(), reverse=True)
    for name, effect in found.effects.items():
        after = model.intervene(image, {name: float(found.concepts[name] < 0.5)}).probabilities[found.label]
        before = found.confidence
        assert np.log(before / (1 - before)) - np.log(after / (1 - after)) == pytest.approx(effect, abs=0.01)


def test_the_mark_is_a_concept_in_its_corner_and_edit_removes_it(run_dir, squares, tmp_path, capsys):
    model = trainer.load(run_dir)
    images, marks = truth_of(model, squares)
    areas = [roc_auc_score(marks, own) for own in model.outputs(images).concepts.T]
    mark, flagged = model.concept_names[np.argmax(areas)], metrics_of(run_dir)["concepts"]["shortcuts"]
    assert max(areas) > 0.95 and flagged[mark]["class"] == "rg"
    found = model.locate(squares / "source/rg/0.png", concepts=[mark])[mark]
    assert max(np.unravel_index(found.argmax(), found.shape)) < 8

    assert main(["edit", str(run_dir), "--remove", *flagged, "--out", str(tmp_path / "new")]) == 0
    assert re.search(rf"removed +.*'{mark}'", capsys.readouterr().out)
    edited = trainer.load(tmp_path / "new")
    assert not flagged.keys() & set(edited.concept_names) and not (tmp_path / "new/model/audit.json").exists()
    assert abs(reliance_on_the_mark(edited, squares)) < reliance_on_the_mark(model, squares) / 3
    assert edited.metrics["target"]["accuracy"] >= max(0.95, model.metrics["target"]["accuracy"])
    assert edited.metrics["features"]["computed"] == 0

    # A second edit keeps the first, and the names that the user gave.
    first, *others = edited.concept_names
    edited.name_concepts({first: "a square"} | {name: f"my {name}" for name in others})
    again = trainer.edit(edited, "a square", tmp_path / "again")
    assert again.removed == ["a square"] and any(name.startswith("my ") for name in again.model.concept_names)
    assert abs(reliance_on_the_mark(again.model, squares)) < reliance_on_the_mark(model, squares) / 3


@pytest.mark.parametrize(("parts", "least"), [("always", 0.95), ("never", 0.8)])
def test_a_labelled_concept_reports_the_image_and_can_be_removed(words, squares, tmp_path, parts, least):
    """In the target the mark has no tie to a class, so a concept that followed the class would score 0.5."""
    (source := tmp_path / "source").mkdir()
    draw(source / "images", 30, lambda name, number: (name == "rg") != (number % 5 == 0), 120)
    table = [f"--data.source={source / 'images'}", f"--data.concepts={source / 'images.csv'}"]
    assert main(["train", *words(tmp_path / "run", *table, f"--adapt.parts={parts}", "--steps=150")]) == 0
    model = trainer.load(tmp_path / "run")
    images, marks = truth_of(model, squares)
    assert roc_auc_score(marks, model.outputs(images).concepts[:, model.concept_column("has a mark")]) > least
    assert model.metrics["concepts"]["held_out_accuracy"]["has a mark"] > 0.9
    edited = trainer.edit(model, "has a mark", tmp_path / "new").model
    assert edited.explain(squares / "new/gb/0.png").effects["has a mark"] == 0


def test_a_whole_column_and_its_twins_go_and_parts_take_their_place(words, squares, tmp_path, capsys):
    draw(images := tmp_path / "images", 30, lambda name, number: (name == "rg") != (number % 5 == 0), 120)
    with images.with_suffix(".csv").open() as stream:
        rows = [(path, ("plain", "yellow")[int(mark)], mark) for path, mark, _ in [*csv.reader(stream)][1:]]
    with (table := tmp_path / "table.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("path", "corner", "has a mark"), *rows])
    given = [f"--data.source={images}", f"--data.concepts={table}", "--adapt.parts=never"]
    assert main(["train", *words(tmp_path / "run", *given)]) == 0
    moved = images.rename(tmp_path / "moved")
    command = ["edit", str(tmp_path / "run"), "--remove=corner::yellow", f"--out={tmp_path / 'new'}"]
    assert main([*command, f"--source={moved}"]) == 0
    edited = trainer.load(tmp_path / "new")
    effects = edited.explain(squares / "new/gb/0.png").effects
    assert [effects[name] for name in ("corner::plain", "corner::yellow", "has a mark")] == [0, 0, 0]
    assert edited.metrics["target"]["accuracy"] > 0.95

    going_on = words(tmp_path / "on", f"--init={tmp_path / 'new'}", f"--data.source={moved}")
    assert main(["train", *going_on]) == 2 and "would learn the removed concepts again" in capsys.readouterr().err


def test_resuming_is_exact(words, run_dir, tmp_path):
    copy = shutil.copytree(run_dir, tmp_path / "copy")
    shutil.rmtree(checkpoints_of(copy)[-1])
    assert main(["train", *words(copy)]) == 0 and metrics_of(copy)["resumed_from_step"] == 40
    assert_same_state(copy, run_dir)
    assert metrics_of(copy)["concepts"] == metrics_of(run_dir)["concepts"]


def test_two_ranks_under_zero_train_the_parts_of_one(words, run_dir, tmp_path):
    pytest.importorskip("deepspeed")
    command = [REPOSITORY / "trainer/main.py", *words(tmp_path / "two")]
    run_ranks(launcher("zero3", 2), command, tmp_path / "log", environment())
    assert_same_state(tmp_path / "two", run_dir, 1e-3)


def test_it_goes_on_without_the_source_and_keeps_its_concepts(run_dir, squares, tmp_path):
    more = [f"--init={run_dir}", f"--run_dir={tmp_path}", f"--data.test={squares / 'new'}", "--steps=30"]
    assert main(["adapt", str(squares / "new"), *more, "--adapt.class_names=never"]) == 0
    before, after = trainer.load(run_dir), trainer.load(tmp_path)
    assert after.concept_names == before.concept_names
    assert after.metrics["target"]["accuracy"] >= before.metrics["target"]["accuracy"] - 0.05
    with pytest.raises(trainer.InputError, match="no source images"):
        trainer.edit(after, after.concept_names[0], tmp_path.with_name("edited"))


def test_it_exports(run_dir, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert main(["export", str(run_dir), f"--out={tmp_path / 'model.onnx'}"]) == 0
    images = torch.rand(2, 3, 32, 32)
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images.numpy()})[1]
    np.testing.assert_allclose(exported, trainer.load(run_dir, "cpu").model(images).concepts, atol=1e-3)


def test_bad_edits_are_refused_and_leave_nothing(run_dir, tmp_path, capsys):
    name = trainer.load(run_dir).concept_names[0]
    shutil.copytree(run_dir / "model", tmp_path / "model alone")
    for run, concept, out, said in [
        (run_dir, "wings", tmp_path / "new", "no concept 'wings'"),
        (run_dir, name, run_dir, "is the run itself"),
        (run_dir, name, tmp_path / "model alone", "holds something else"),
        (tmp_path / "model alone", name, tmp_path / "new", "not a whole, finished run"),
    ]:
        assert main(["edit", str(run), "--remove", concept, "--out", str(out)]) == 2
        assert said in capsys.readouterr().err and not (tmp_path / "new").exists()


def test_the_report_filters_images_and_writes_the_command(run_dir, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    model = trainer.load(shutil.copytree(run_dir, tmp_path / "my run"))
    awkward = ["it's $(a) <b>", "-x y"]
    model.name_concepts(dict(zip(model.concept_names, awkward, strict=False)))
    model.report(tmp_path / "report.html")
    outputs = model.outputs(model.image_set(model.description.data["target"]))
    with playwright.sync_playwright() as tool:
        page = tool.chromium.launch(executable_path=chromium).new_page()
        page.goto((tmp_path / "report.html").as_uri())
        assert page.locator(".shortcut").count() == len(metrics_of(run_dir)["concepts"]["shortcuts"])
        page.select_option("[name=label]", "1")
        page.select_option("[name=concept]", "0")
        page.select_option("[name=state]", "absent")
        page.fill("[name=least]", "60")
        wanted = (outputs.probabilities[:, 1].round(3) >= 0.6) & (outputs.concepts[:, 0] < 0.5)
        assert page.locator(".found figure").count() == wanted.sum()
        for name in awkward:
            page.locator(".concept", has=page.locator("h3 .name", has_text=name)).locator(".removal input").check()
        command = shlex.split(page.inner_text("#edit code"))
    run = str(tmp_path / "my run")
    assert command == ["conceptshift", "edit", run, "--remove", awkward[0], "--remove=-x y", "--out", f"{run}-edited"]
