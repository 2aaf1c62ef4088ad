"""A categorical column has one value, wherever its concepts appear."""

import csv
import itertools
import json
import math

import pytest
import torch

import trainer
from tests.support import run, spec
from trainer.commands.cli import main
from trainer.models.bottlenecks import ConceptBottleneck, PostHocBottleneck
from trainer.models.categories import OneValueAColumn
from trainer.models.concept_embedding import ConceptEmbeddingModel

# A class has several colours, so those are no categorical column.
TABLE = """class,form::round,form::thin,form::>=2 bends,colour::red,colour::blue,🙂 face
zero,1,0,0,1,1,1
one,0,1,0,1,0,0
two,0,0,1,0,1,0
three,0,0,1,0,0,1
"""


@pytest.fixture(scope="module")
def model(task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("categories")
    (folder / "table.csv").write_text(TABLE, encoding="utf-8")
    run(task, folder / "run", {"data.concepts": folder / "table.csv"})
    return trainer.load(folder / "run")


@pytest.fixture
def picture(task):
    return min(task.glob("test/*/*.png"))


def forms(concepts):
    return [float(value) for name, value in concepts.items() if name.startswith("form::")]


@pytest.mark.parametrize("build", [lambda s: ConceptEmbeddingModel(s, 4), ConceptBottleneck, PostHocBottleneck])
def test_values_are_the_probabilities_given_that_exactly_one_holds(build):
    torch.manual_seed(0)
    inner = build(spec(concepts=6)).eval().requires_grad_(False)
    model, code = OneValueAColumn(inner, [[0, 1, 3], [4, 5]]), inner.encode(torch.rand(1, 3, 16, 16))
    code = code + torch.randn_like(code)
    own, expected = inner.decide(code).concepts[0].tolist(), torch.zeros(6, dtype=torch.float64)
    total = 0
    for bits in itertools.product((0, 1), repeat=6):
        if bits[0] + bits[1] + bits[3] == bits[4] + bits[5] == 1:
            chance = math.prod(p if bit else 1 - p for p, bit in zip(own, bits, strict=True))
            expected, total = expected + chance * torch.tensor(bits).double(), total + chance
    prediction = model.decide(code)
    torch.testing.assert_close(prediction.concepts[0].double(), expected / total, atol=1e-5, rtol=0)
    parts, bias = model.contributions(code, 1)
    torch.testing.assert_close(parts.sum() + bias, prediction.logits[0, 1])


def test_values_stay_finite_where_the_model_is_sure_of_all_or_none():
    model = OneValueAColumn(ConceptBottleneck(spec(concepts=2)), [[0, 1]])
    concepts = model.decide(torch.tensor([[200.0, 200], [-200, -200], [200, -200]])).concepts
    torch.testing.assert_close(concepts, torch.tensor([[0.5, 0.5], [0.5, 0.5], [1, 0]]))


def test_predictions_explanations_and_exports_agree_on_one_value(model, task, picture, tmp_path):
    assert list(model.categories) == ["form"]
    assert main(["predict", str(model.run_dir), str(task / "test"), f"--out={tmp_path / 'out.csv'}"]) == 0
    for row in csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8").splitlines()):
        assert sum(forms(row)) == pytest.approx(1, abs=1e-5) and "🙂 face" in row
    explanation = model.explain(picture)
    assert explanation.concepts[f"form::{explanation.categories['form']}"] == max(forms(explanation.concepts))
    shown = model.intervene(picture, explanation.concepts)  # the class reads the values that are shown
    assert shown.confidence == pytest.approx(explanation.confidence, abs=1e-6)
    model.export(tmp_path / "model.pt2")
    _, concepts = torch.export.load(tmp_path / "model.pt2").module()(model.pixels(picture).repeat(2, 1, 1, 1))
    assert concepts[0].tolist() == pytest.approx(list(explanation.concepts.values()), abs=1e-5)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["form=thin"], [0, 1, 0]),
        (["Form=Thin"], [0, 1, 0]),
        (["form=>=2 bends"], [0, 0, 1]),
        (["form::>=2 bends=yes"], [0, 0, 1]),
        (["form::round=no", "form::thin=no"], [0, 0, 1]),
        (["form::round=0.25", "form::thin=0"], [0.25, 0, 0.75]),
        (["form=square"], "It has round, thin"),
        (["form=thin", "form=round"], "Give it one"),
        (["form=thin", "form::thin=no"], "Give it one"),
        (["form::thin=yes", "form::round=yes"], "exactly one value"),
        (["form::thin=no", "form::round=no", "form::>=2 bends=no"], "exactly one value"),
    ],
)
def test_setting_a_value_moves_its_rivals_and_nothing_else(model, picture, capsys, words, expected):
    status, output = main(["intervene", str(model.run_dir), str(picture), *words, "--json"]), capsys.readouterr()
    if isinstance(expected, str):
        assert status == 2 and expected in output.err
        return
    before, after = (answer["concepts"] for answer in json.loads(output.out).values())
    assert forms(after) == pytest.approx(expected) and list(after.values())[3:] == list(before.values())[3:]
