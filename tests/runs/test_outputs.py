"""No command's output takes the place of somebody's work, and running a command twice is painless."""

import shutil
from pathlib import Path

import pytest

from tests.support import contents
from trainer.commands.cli import main
from trainer.explain.predictor import Predictor

COMMANDS = {
    "out.csv": "predict copy {images} --out {out}",
    "out.png": "locate copy {picture} --out {out}",
    "out.html": "report copy --out {out}",
    "out.pt2": "export copy --out {out}",
    "pick.csv": "suggest copy {images} --count 2 --out {out}",
    "doubts.csv": "suggest copy {images} --count 2 --out other.csv --doubtful {out}",
}


@pytest.fixture
def command(copy, task, picture, monkeypatch):
    monkeypatch.chdir(copy.parent)
    return lambda name, out=None: main(
        COMMANDS[name].format(images=task / "test", picture=picture, out=out or name).split()
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_only_an_unchanged_earlier_output_is_replaced(command, name, capsys):
    Path(name).write_text("path,label\na.png,cat\n")
    assert command(name) == 2 and Path(name).read_text() == "path,label\na.png,cat\n"
    Path(name).unlink()
    assert command(name) == command(name) == 0
    Path(name).write_bytes(edited := Path(name).read_bytes() + b"a.png,one,,,\r\n")
    assert command(name) == 2 and Path(name).read_bytes() == edited
    assert f"{name} " in capsys.readouterr().err.splitlines()[-1]


def test_predictions_from_another_machine_are_replaced_only_by_the_same(command):
    assert command("out.csv") == 0
    shutil.copy("out.csv", "same.csv")
    Path("corrected.csv").write_bytes(corrected := Path("out.csv").read_bytes().replace(b".png,", b".png,not ", 1))
    assert command("out.csv", "same.csv") == 0
    assert command("out.csv", "corrected.csv") == 2 and Path("corrected.csv").read_bytes() == corrected


def test_a_file_that_is_saved_while_the_command_runs_is_kept(command, monkeypatch):
    answers = Predictor.answers
    monkeypatch.setattr(Predictor, "answers", lambda *given: Path("out.csv").write_text("mine") and answers(*given))
    assert command("out.csv") == 2 and Path("out.csv").read_text() == "mine"


def test_no_input_is_replaced(command, copy):
    assert command("out.png") == command("pick.csv") == 0
    Path("link.png").symlink_to("out.png")
    before = contents(Path())
    for out in ("copy/config.yaml", "copy/model/model.safetensors", "copy/metrics.json"):
        assert command("out.csv", out) == command("out.html", out) == 2
    for words in (
        "predict copy out.png --out link.png",
        "locate copy link.png --out out.png",
        "suggest copy pick.csv --out pick.csv",
    ):
        assert main(words.split()) == 2
    assert contents(Path()) == before
