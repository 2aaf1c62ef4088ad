"""Times the feature pass, with decoding and the store's writes, against the bare backbone.

python -m benchmarks.features [--device cuda] [--out DIR]

The backbones have DINOv2's shapes and random weights, so that nothing is downloaded.
"""

import argparse
import io
import os
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.loaders import our_loaders
from benchmarks.timing import hardware, seconds, write_csv
from data_shards import ImageSet, View, open_images
from data_shards.storage import cache_folder
from trainer.config import Network
from trainer.engine.allocator import keep_freed_memory
from trainer.engine.threads import share_cores
from trainer.features.table import BATCH, TYPES, FeaturePass, FeatureTable, fastest_precision
from trainer.models.backbones import Backbone, build_backbone
from trainer.models.spec import ModelSpec

SIZES = {"dinov2-small": (384, 12, 6), "dinov2-base": (768, 12, 12), "tiny": (16, 1, 2)}
VIEW = View(224, squash=True)


def stand_in_photos(folder: Path, count: int) -> ImageSet:
    """JPEGs of 320 by 240 pixels. A comment makes each a different file."""
    photos = []
    for number in range(64):
        stream, top = io.BytesIO(), 2 * number
        Image.fromarray(load_sample_images().images[number % 2][top : top + 240, 4 * number : 4 * number + 320]).save(
            stream, "JPEG", quality=85, comment=b"########"
        )
        photos.append(stream.getvalue())
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.jpg").write_bytes(photos[number % 64].replace(b"########", b"%08d" % number, 1))
    return open_images(folder)


def random_backbone(name: str) -> Backbone:
    width, layers, heads = SIZES[name]
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    architecture = transformers.Dinov2Config(image_size=518, patch_size=14, **sizes).to_dict()
    return build_backbone(ModelSpec(name, VIEW.size, (), (), (), Network(pretrained=False), architecture)).eval()


def measure(name: str, images: ImageSet, loader: str, device: torch.device, rounds: int) -> dict[str, Any]:
    backbone, precision, rows = random_backbone(name).to(device), fastest_precision(device), BATCH[device.type]
    pixels = torch.rand(rows, VIEW.size, VIEW.size, 3, device=device).permute(0, 3, 1, 2)

    def bare() -> None:
        with torch.no_grad(), torch.autocast(device.type, TYPES[precision], enabled=precision != "fp32"):
            backbone.net(pixel_values=pixels)  # type: ignore[operator]

    seconds(bare, device, 2)
    rates = []
    for _ in range(rounds):
        shutil.rmtree(cache_folder() / "features", ignore_errors=True)
        table = FeatureTable(backbone, VIEW, [images], FeaturePass(device, loader=loader))
        assert table.computed == len(images)
        rates.append((len(images) / table.seconds, rows / seconds(bare, device, min(16, len(images) // rows))))
    ours, floor = map(statistics.median, zip(*rates, strict=True))
    row = {"backbone": name, "loader": loader, "precision": precision, "images": len(images)}
    return row | {"images_per_second": ours, "bare_images_per_second": floor, "share_of_bare": ours / floor}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--backbones", nargs="+", choices=["dinov2-small", "dinov2-base"], help="on a GPU, both")
    parser.add_argument("--rehearse", action="store_true", help="a tiny network; the times mean nothing")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args()
    device, on_gpu = arguments.device, arguments.device.type == "cuda"
    share_cores(None, device)
    keep_freed_memory()
    names = ["tiny"] if arguments.rehearse else arguments.backbones or ["dinov2-small", *["dinov2-base"] * on_gpu]
    count, rounds = (16, 1) if arguments.rehearse else (20480, 1) if on_gpu else (128, 3)
    file, rows = arguments.out / f"features_{device.type}.csv", []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CONCEPTSHIFT_DATA_CACHE"] = f"{folder}/cache"
        images = stand_in_photos(Path(folder, "photos"), count)
        for loader in our_loaders() if on_gpu else ["workers"]:
            for name in names:
                facts = {"hardware": hardware(device), "torch": torch.__version__}
                rows.append(measure(name, images, loader, device, rounds) | facts)
                write_csv(file, rows)
    print(file.read_text())


if __name__ == "__main__":
    main()
