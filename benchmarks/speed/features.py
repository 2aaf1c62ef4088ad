"""Times the feature pass of a large set, with decoding and the store's writes, against the bare backbone.

python -m benchmarks.speed.features [--device cuda] [--out DIR]

Start-up is left out. The pass has `adapt`'s inner features and regions. The bare backbone has neither, and is compiled
if the pass is. The backbones have DINOv2's shapes and random weights, so that nothing is downloaded.
"""

import argparse
import contextlib
import functools
import io
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks import RESULTS
from benchmarks.speed.loaders import our_loaders
from benchmarks.timing import hardware, idle_machine, rows_from_processes, seconds, shared_machine
from data_shards import ImageSet, View, choose_loader, open_images
from data_shards.loaders.workers import default_workers
from data_shards.processes import TASKS_AHEAD
from trainer.config import Network
from trainer.distributed.allocator import keep_freed_memory
from trainer.distributed.threads import share_cores
from trainer.features.computing import BATCH, TYPES, Extractor, FeaturePass, compiles, compute_features, pooling
from trainer.features.store import FeatureStore
from trainer.models.backbones import Backbone, build_backbone
from trainer.models.compiling import Compiler, expected_rate
from trainer.models.spec import ModelSpec

SIZES = {"dinov2-small": (384, 12, 6), "dinov2-base": (768, 12, 12), "tiny": (16, 1, 2)}
PHOTOS = {"320 x 240": (320, 240), "500 x 375": (500, 375), "12 megapixels": (4000, 3000)}
VIEW = View(224, squash=True)
_SET_SIZE = 2_000_000


class _Enough(Exception):
    pass


def write_photos(folder: Path, size: tuple[int, int], count: int) -> Path:
    """JPEGs cut from scikit-learn's two photos, with a camera's grain where they are enlarged."""
    folder.mkdir()
    for number in range(count):
        photo = Image.fromarray(load_sample_images().images[number % 2][number:, number:])
        pixels = np.asarray(photo.resize(size) if size[0] > photo.width else photo.crop((0, 0, *size)))
        grain = np.random.default_rng(number).integers(-5, 6, (*size[::-1], 1), np.int16) * (size[0] > photo.width)
        Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(stream := io.BytesIO(), "JPEG", quality=85)
        (folder / f"{number}.jpg").write_bytes(stream.getvalue())
    return folder


def random_backbone(name: str, as_in_adapt: bool) -> Backbone:
    width, layers, heads = SIZES[name]
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    architecture = transformers.Dinov2Config(image_size=518, patch_size=14, **sizes).to_dict()
    backbone = build_backbone(spec := ModelSpec(name, VIEW.size, (), (), (), Network(pretrained=False), architecture))
    if as_in_adapt:
        backbone.add_inner_features(spec)
        backbone.add_regions(spec)
    return backbone.eval()


def steady_rate(extractor: Extractor, images: ImageSet, how: FeaturePass, skipped: int, timed: int) -> float:
    """Images a second over `timed` batches, after `skipped`."""
    times: list[float] = []

    def advance(_: int) -> None:
        if how.device.type == "cuda" and len(times) in (skipped, skipped + timed):
            torch.cuda.current_stream().synchronize()
        times.append(time.perf_counter())
        if len(times) > skipped + timed:
            raise _Enough

    with contextlib.suppress(_Enough):
        compute_features([extractor], images, how, advance)
    return timed * BATCH[how.device.type] / (times[-1] - times[skipped])


def measure(name: str, photos: list[str], device: torch.device) -> list[dict[str, Any]]:
    share_cores(None, device)
    keep_freed_memory()
    on_gpu, batch, rows = device.type == "cuda", BATCH[device.type], []
    with tempfile.TemporaryDirectory() as folder:
        with shared_machine():
            os.environ["CONCEPTSHIFT_DATA_CACHE"] = f"{folder}/cache"
            counts = {kind: 2 if PHOTOS[kind][0] > 1000 else 32 for kind in photos}
            sets = {kind: open_images(write_photos(Path(folder, kind), PHOTOS[kind], n)) for kind, n in counts.items()}
            backbone, plain = (random_backbone(name, as_in_adapt).to(device) for as_in_adapt in (True, False))
            how = FeaturePass(device)
            place = VIEW.size, device, expected_rate(backbone, VIEW.size, passes=1)
            loaders = {kind: choose_loader("auto", [own] * 10**4, *place) for kind, own in sets.items()}
            extractor, dtype = Extractor(backbone, VIEW, FeatureStore(backbone, VIEW)), TYPES[how.arithmetic]
            is_compiled, compiler = compiles([(backbone, VIEW.size)], _SET_SIZE, how), Compiler()
            pixels = torch.rand(batch, VIEW.size, VIEW.size, 3, device=device).permute(0, 3, 1, 2)

            def bare_rate(compiled: bool, as_ours: bool = False) -> float:
                work = functools.partial(compiler.pooled, plain) if compiled else plain.pooled
                work = functools.partial(pooling([(plain, VIEW.size)], 0, how), plain) if as_ours else work
                with torch.no_grad(), torch.autocast(device.type, dtype, enabled=dtype is not None):
                    work(pixels)
                    return batch / seconds(lambda: work(pixels), device, 16 if on_gpu else 4)

            bare_rate(is_compiled)
        with idle_machine():
            for kind, images in sets.items():
                many, is_large = images.subset(np.arange(_SET_SIZE) % len(images)), PHOTOS[kind][0] > 1000
                for loader in [loader for loader in our_loaders() if loader != "memory"] if on_gpu else ["workers"]:
                    # Workers start together, and then deliver their batches in rounds.
                    turn = default_workers(device) if on_gpu and loader == "workers" else 4
                    skipped, timed = (turn - 1, turn) if is_large else (TASKS_AHEAD * turn - 1, 112)
                    run = extractor, many, FeaturePass(device, loader=loader), *((skipped, timed) if on_gpu else (1, 4))
                    rounds = [
                        (steady_rate(*run), bare_rate(is_compiled), bare_rate(False, as_ours=not on_gpu))
                        for _ in range(1 if on_gpu else 7)
                    ]
                    ours, bare, eager = map(statistics.median, zip(*rounds, strict=True))
                    row = {"backbone": name, "photos": kind, "loader": loader, "is_default": loader == loaders[kind]}
                    row |= {"precision": how.arithmetic, "compiled": is_compiled, "images_per_second": ours}
                    row |= {"bare_images_per_second": bare}
                    row |= {"share_of_bare": statistics.median(own / floor for own, floor, _ in rounds)}
                    row |= {"eager_bare_images_per_second" if on_gpu else "bare_with_our_products_per_second": eager}
                    rows.append(row | {"hardware": hardware(device), "torch": torch.__version__})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rehearse", action="store_true", help="a tiny network; the times mean nothing")
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    device, kinds = arguments.device, list(PHOTOS)
    cases = {"dinov2-small": kinds, "dinov2-base": kinds[:2]} if device.type == "cuda" else {"dinov2-small": kinds[1:]}
    cases = {"tiny": kinds[:1]} if arguments.rehearse else cases
    jobs = [functools.partial(measure, name, photos, device) for name, photos in cases.items()]
    rows_from_processes(jobs, arguments.out / f"features_{device.type}.csv", is_whole=not arguments.rehearse)


if __name__ == "__main__":
    main()
