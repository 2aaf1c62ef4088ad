"""The labelling page, in Chromium."""

import shutil

import pytest

from data_shards import open_images
from tests.support import AWKWARD_CLASS, AWKWARD_CONCEPT
from tests.trusting.sheets import command, read, truth
from trainer.explain.label_sheet import write_sheet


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
def page(browser):
    page, problems, requests = browser.new_context(offline=True).new_page(), [], []
    page.on("pageerror", problems.append)
    page.on("request", lambda request: requests.append(request.url))
    yield page
    assert not problems and all(url.startswith(("file:", "data:", "blob:")) for url in requests)


def save(page, file):
    with page.expect_download() as download:
        page.click("#save")
    assert download.value.suggested_filename == file.name
    download.value.save_as(file)


def test_keys_undo_and_a_reload_end_in_a_sheet_that_audit_scores(page, run_dir, new_images, tmp_path, capsys):
    sheet = tmp_path / "sheet.csv"
    assert command("audit", run_dir, new_images / "first", "--count=8", "--out", sheet) == 0
    rows, empty = read(sheet), sheet.read_bytes()
    page.goto(sheet.with_suffix(".html").as_uri())
    assert page.evaluate("picture.decode().then(() => picture.naturalWidth)") == 16
    assert rows[0]["path"] not in page.inner_text("body")
    save(page, sheet)
    assert sheet.read_bytes() == empty

    keys = {text[1:]: text[0] for text in page.locator("#classes button").all_text_contents()}
    for place, row in enumerate(rows):
        page.keyboard.press(keys["none of these"])
        if place == 3:
            page.reload()
        page.keyboard.press("Backspace" if place % 2 else "Control+z")
        page.keyboard.press(keys[truth(row)])
    save(page, sheet)
    assert read(sheet) == [row | {"label": truth(row)} for row in rows]
    assert command("audit", run_dir, "--labels", sheet) == 0 and "of 8 audited" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("classes", "typed", "wanted"),
    [
        (["1", "0", "other"], ["0", "a", "ArrowRight", "1"], ["0", "other", "", "1"]),
        ([AWKWARD_CLASS, AWKWARD_CONCEPT, 'a, "b"'], ["1", "2", "3"], [AWKWARD_CLASS, AWKWARD_CONCEPT, 'a, "b"', ""]),
        ([f"bird {n}" for n in range(59, 0, -1)], [*"bird 5", "Enter", *"42", "Enter"], ["bird 5", "bird 42", "", ""]),
    ],
    ids=["digits", "markup", "many"],
)
def test_any_classes_come_back_as_they_are(page, tmp_path, classes, typed, wanted):
    images, sheet = open_images("demo:test").subset(range(4)), tmp_path / "picks.csv"
    write_sheet(sheet, images, classes, [(classes[0], 0.5)] * 4)
    page.goto(sheet.with_suffix(".html").as_uri())
    for key in typed:
        page.keyboard.press(key)
    save(page, sheet)
    back = open_images(str(sheet))
    labels = dict(zip(back.content_ids.tolist(), back.labels.tolist(), strict=True))
    assert [(*back.class_names, "")[labels[own]] for own in images.content_ids.tolist()] == wanted
    assert page.title() == "Label picks.csv"
