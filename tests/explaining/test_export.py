import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import trainer
from trainer.commands.cli import main

RUN_ALONE = """
import json, sys, torch
sys.modules.update(trainer=None, concept_kernels=None, data_shards=None)
files = {"conceptshift.json": ""}
program = torch.export.load(sys.argv[1], extra_files=files).module()
probabilities, concepts = program(torch.full((1, 3, 16, 16), 0.25))
print(json.dumps([probabilities.tolist(), concepts.tolist(), json.loads(files["conceptshift.json"])]))
"""


@pytest.mark.parametrize("method", ["unified", "rce", "source_target"])
def test_onnxruntime_matches_torch_at_any_batch_size(runs, image, tmp_path, method):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert main(["export", str(runs / method), "--out", str(tmp_path / "model.onnx")]) == 0
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    predictor, session = trainer.load(runs / method, "cpu"), onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for count in (1, 7):
        images = torch.rand(count, 3, 16, 16)
        logits, concepts, _ = predictor.model(images)
        for ours, expected in zip(
            session.run(None, {"images": images.numpy()}), (logits.softmax(1), concepts), strict=False
        ):
            np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)

    metadata = json.loads(session.get_modelmeta().custom_metadata_map["conceptshift.json"])
    assert metadata["outputs"] == [output.name for output in session.get_outputs()]
    size = metadata["preprocessing"]["size"]
    pixels = np.asarray(Image.open(image).resize((size, size)), np.float32).transpose(2, 0, 1)[None] / 255
    by_name = dict(zip(metadata["class_names"], session.run(None, {"images": pixels})[0][0], strict=True))
    assert by_name == pytest.approx(predictor.predict(image)[0].probabilities, abs=1e-4)


def test_a_torch_export_file_runs_without_this_project(runs, tmp_path):
    assert main(["export", str(runs / "concept_uda"), "--out", str(tmp_path / "model.pt2")]) == 0
    result = subprocess.run([sys.executable, "-c", RUN_ALONE, tmp_path / "model.pt2"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    probabilities, concepts, metadata = json.loads(result.stdout)
    predictor = trainer.load(runs / "concept_uda", "cpu")
    expected = predictor.model(torch.full((1, 3, 16, 16), 0.25))
    np.testing.assert_allclose(probabilities, expected.logits.softmax(1), atol=1e-5)
    np.testing.assert_allclose(concepts, expected.concepts, atol=1e-5)
    assert metadata["concept_names"] == list(predictor.concept_names)


def test_an_unknown_format_and_a_missing_extra_are_named(runs, tmp_path, capsys, monkeypatch):
    assert main(["export", str(runs / "rce"), "--out", str(tmp_path / "model.pth")]) == 2
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert main(["export", str(runs / "rce"), "--out", str(tmp_path / "model.onnx")]) == 2
    error = capsys.readouterr().err
    assert "must end in .onnx" in error and 'pip install ".[onnx]"' in error
