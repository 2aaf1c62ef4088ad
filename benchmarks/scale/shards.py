"""Packing, opening, seeking and memory at DomainNet's image count. Needs Linux and about 5 GB of scratch space.

python -m benchmarks.scale.shards [--counts 60000 600000] [--steps 0]
"""

import argparse
import io
import multiprocessing
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import data_shards.packing  # noqa: F401 - imported now, so that the first timing does not include it
from benchmarks import RESULTS
from benchmarks.timing import hardware, peak_megabytes, write_csv
from data_shards import Stream, View, open_images, pack, train_batches

CLASSES = 345
SIDE = 32
BATCH_SIZE = 256
FAR_STEP = 10**9
WORKERS = 2
SAMPLE_SECONDS = 0.5


def write_class(folder: Path, numbers: range, label: int) -> None:
    """Adds small JPEGs to a class folder. A comment after the start marker makes each file distinct."""
    (folder := folder / f"class_{label}").mkdir(parents=True, exist_ok=True)
    coarse, file = np.random.default_rng(label).integers(256, size=(4, 4, 3), dtype=np.uint8), io.BytesIO()
    Image.fromarray(coarse).resize((SIDE, SIDE)).save(file, "JPEG")
    for i in numbers[(label - numbers.start) % CLASSES :: CLASSES]:
        (folder / f"image_{i:07d}.jpg").write_bytes(b"\xff\xd8\xff\xfe\x00\x0a%08d" % i + file.getvalue()[2:])


def evict_from_page_cache(folder: Path) -> None:
    """Or a small set would be read from memory and a large one from disk."""
    for entry in os.scandir(folder):
        descriptor = os.open(entry, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def grow(folder: Path, numbers: range) -> None:
    """Adds these images to the set, and leaves all of it on the disk alone."""
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(partial(write_class, folder, numbers), range(CLASSES))
        os.sync()
        pool.map(evict_from_page_cache, list(folder.iterdir()))


def measure_packing(images: Path, shards: Path, count: int) -> dict[str, float]:
    """Runs in a fresh process. Memory is counted above that of the imports."""
    start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    peak = peak_megabytes(lambda: pack(images, shards)) or 0.0
    wall, cpu = time.perf_counter() - start, sum(os.times()[:4]) - cpu_start
    return {
        "pack_seconds": wall,
        "pack_us_per_image": 1e6 * wall / count,
        "pack_cpu_us_per_image": 1e6 * cpu / count,
        "pack_peak_mb": peak,
        "pack_bytes_per_image": 1e6 * peak / count,
    }


def megabytes_in_use() -> float:
    """All that this process has in memory, and what each of its workers has besides."""
    workers = [psutil.Process(child.pid) for child in multiprocessing.active_children()]
    return (psutil.Process().memory_info().rss + sum(worker.memory_full_info().uss for worker in workers)) / 1e6


def measure_loading(shards: Path, steps: int) -> dict[str, float]:
    """Runs in a fresh process, which has imported torch and done nothing else."""
    imports_only, start = megabytes_in_use(), time.perf_counter()
    streams = {"images": Stream(open_images(shards), BATCH_SIZE, {"view": View(SIDE, scale=(0.5, 1), flip=0.5)})}
    opened = time.perf_counter()
    with closing(
        train_batches(streams, loader="workers", seed=0, start_step=FAR_STEP, device="cpu", workers=WORKERS)
    ) as batches:
        next(batches)
        sought = time.perf_counter()
        memory = []
        for _ in range(10):
            for _ in range(max(1, steps // 10)):
                next(batches)
            memory.append(megabytes_in_use())
    return {
        "open_seconds": opened - start,
        "seek_and_first_batch_seconds": sought - opened,
        "steps": steps,
        "mb_after_imports": imports_only,
        "mb_after_a_tenth_of_the_steps": memory[0],
        "mb_after_all_steps": memory[-1],
    }


def measure(count: int, steps: int, images: Path, shards: Path) -> dict[str, object]:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as fresh:
        packing, workers = fresh.submit(measure_packing, images, shards, count), 0
        while wait([packing], SAMPLE_SECONDS).not_done:  # from outside, so that watching costs the packer nothing
            with suppress(psutil.Error):
                its_workers = (worker for child in psutil.Process().children() for worker in child.children())
                workers = max(workers, sum(worker.memory_full_info().uss for worker in its_workers))
    row = {"images": count, **packing.result(), "pack_workers_peak_mb": workers / 1e6}
    if steps:
        with ProcessPoolExecutor(1, spawn) as fresh:
            row |= fresh.submit(measure_loading, shards, steps).result()
    return {**row, "cores": os.cpu_count(), "hardware": hardware()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--counts", type=int, nargs="+", default=[60_000, 600_000])
    parser.add_argument("--steps", type=int, default=600, help=f"batches of {BATCH_SIZE} to load; 0 only packs")
    parser.add_argument("--out", type=Path, default=RESULTS / "scale.csv")
    args = parser.parse_args()
    rows, written = [], 0
    with tempfile.TemporaryDirectory() as scratch:
        images, shards = Path(scratch, "images"), Path(scratch, "shards")
        for count in sorted(args.counts):
            grow(images, range(written, count))
            rows.append(measure(count, args.steps, images, shards))
            write_csv(args.out, rows)
            shutil.rmtree(shards)
            written = count
    print(args.out.read_text())


if __name__ == "__main__":
    main()
