"""The report, driven in a real browser."""

import dataclasses
import json
import re
import shutil

import numpy as np
import pytest
import torch

import trainer
from data_shards import open_images
from tests.support import AWKWARD_CLASS, AWKWARD_CONCEPT, AWKWARD_FILE, metrics_of, spec
from trainer.commands.cli import main
from trainer.explain import report
from trainer.explain.examples import varied_examples
from trainer.explain.reliance import reliance
from trainer.explain.shift import concept_shifts
from trainer.models.bottlenecks import ConceptBottleneck
from trainer.storage.model import Verdict
from trainer.storage.names import Suggestion, write_suggestions

FINDINGS = {
    "adaptation": {
        "class_names": {"said": "The class names did not teach."},
    },
    "words": {"text_model": "a/reader", "warnings": [f"{AWKWARD_CONCEPT} separates nothing."]},
    "unlabelled_target": {"never_predicted": [AWKWARD_CLASS]},
}


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
        yield driver.chromium.launch(executable_path=program, args=quiet)


@pytest.fixture
def run_with_findings(runs, tmp_path):
    folder = shutil.copytree(runs / "unified", tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    (folder / "metrics.json").write_text(json.dumps(metrics_of(folder) | FINDINGS))
    return folder


@pytest.mark.parametrize("method", ["concept_uda", "rce"])
def test_switches_give_pythons_answer_and_names_stay_text(browser, runs, awkward_task, tmp_path, method):
    out = tmp_path / "report.html"
    assert main(["report", str(runs / method), "--out", str(out)]) == 0
    page, problems, requests = browser.new_context(offline=True).new_page(), [], []
    page.on("pageerror", problems.append)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(out.as_uri())

    predictor, card = trainer.load(runs / method), page.locator(".sample").first
    file = awkward_task / "test" / card.get_attribute("data-file")
    assert AWKWARD_FILE in file.name
    settings, seen = {}, set()
    for switch in [None, *card.locator("label").all()[:3]]:
        if switch is not None:
            switch.click()
            name = switch.locator("input").get_attribute("data-concept")
            settings[name] = float(switch.locator("input").get_attribute("data-flipped"))
        answer = predictor.intervene(file, settings)
        shown = card.locator(".confidence").inner_text()
        assert card.locator(".label").inner_text() == answer.label
        assert float(shown.removesuffix("%")) == pytest.approx(100 * answer.confidence, abs=0.06)
        seen.add((answer.label, shown))
    assert len(seen) > 1

    text = page.inner_text("main")
    assert AWKWARD_CLASS in text and (AWKWARD_CONCEPT in text or method == "rce")
    assert page.title() == f"{method}: model report" and not problems
    assert [url for url in requests if not url.startswith("data:")] == [out.as_uri()]
    assert page.evaluate("[...document.images].every(image => image.loading == 'lazy' || image.naturalWidth > 0)")
    assert card.locator(".places .name").all_text_contents() == list(predictor.locate(file))
    assert sorted(page.locator(".concept h3 .name").all_text_contents()) == sorted(predictor.concept_names)
    assert ("conceptshift name RUN has a text model offer" in text) == (method == "rce")

    scores = predictor.evaluate(open_images(str(awkward_task / "test")))["class_accuracy"]
    by_class = page.locator("#by-class td:first-child").all_inner_texts()
    assert [scores[name] for name in by_class] == sorted(scores.values())
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_a_black_box_without_test_labels_gets_what_applies(runs, tmp_path):
    assert main(["report", str(runs / "source_target"), "--out", str(tmp_path / "report.html")]) == 0
    verdict = metrics_of(runs / "source_target")["adaptation"]["verdict"]
    headings = re.findall("<h2>(.*?)</h2>", (tmp_path / "report.html").read_text())
    assert headings == [
        f"Verdict: {verdict}",
        "How well it does",
        "How the domains differ",
        "Browse the target",
        "Did it adapt?",
    ]


def test_the_runs_findings_are_shown_as_text(browser, run_with_findings, tmp_path, monkeypatch):
    predictor = trainer.load(run_with_findings)
    predictor.description.spec = dataclasses.replace(predictor.description.spec, word_concepts=("curl",))
    said = {"summary": "It <i>may</i> have adapted.", "advice": "Label some images.", "accuracy_range": (0.6, 0.8)}
    predictor.description.verdict = Verdict(verdict="doubtful", estimated_accuracy=0.71, **said)
    discovered = predictor.concept_names[-1]
    offers = {discovered: Suggestion(name=AWKWARD_CONCEPT, fit=0.875)}
    write_suggestions(predictor.folder, predictor.description.weights_sha256, offers)
    predictor.report(tmp_path / "report.html")
    page = browser.new_context(offline=True).new_page()
    page.goto((tmp_path / "report.html").as_uri())

    verdict = page.inner_text("h1 + section")
    assert f"{metrics_of(run_with_findings)['target']['accuracy']:.1%} of 22 test" in verdict and "<i>" not in verdict
    assert AWKWARD_CLASS in page.inner_text("#never-predicted") and AWKWARD_CONCEPT in page.inner_text("#word-warnings")
    assert "a/reader" in page.inner_text("#words") and "did not teach" in page.inner_text("main")
    assert "conceptshift name RUN --accept" in page.inner_text("main")
    for name, mark in (("curl", "model-labelled"), (discovered, f"suggested: “{AWKWARD_CONCEPT}”, fit\xa00.88")):
        places = page.locator(f".name:text-is('{name}')")
        marks = places.evaluate_all("names => names.map(name => name.nextElementSibling?.textContent)")
        assert len(marks) > 1 and set(marks) == {mark}

    monkeypatch.setattr(report, "results", lambda *_: None)  # as without test labels
    predictor.report(tmp_path / "estimated.html")
    page.goto((tmp_path / "estimated.html").as_uri())
    verdict = page.inner_text("h1 + section")
    assert all(part in verdict for part in ("doubtful", "71%", "60% to 80%", "<i>may</i>", "Label some images."))


def test_a_run_without_source_images_and_a_verdict_about_other_images(
    run_with_findings, awkward_task, tmp_path, monkeypatch
):
    def without_source(*arguments, opened=report.open_run_data):
        data = opened(*arguments)
        return dataclasses.replace(data, splits=dataclasses.replace(data.splits, source=data.splits.source.subset([])))

    monkeypatch.setattr(report, "open_run_data", without_source)
    trainer.load(run_with_findings).report(tmp_path / "report.html", target=str(awkward_task / "test"))
    text = (tmp_path / "report.html").read_text()
    assert "Without source images" in text and "<b>Target</b>" in text and "<b>Source</b>" not in text
    assert "an estimate" not in text and "never predicted" not in text and "did not teach" in text


def test_a_shift_is_a_change_within_classes_and_not_of_their_shares():
    chance = np.random.default_rng(0)

    def domain(sizes, rates):
        classes = np.repeat(np.arange(3), sizes)
        return chance.random((len(classes), len(rates))) < np.array(rates).T[classes], classes

    kept, rare = [0.9, 0.1, 0], [0, 0, 1]
    source = domain([900, 100, 5], [kept, kept, kept, rare])
    # The second concept is lost in class 0. The third moves between classes, and keeps its rate over all images.
    target = domain([200, 800, 5], [kept, [0.4, 0.1, 0], [0.5, 0.9, 0], rare])
    shifts = concept_shifts(*source, *target)
    assert [shift.verdict for shift in shifts] == ["same", "shifted", "shifted", "cannot tell"]
    lost = shifts[1].changed_most[0]
    assert (lost.label, lost.source, lost.target) == pytest.approx((0, 0.9, 0.4), abs=0.07)


def test_chance_differences_in_many_small_classes_are_no_shift():
    chance, classes = np.random.default_rng(0), np.repeat(np.arange(345), 4)
    rates = chance.random((345, 20))[classes]
    source, target = chance.random((2, *rates.shape)) < rates
    assert {shift.verdict for shift in concept_shifts(source, classes, target, classes)} == {"same"}
    assert concept_shifts(0.45 + 0 * rates, classes, 0.51 + 0 * rates, classes)[0].verdict != "shifted"


def test_a_class_leans_on_a_concept_by_its_weight():
    model = ConceptBottleneck(spec(classes=2, concepts=3)).requires_grad_(False)
    model.head.weight.copy_(torch.tensor([[30.0, 10, 0], [0, 0, 50]]))
    codes = 20 * torch.tensor([[1.0, 1, -1], [-1, 1, 1]])
    shares = reliance(model, codes, np.array([[0, 0, 0], [1, 1, 1]]))
    np.testing.assert_allclose(shares, [[0.75, 0.25, 0], [0, 0, 1]], atol=1e-4)


def test_examples_are_of_different_objects_that_have_the_concept():
    objects = np.repeat(np.arange(5), [30, 10, 10, 1, 40])  # the fourth is a freak, and the last lacks the concept
    strength = np.array([1.0, 0.9, 0.9, 0.95, 0.2])[objects]
    assert objects[varied_examples(strength, np.eye(5)[objects], 3)].tolist() == [0, 1, 2]
