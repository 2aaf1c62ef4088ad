"""Writes a model as ONNX or torch.export, with its names and preprocessing."""

import io
import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from data_shards.progress import waiting
from trainer.errors import InputError, TrainingError, import_extra
from trainer.models.classifier import Classifier
from trainer.prediction.model import StoredModel
from trainer.storage.evidence import evidence_of
from trainer.storage.outputs import check_output, output

METADATA_KEY = "conceptshift.json"
FORMAT_VERSION = 1
TOLERANCE = 1e-3


class _Exported(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        logits, concepts, _ = self.model(images)
        return (logits.softmax(1), concepts) if self.model.concept_names else (logits.softmax(1),)


def export_model(predictor: StoredModel, out: Path) -> None:
    """The file is checked against the model, at another batch size than it was traced with, before it appears."""
    if out.suffix not in (".onnx", ".pt2"):
        raise InputError(f"--out: {out} must end in .onnx, or in .pt2 for torch.export.")
    check_output(out)
    predictor.warn_if_poor()
    if out.suffix == ".onnx":
        for module in ("onnx", "onnxscript", "onnxruntime"):
            import_extra(module, "onnx")
    model, size = _Exported(predictor.model).eval(), predictor.view.size
    images = torch.rand(3, 3, size, size, generator=torch.Generator().manual_seed(0))
    expected = model(images)
    names = ["probabilities", "concepts"][: len(expected)]
    metadata = json.dumps(_metadata(predictor, names))
    with warnings.catch_warnings(), output(out) as stream, waiting("Exporting and checking the model"):
        warnings.simplefilter("ignore", FutureWarning)  # the exporter's own use of torch
        program = torch.export.export(model, (images[:2].clone(),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        program.example_inputs = None  # they would be stored as a pickle
        # Made in memory, since torch's writer aborts the process when the disk is full.
        if out.suffix == ".pt2":
            content, results = _as_pt2(program, metadata, images)
        else:
            content, results = _as_onnx(program, names, metadata, images)
        for name, result, wanted in zip(names, results, expected, strict=True):
            if not torch.allclose(result, wanted, rtol=TOLERANCE, atol=TOLERANCE):
                raise TrainingError(
                    f"The exported model's {name} differ from the model's own, so {out} was not written."
                )
        stream.write(content)


def _as_pt2(program: torch.export.ExportedProgram, metadata: str, images: Tensor) -> tuple[bytes, list[Tensor]]:
    """The file's content, and what it answers for `images`."""
    content = io.BytesIO()
    torch.export.save(program, content, extra_files={METADATA_KEY: metadata})
    content.seek(0)
    return content.getvalue(), torch.export.load(content).module()(images)


def _as_onnx(
    program: torch.export.ExportedProgram, names: list[str], metadata: str, images: Tensor
) -> tuple[bytes, list[Tensor]]:
    import onnxruntime

    if sum(tensor.nbytes for tensor in program.state_dict.values()) > 1.5 * 2**30:
        raise InputError("The model is over 1.5 GiB, too large for one ONNX file. Export it as .pt2.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    converted = torch.onnx.export(
        program, input_names=["images"], output_names=names, dynamic_shapes=({0: "batch"},), dynamo=True, verbose=False
    )
    assert converted is not None
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the author's local paths
    converted.model.metadata_props[METADATA_KEY] = metadata
    content = converted.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, [torch.from_numpy(result) for result in session.run(None, {"images": images.numpy()})]


def _metadata(predictor: StoredModel, outputs: list[str]) -> dict[str, object]:
    view, conversion = predictor.view, predictor.description.conversion
    crop = "each side" if view.squash else "the shorter side, as a square"
    return {
        "version": FORMAT_VERSION,
        "method": predictor.description.method,
        "outputs": outputs,
        "class_names": predictor.class_names,
        "concept_names": predictor.concept_names,
        "concepts_are": "probabilities" if predictor.model.concepts_are_probabilities else "activations",
        "categories": predictor.categories,
        **evidence_of(predictor.description).model_dump(mode="json"),
        "preprocessing": {
            "size": view.size,
            "crop_fraction": view.crop_fraction,
            "squash": view.squash,
            "bands": conversion.bands,
            "levels": conversion.levels,
            "steps": (
                f"{conversion.in_words()} "
                f"Take the central {view.crop_fraction:.1%} of {crop}; resize it to {view.size} x {view.size} with "
                "antialiased bilinear filtering; give RGB float32 in 0..1 as [batch, 3, height, width]. "
                "The model subtracts the mean and divides by the spread itself."
            ),
        },
    }
