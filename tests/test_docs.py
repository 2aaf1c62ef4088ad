"""The README's and the manual's commands and examples, as typed."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support import REPOSITORY
from trainer.commands.cli import main
from trainer.recipes.loading import load_config
from trainer.studies.plan import plan, read_study

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"```(\w*)\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


def commands(page):
    lines = (line for kind, code in blocks(page) if kind == "sh" for line in code.replace("\\\n", " ").splitlines())
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def test_the_tutorial_and_then_the_readme_work_as_typed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language, code in blocks("docs/tutorial.md"):
        if language == "csv":
            Path("concepts.csv").write_text(code)
        elif language == "python":
            exec(code, {})
        else:
            assert all(words[0] == "conceptshift" and main(words[1:]) == 0 for words in commands("docs/tutorial.md"))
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
