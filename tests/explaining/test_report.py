"""The report, driven in a real browser."""

import re
import shutil

import pytest

import trainer
from tests.support import AWKWARD_CLASS, AWKWARD_CONCEPT, AWKWARD_FILE
from trainer.cli import main


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
        yield driver.chromium.launch(executable_path=program, args=quiet)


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
            settings[switch.inner_text().strip()] = float(switch.locator("input").get_attribute("data-flipped"))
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
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")


def test_a_black_box_without_test_labels_gets_what_applies(runs, tmp_path):
    assert main(["report", str(runs / "source_target"), "--out", str(tmp_path / "report.html")]) == 0
    assert re.findall("<h2>(.*?)</h2>", (tmp_path / "report.html").read_text()) == ["How well it does", "Did it adapt?"]


def test_a_model_folder_alone_asks_for_its_data(runs, awkward_task, tmp_path, capsys):
    shutil.copytree(runs / "concept_uda" / "model", tmp_path / "moved")
    command = ["report", str(tmp_path / "moved"), "--out", str(tmp_path / "report.html")]
    assert main(command) == 2 and "Give --source" in capsys.readouterr().err
    assert main([*command, "--source", str(awkward_task / "source")]) == 0
    assert "What each concept means" in (tmp_path / "report.html").read_text()
