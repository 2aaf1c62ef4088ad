"""Packing, opening, seeking and memory at DomainNet's image count. Needs Linux and about 5 GB of scratch space.

python -m benchmarks.scale [--counts 60000 600000]
"""

import argparse
import io
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import data_shards.packing  # noqa: F401 - imported now, so that the first timing does not include it
from benchmarks.timing import hardware, write_csv
from data_shards import Stream, View, open_images, pack, train_batches

CLASSES = 345
SIDE = 32
BATCH_SIZE = 256
FAR_STEP = 10**9
WORKERS = 2


def write_images(folder: Path, count: int) -> None:
    """Class folders of small JPEGs. A comment after the start marker makes each file distinct."""
    generator, bodies = np.random.default_rng(0), []
    for label in range(CLASSES):
        (folder / f"class_{label}").mkdir(parents=True)
        file = io.BytesIO()
        Image.fromarray(generator.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((SIDE, SIDE)).save(file, "JPEG")
        bodies.append(file.getvalue()[2:])
    for i in range(count):
        label = i % CLASSES
        (folder / f"class_{label}/image_{i:07d}.jpg").write_bytes(b"\xff\xd8\xff\xfe\x00\x0a%08d" % i + bodies[label])


def evict_from_page_cache(folder: Path) -> None:
    """Or a small set would be read from memory and a large one from disk."""
    os.sync()
    for path in folder.glob("*/*.jpg"):
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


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


def measure(count: int, steps: int, scratch: Path) -> dict[str, object]:
    write_images(scratch / "images", count)
    evict_from_page_cache(scratch / "images")
    start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    pack(scratch / "images", scratch / "shards")
    wall, cpu = time.perf_counter() - start, sum(os.times()[:4]) - cpu_start
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        loading = fresh.submit(measure_loading, scratch / "shards", steps).result()
    packing = {"pack_seconds": wall, "pack_cpu_seconds": cpu, "pack_cpu_us_per_image": 1e6 * cpu / count}
    return {"images": count, **packing, **loading, "cores": os.cpu_count(), "hardware": hardware()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--counts", type=int, nargs="+", default=[60_000, 600_000])
    parser.add_argument("--steps", type=int, default=600, help=f"batches of {BATCH_SIZE} over which memory is watched")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "scale.csv")
    args = parser.parse_args()
    rows = []
    for count in args.counts:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(count, args.steps, Path(scratch)))
        write_csv(args.out, rows)
    print(args.out.read_text())


if __name__ == "__main__":
    main()
