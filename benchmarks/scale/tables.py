"""Time and peak memory of reading a 120 MB table or list, in several shapes. Needs Linux.

python -m benchmarks.scale.tables [--megabytes 120]

Each is read in a fresh process, up to the point where packing would begin. The images are empty files.
"""

import argparse
import csv
import itertools
import multiprocessing
import random
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import RESULTS
from data_shards.reading import read_ahead, resolve_all
from data_shards.sources.concept_table import read_concept_table

FILES_A_FOLDER = 5000
_chance = random.Random(0)
_BITS = [",".join(_chance.choices("01", k=312)) for _ in range(1000)]
_CONCEPTS = ",".join(f"concept{k}" for k in range(312))
_MEASURES = ",".join(f"measure{k}" for k in range(40))

# File name, header, and what follows the path in a row.
SHAPES: dict[str, tuple[str, str, Callable[[int], str]]] = {
    "312 concepts": ("wide.csv", f"path,label,{_CONCEPTS}\n", lambda i: f",c{i % 200},{_BITS[i % 1000]}"),
    "312 concepts, as --concepts": ("concepts.csv", f"path,{_CONCEPTS}\n", lambda i: f",{_BITS[i % 1000]}"),
    "40 unused numbers": (
        "numbers.csv",
        f"path,label,{_MEASURES}\n",
        lambda i: f",c{i % 200}," + ",".join(f"{_chance.random():.6f}" for _ in range(40)),
    ),
    "path, label, 2 concepts": ("tall.csv", "path,label,a,b\n", lambda i: f",c{i % 200},{i % 2},{i // 2 % 2}"),
    "path, 2 concepts, as --concepts": ("concepts.csv", "path,a,b\n", lambda i: f",{i % 2},{i // 2 % 2}"),
    "list": ("list.txt", "", lambda i: f" {i % 200}"),
}


def write(folder: Path, shape: str, megabytes: int) -> Path:
    """The table, and a link to one folder of files for every 5,000 of its rows."""
    name, header, rest = SHAPES[shape]
    with (folder / name).open("w") as file:
        size = file.write(header)
        for i in itertools.count():
            batch, number = divmod(i, FILES_A_FOLDER)
            if not number and not (link := folder / f"batch_{batch:04}").exists():
                link.symlink_to("files")
            size += file.write(f"batch_{batch:04}/image_{number:05}.jpg{rest(i)}\n")
            if size >= megabytes * 10**6:
                break
    return folder / name


def measure(file: Path) -> dict[str, float]:
    start = time.process_time()
    if file.name == "concepts.csv":
        rows = len(read_concept_table(file).keys)
    else:
        rows = len(read_ahead(resolve_all(file, None)[0]).read().names)
    peak = int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024
    return {"rows": rows, "cpu_seconds": round(time.process_time() - start, 1), "peak_mb": round(peak / 1e6)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=120)
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        (files := Path(scratch, "files")).mkdir()
        for number in range(FILES_A_FOLDER):
            (files / f"image_{number:05}.jpg").touch()
        for shape in SHAPES:
            table = write(Path(scratch), shape, arguments.megabytes)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                rows.append({"shape": shape, "file_mb": arguments.megabytes, **fresh.submit(measure, table).result()})
            print(rows[-1], flush=True)
            table.unlink()
    # Not benchmarks.timing's writer: it imports torch, whose memory each fresh process would then count.
    arguments.out.mkdir(parents=True, exist_ok=True)
    with (arguments.out / "tables.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
