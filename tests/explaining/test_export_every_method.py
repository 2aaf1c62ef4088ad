"""An export gives the answers of `predict`, whatever trained the model. ONNX is made from torch.export's program."""

import json

import numpy as np
import pytest
import torch

import trainer
from tests.small_baselines import BASELINES
from tests.support import NO_NAMES, run
from trainer.commands.cli import main
from trainer.methods import method_files

METHODS = {name: settings for name, settings in BASELINES.items() if name != "harmonised"} | {
    "concept_uda": {"concept_uda.shared_scorer": True},
    "adapt": {"method": "adapt", "backbone": "dinov2"} | NO_NAMES,
    "zero_shot": {"method": "zero_shot", "backbone": "siglip", "data.image_size": 32, "data.target": "null"},
}


def test_no_method_is_left_out():
    assert set(method_files()) - set(METHODS) == {"unified", "rce", "source_target"}  # test_export.py has those


@pytest.mark.parametrize("name", list(METHODS))
def test_onnxruntime_answers_as_predict_does(task, tmp_path, request, name):
    onnxruntime = pytest.importorskip("onnxruntime")
    settings = METHODS[name] | {"steps": 4}
    if "backbone" in settings:
        settings["backbone"] = request.getfixturevalue(settings["backbone"])
    run(task, tmp_path, settings)
    assert main(["export", str(tmp_path), "--out", str(tmp_path / "model.onnx")]) == 0
    model, session = trainer.load(tmp_path, "cpu"), onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["conceptshift.json"])
    files = sorted((task / "test").rglob("*.png"))
    for some in (files[:1], files):
        probabilities, *concepts = session.run(None, {"images": torch.cat([*map(model.pixels, some)]).numpy()})
        answers = model.predict(some)
        expected = [[answer.probabilities[label] for label in metadata["class_names"]] for answer in answers]
        np.testing.assert_allclose(probabilities, expected, atol=1e-5, rtol=0)
        assert bool(concepts) == bool(model.concept_names)
        for exported in concepts:
            expected = [[answer.concepts[concept] for concept in metadata["concept_names"]] for answer in answers]
            np.testing.assert_allclose(exported, expected, atol=1e-5, rtol=1e-4)
