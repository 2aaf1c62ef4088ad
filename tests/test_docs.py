"""The README's and the manual's commands and examples, as typed."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from data_shards.commands import parse_command
from tests.support import NO_NAMES, REPOSITORY
from trainer.commands.cli import build_parser, main
from trainer.recipes.loading import load_config, resolve
from trainer.studies.plan import plan, read_study

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"```(\w*)\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


def commands_in(code):
    return [words for line in code.replace("\\\n", " ").splitlines() if (words := shlex.split(line, comments=True))]


def commands(page):
    return [words for kind, code in blocks(page) if kind == "sh" for words in commands_in(code)]


def test_the_tutorial_and_then_the_readme_work_as_typed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in blocks("docs/tutorial.md"):
        if language == "csv":
            Path("concepts.csv").write_text(code)
        elif language == "python":
            exec(code, names)
        elif language == "sh":
            assert all(words[0] == "conceptshift" and main(words[1:]) == 0 for words in commands_in(code))
    assert Path("predictions.csv").read_text().startswith("path,label,confidence,ring")
    for file in ("predictions.csv", "report.html"):
        Path(file).unlink()
    for program, *arguments in commands("README.md"):
        if program == "conceptshift":
            assert main(arguments) == 0
        elif program == "make":
            subprocess.run(["make", "--dry-run", *arguments], cwd=REPOSITORY, check=True, capture_output=True)
    assert "Did it adapt?" in Path("report.html").read_text()
    assert len(Path("predictions.csv").read_text().splitlines()) == 1 + len(list(Path("new").iterdir()))


def test_the_python_page_works_as_typed_on_a_tiny_backbone(task, dinov2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(task / "source", "labelled")
    shutil.copytree(task / "test", "checked")
    Path("new").mkdir()
    for number, file in enumerate(sorted((task / "target").rglob("*.png"))):
        shutil.copy(file, f"new/{number:02}.png")
    tiny = {"backbone": str(dinov2), "data.image_size": 32, "steps": 10} | NO_NAMES
    monkeypatch.setattr("trainer.commands.in_python.resolve", lambda settings: resolve(settings | tiny))
    names = {}
    for language, code in blocks("docs/python.md"):
        if language == "python":
            exec(code, names)
    assert len(names["table"]) == len(names["contributions"]) == 64 and names["sets"].shape == (64, 4, 1)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_the_flags_that_the_manual_gives_them(page):
    for program, *words in commands(page):
        if program == "conceptshift" and words[0] not in ("train", "adapt", "demo"):
            assert parse_command(*build_parser(), words).run


@pytest.mark.parametrize("page", ["README.md", "docs/training.md"])
def test_training_commands_name_real_files_and_settings(page):
    found = [words for words in commands(page) if {"train", "trainer/main.py"} & set(words)]
    assert found
    for words in found:
        assert all((REPOSITORY / word).is_file() for word in words if word.endswith((".yaml", ".py")))
        assert load_config(words[words.index("train" if "train" in words else "trainer/main.py") + 1 :]).data.target


def test_the_example_recipe_and_study_are_valid(tmp_path, monkeypatch):
    # The study names the method that the architecture guide writes.
    method = next(code for language, code in blocks("docs/architecture.md") if language == "python")
    (tmp_path / "entropy.py").write_text(method)
    monkeypatch.syspath_prepend(tmp_path)
    recipe, study = tmp_path / "recipe.yaml", tmp_path / "study.yaml"
    texts = (code for language, code in blocks("docs/training.md") if language == "yaml")
    for file, text in zip((recipe, study), texts, strict=True):
        file.write_text(text)
    assert load_config(["--config", str(recipe)]).options["concepts"] == 32
    assert len(list(plan(read_study(study), study, tmp_path, None))) == 18


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], anchor
