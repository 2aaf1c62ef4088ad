"""Times `predict` on a CPU against its bare backbone, and the quicker arithmetic that it could use.

python -m benchmarks.speed.predict RUN_DIR IMAGES [--out DIR]

RUN_DIR is a finished `adapt` run. Its answers for IMAGES show what each kind of arithmetic changes. ONNX Runtime is
timed on the exported model, without decoding.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

import trainer
from benchmarks import RESULTS
from benchmarks.speed.features import PHOTOS, write_photos
from benchmarks.timing import compare, hardware, idle_machine, write_csv
from data_shards.loose import find_pictures
from trainer.distributed.allocator import keep_freed_memory
from trainer.explain.export import export_model
from trainer.explain.predictor import Predictor
from trainer.features.computing import BATCH
from trainer.models.cpu_products import quick_products
from trainer.prediction.table import write_predictions

_TIMED, _KINDS = 32, ("500 x 375", "12 megapixels")


def answers(model: Predictor, images: Path, precision: str) -> np.ndarray:
    batches = model.answer_batches(model.in_batches(find_pictures(images)), precision=precision)
    return torch.cat([batch.logits for batch in batches]).softmax(1).numpy()


def changes(probabilities: np.ndarray, exact: np.ndarray) -> dict[str, Any]:
    changed = int((probabilities.argmax(1) != exact.argmax(1)).sum())
    return {"images": len(exact), "labels_changed": changed, "largest_change": float(abs(probabilities - exact).max())}


@torch.no_grad()
def measure(model: Predictor, images: Path, folder: Path) -> list[dict[str, Any]]:
    export_model(model, folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")

    def by_onnx(pixels: torch.Tensor) -> np.ndarray:
        return session.run(None, {"images": pixels.contiguous().numpy()})[0]

    found = {precision: answers(model, images, precision) for precision in ("fp32", "bf16")}
    found["ONNX Runtime"] = np.concatenate([by_onnx(pixels) for _, pixels in model.pixel_batches(images)])
    batches = torch.rand(_TIMED, 3, model.view.size, model.view.size).split(BATCH["cpu"])

    def bare() -> object:
        return [model.model.first_backbone().features(pixels) for pixels in batches]

    def with_our_products() -> object:
        with quick_products(model.device):
            return bare()

    works: dict[str, Callable[[], object]] = {
        "bare": bare,
        "quick": with_our_products,
        "ONNX Runtime, none": lambda: [*map(by_onnx, batches)],
    }
    for kind in _KINDS:
        photos = [write_photos(folder / kind, PHOTOS[kind], _TIMED)]
        for precision in ("fp32", "bf16"):
            work = functools.partial(write_predictions, model, photos, folder / "out.csv", precision=precision)
            works[f"{precision}, {kind}"] = work
    with idle_machine():
        times = compare(works, min_rounds=5, warm_up=False)
    floor, quick_floor, rows = times.pop("bare").median, times.pop("quick").median, []
    for name, time in times.items():
        arithmetic, kind = name.split(", ")
        row = {"arithmetic": arithmetic, "photos": kind, "images_per_second": 1e3 * _TIMED / time.median}
        row |= {"share_of_bare_fp32": floor / time.median, "with_our_products": quick_floor / time.median}
        row |= changes(found[arithmetic], found["fp32"])
        rows.append(row | {"hardware": hardware(), "torch": torch.__version__})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        rows = measure(trainer.load(arguments.run_dir, "cpu"), arguments.images, Path(folder))
    write_csv(file := arguments.out / "predict_cpu.csv", rows)
    print(file.read_text())


if __name__ == "__main__":
    main()
