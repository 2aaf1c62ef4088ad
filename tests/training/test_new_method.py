"""A user's own method, from a file outside the package."""

import re
import shutil
import sys
from typing import Literal

import pytest
import torch

import trainer
from tests.support import REPOSITORY, environment, flags, launcher, metrics_of
from tests.warm import run_ranks
from trainer.commands.cli import main
from trainer.config import Section
from trainer.methods import method_class, source_digest
from trainer.methods.baselines.dann import Dann
from trainer.recipes.loading import RUN_HEADER, load_config
from trainer.studies.plan import plan, read_study

EXAMPLE, CONCEPT_EXAMPLE = re.findall(
    r"```python\n(.*?)```", (REPOSITORY / "docs" / "architecture.md").read_text(), re.DOTALL
)
METHOD = "ideas.entropy:Entropy"
VARIANT = """
from trainer.methods import unified

DEFAULT = 0.25


class Shared(unified.Settings):
    louder: bool = False


class CalmTeacher(unified.Unified):
    class Settings(Shared):
        calm: float = DEFAULT
        \"""How calm.\"""
"""


def forget_ideas():
    for name in [name for name in sys.modules if name.startswith("ideas")]:
        del sys.modules[name]


@pytest.fixture
def ideas(tmp_path, monkeypatch):
    (tmp_path / "ideas").mkdir()
    (tmp_path / "ideas" / "entropy.py").write_text(EXAMPLE)
    (tmp_path / "ideas" / "variant.py").write_text(VARIANT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    forget_ideas()


def test_the_docs_example_trains_resumes_and_is_never_imported_unasked(task, ideas, capsys):
    assert main(["train", *flags(task, "run", {"method": METHOD, "entropy.weight": 0.3, "steps": 2})]) == 0
    assert f"report run --method {METHOD}" in capsys.readouterr().out
    assert "weight: 0.3" in (ideas / "run" / "config.yaml").read_text()
    forget_ideas()
    shutil.copy("run/config.yaml", "copied.yaml")
    predict, resume = ["predict", "run", str(task / "test"), "--out=a.csv"], ["train", "--config=run/config.yaml"]
    (ideas / "base.yaml").write_text(f"method: {METHOD}")
    (ideas / "sly.yaml").write_text(RUN_HEADER + "extends: base.yaml")
    assert main(["train", "--config=sly.yaml"]) == 2 and "never imports" in capsys.readouterr().err
    checkpoint = ["export", "run/checkpoints/" + next(ideas.glob("run/checkpoints/step-*")).name, "--out=a.pt2"]
    for command in (predict, resume, ["train", "--config=copied.yaml"], ["report", "run", "--out=a.html"], checkpoint):
        assert main(command) == 2
        assert f"add --method {METHOD}" in capsys.readouterr().err
    assert main(["compare", "run", "run"]) == 0
    assert main(["train", *flags(task, "run")]) == 2 and "another experiment" in capsys.readouterr().err
    assert main(["train", *flags(task, "next", {"init": "run", "steps": 2})]) == 0
    assert metrics_of(ideas / "next")["init"]["taken"] == ["backbone"]
    assert "ideas.entropy" not in sys.modules

    assert main([*predict, "--method", METHOD]) == main([*resume, "--method", METHOD, "--steps=4"]) == 0
    assert metrics_of(ideas / "run")["resumed_from_step"] == 2 and "edited" not in capsys.readouterr().err

    (ideas / "s.yaml").write_text(f"methods: ['{METHOD}']\ntasks: [mnist_usps_cpu]")
    folders = [next(plan(read_study(ideas / "s.yaml"), ideas, ideas, root)).folder for root in (None, ideas)]
    forget_ideas()
    (ideas / "ideas" / "entropy.py").write_text(EXAMPLE.replace("    weight:", "    more: int = 3\n    weight:"))
    assert main([*resume, "--method", METHOD, "--steps=6"]) == 0 and "has been edited" in capsys.readouterr().err
    assert len({*folders, next(plan(read_study(ideas / "s.yaml"), ideas, ideas, None)).folder}) == 3


@pytest.mark.parametrize("line", ["from ideas.helper import loss", "from . import helper", "import ideas_beside"])
def test_an_edit_to_an_imported_module_counts_and_one_to_another_does_not(ideas, line):
    files = {"ideas/helper.py": "import ideas_beside\ndef loss(): ...\n", "ideas_beside.py": "SCALE = 1\n"}
    for name, text in (files | {"ideas/entropy.py": f"{line}\n{EXAMPLE}"}).items():
        (ideas / name).write_text(text)
    before = source_digest(METHOD)
    (ideas / "ideas" / "variant.py").write_text(VARIANT + "DEFAULT = 1\n")
    method_class("ideas.variant:CalmTeacher")
    assert source_digest(METHOD) == before
    (ideas / "ideas_beside.py").write_text("SCALE = 100\n")
    assert source_digest(METHOD) != before


def test_a_studys_shared_settings_may_hold_those_of_one_method(ideas):
    text = f"methods: [dann, '{METHOD}']\ntasks: [mnist_usps_cpu]\nsettings: {{entropy.weight: 3}}"
    (ideas / "s.yaml").write_text(text)
    jobs = plan(read_study(ideas / "s.yaml"), ideas, ideas, None)
    assert [job.config.options.get("weight") for job in jobs] == [None, 3]


@pytest.mark.parametrize("written", ["unified", "variant", "calm_teacher"])
@pytest.mark.parametrize("typed", ["unified", "variant", "calm_teacher"])
def test_a_flag_overrides_the_recipe_under_any_of_the_groups_names(ideas, written, typed):
    (ideas / "r.yaml").write_text(f"extends: demo\n{written}: {{threshold: 0.7}}")
    words = ["--config=r.yaml", "--method=ideas.variant:CalmTeacher", f"--{typed}.threshold=0.6"]
    assert load_config(words).options["threshold"] == 0.6


def test_the_docs_concept_method_explains_itself(task, ideas):
    (ideas / "ideas" / "concepts.py").write_text(CONCEPT_EXAMPLE)
    data = {"source": task / "source", "concepts": task / "concepts.csv"}
    run = trainer.train(method="ideas.concepts:Plain", data=data, steps=2, batch_size=4)
    assert set(run.explain(next(task.glob("test/*/*.png"))).contributions) == {"round", "straight", "curl"}


def test_the_docs_example_trains_on_two_ranks(task, ideas):
    words = ["-m", "trainer.main", *flags(task, "run", {"method": METHOD, "steps": 2})]
    run_ranks(launcher("cpu", 2), words, ideas / "log", environment())
    assert metrics_of(ideas / "run")["world_size"] == 2


def test_settings_are_ordinary_classes_and_a_variant_takes_its_parents_recipes(ideas, capsys):
    method = ["--method", "ideas.variant:CalmTeacher"]
    config = load_config([*method, "--task=mnist_usps_cpu", "--calm_teacher.louder", "--unified.threshold=0.5"])
    wanted = {"calm": 0.25, "louder": True, "threshold": 0.5, "lambda_d": 0.3}
    assert wanted.items() <= config.as_written()["calm_teacher"].items() and config.backbone == "compact"
    assert load_config([*method, "--variant.calm=1"]).options["calm"] == 1
    assert main(["train", *method, "--help"]) == 0
    assert re.search(r"--calm_teacher.calm 0.25 +How calm.", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{METHOD} --entropy.wieght 1", "Did you mean entropy.weight?"),
        (f"{METHOD} --entropy.weight -1", "entropy.weight: Input should be greater than or equal to 0"),
        ("ideas.variant:CalmTeacher --variant.calm 1 --calm_teacher.calm 2", "are one setting"),
        (f"{METHOD} --views.train.scale 0.5,1", "a list is written '[a, b]'"),
        ("ideas.entropy:Entrpy", "Did you mean Entropy?"),
        ("ideas.entropy:BlackBox", "not a subclass of trainer.methods.base.Method"),
        ("idaes.entropy:Entropy", "there is no module idaes.entropy"),
    ],
)
def test_a_mistake_is_named(ideas, capsys, arguments, message):
    assert main(["train", "--method", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_class_from_a_notebook_trains_and_loads(task, tmp_path):
    class Scaled(Dann):
        class Settings(Section):
            norm: Literal[1, 2] = 2

    data = {"source": task / "source", "target": task / "target"}
    run = trainer.train(
        method=Scaled, scaled={"width": 6, "norm": "1"}, data=data, steps=2, batch_size=4, run_dir=tmp_path
    )
    assert run.model.head.in_features == 6 and run.description.settings["norm"] == 1
    with pytest.raises(trainer.InputError, match="never imports"):
        trainer.load(run)
    torch.testing.assert_close(trainer.load(run, "cpu", Scaled).model.state_dict(), run.model.state_dict())
