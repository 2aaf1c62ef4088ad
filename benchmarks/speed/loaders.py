"""Images per CPU-second of our loaders and the usual pipelines; on a GPU, the share of training spent waiting.

    python -m benchmarks.speed.loaders --images data/cub/CUB_200_2011/images
    python -m benchmarks.speed.loaders --device cuda

Every pipeline makes RCE's three views at 224 px, one weak and two SimCLR, as float32 batches.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
import webdataset
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from benchmarks import RESULTS
from benchmarks.timing import hardware, seconds, write_csv
from data_shards import ImageSet, Stream, View, pack, train_batches

SIZE = 224
WEAK = View(SIZE, crop_fraction=0.875, random_crop=True, flip=0.5)
JITTER = View(SIZE, jitter=0.8, brightness=0.8, contrast=0.8, saturation=0.8, hue=0.2)
STRONG = replace(JITTER, scale=(0.08, 1), flip=0.5, greyscale=0.2, blur=0.5)
VIEWS = {"weak": WEAK, "first": STRONG, "second": STRONG}


def torchvision_views(on_tensors: bool) -> Callable[[Image.Image], list[torch.Tensor]]:
    """The same views with torchvision, working on Pillow images or, as its guide advises, on uint8 tensors."""
    finish = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    weak = v2.Compose([v2.Resize(256), v2.RandomCrop(SIZE), v2.RandomHorizontalFlip(), *finish])
    strong = v2.Compose(
        [
            v2.RandomResizedCrop(SIZE),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(2 * STRONG.blur_radius + 1)], 0.5),
            *finish,
        ]
    )

    def views(image: Image.Image) -> list[torch.Tensor]:
        source = v2.functional.to_image(image) if on_tensors else image
        return [weak(source), strong(source), strong(source)]

    return views


def endless(batches: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(batches))


def our_loaders() -> list[str]:
    return ["workers", *(["dali"] if find_spec("nvidia") and find_spec("nvidia.dali") else [])]


def cpu_pipelines(folder: Path, images: ImageSet, batch_size: int) -> dict[str, Iterator[Any]]:
    """All run in this process, so that its CPU time is all of theirs."""
    pipelines: dict[str, Iterator[Any]] = {}
    tars = sorted(map(str, images.packs[0].folder.glob("*.tar")))
    for kind, on_tensors in (("Pillow", False), ("tensors", True)):
        files = torchvision.datasets.ImageFolder(folder, torchvision_views(on_tensors))
        pipelines[f"ImageFolder, torchvision on {kind}"] = endless(DataLoader(files, batch_size, True, drop_last=True))
        shards = webdataset.WebDataset(tars, shardshuffle=False).shuffle(200).decode("pil").to_tuple("jpg;png", "cls")
        shards = shards.map_tuple(torchvision_views(on_tensors), None)
        pipelines[f"webdataset, torchvision on {kind}"] = endless(DataLoader(shards, batch_size, drop_last=True))
    for loader in our_loaders():
        streams = {"images": Stream(images, batch_size, VIEWS)}
        pipelines[f"ours, {loader}"] = train_batches(
            streams, loader=loader, seed=0, start_step=0, device="cpu", workers=0
        )
    return pipelines


def cpu_rows(folder: Path, images: ImageSet, batch_size: int, rounds: int) -> list[dict[str, object]]:
    torch.set_num_threads(1)
    pipelines = cpu_pipelines(folder, images, batch_size)
    rates: dict[str, list[float]] = {name: [] for name in pipelines}
    for turn in range(rounds + 1):  # in turns, so that a drift in the machine's speed touches all alike
        for name, batches in pipelines.items():
            start = time.process_time()
            for _ in range(3):
                next(batches)
            _wait_until_idle()
            if turn:
                rates[name].append(3 * batch_size / (time.process_time() - start))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    best_rival = {
        rival: max(rate for name, rate in medians.items() if name.startswith(rival))
        for rival in ("ImageFolder", "webdataset")
    }
    return [
        {
            "pipeline": name,
            "images_per_cpu_second": medians[name],
            "lowest": min(values),
            "highest": max(values),
            **{f"times_best_{rival.lower()}": medians[name] / rate for rival, rate in best_rival.items()},
        }
        for name, values in rates.items()
    ]


def _wait_until_idle() -> None:
    """DALI works ahead in threads; that time belongs to its own turn."""
    while True:
        before = time.process_time()
        time.sleep(0.05)
        if time.process_time() - before < 0.002:
            return


def waiting_rows(
    images: ImageSet, batch_size: int, device: torch.device, steps: int, model_name: str
) -> list[dict[str, object]]:
    """Trains on live batches and on one batch kept on the device. What the first takes longer is waiting."""
    model = torchvision.models.get_model(model_name).to(device, memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    streams = {"images": Stream(images, batch_size, VIEWS)}

    def step_seconds(batches: Iterator[Any]) -> float:
        def step() -> None:
            batch = next(batches)["images"]
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                logits = model(torch.cat(list(batch.views.values())))
            torch.nn.functional.cross_entropy(logits.float(), batch.labels.repeat(len(VIEWS))).backward()
            optimiser.step()
            optimiser.zero_grad()

        seconds(step, device, max(1, steps // 3))  # also uses up the batches that were made during start-up
        return seconds(step, device, steps)

    rows: list[dict[str, object]] = []
    for loader in our_loaders():
        with closing(train_batches(streams, loader=loader, seed=0, start_step=0, device=device)) as batches:
            fed = step_seconds(itertools.repeat(next(batches)))
            live = step_seconds(batches)
        row = {
            "pipeline": f"ours, {loader}",
            "model": model_name,
            "step_ms": 1e3 * live,
            "step_ms_without_loading": 1e3 * fed,
        }
        rows.append({**row, "share_waiting": 1 - fed / live})
    return rows


def write_stand_in_photos(folder: Path, count: int = 512) -> None:
    """Crops of scikit-learn's two photos, as JPEGs the size of CUB's."""
    photos, generator = load_sample_images().images, np.random.default_rng(0)
    for i in range(count):
        top, left = generator.integers(50), generator.integers(140)
        (folder / str(i % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(photos[i % 2][top : top + 375, left : left + 500]).save(folder / f"{i % 2}/{i}.jpg", quality=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, help="class folders of JPEGs; without it, stand-in photos are made")
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--waiting", action="store_true", help="measure waiting on the CPU too")
    parser.add_argument("--model", default="resnet50", help="a torchvision model, for measuring waiting")
    parser.add_argument("--batch-size", type=int, help="32 on the CPU and 64 on a GPU")
    parser.add_argument("--rounds", type=int, default=5, help="turns of 3 batches each, or of 30 training steps")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    on_gpu = args.device.type == "cuda"
    batch_size = args.batch_size or (64 if on_gpu else 32)

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.images or Path(scratch) / "photos"
        if not args.images:
            write_stand_in_photos(folder)
        images = pack(folder, Path(scratch) / "shards")
        if on_gpu or args.waiting:
            rows = waiting_rows(images, batch_size, args.device, 30 * args.rounds, args.model)
        else:
            rows = cpu_rows(folder, images, batch_size, args.rounds)
    data = f"{len(images)} of {images.title if args.images else 'stand-in photos'}"
    facts = {"data": data, "batch_size": batch_size, "hardware": hardware(args.device), "torch": torch.__version__}
    out = args.out or RESULTS / f"loaders_{'waiting_' * args.waiting}{args.device.type}.csv"
    write_csv(out, [{**row, **facts} for row in rows])
    print(out.read_text())


if __name__ == "__main__":
    main()
