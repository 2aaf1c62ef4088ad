"""Makes a data root whose Waterbirds has every third image, for studies that two cores cannot run on all of it.

python -m benchmarks.waterbirds_third DATA OUT

All else in OUT is a link into DATA.
"""

import argparse
from pathlib import Path


def thin(root: Path, out: Path) -> Path:
    (out / "waterbirds").mkdir(parents=True, exist_ok=True)
    for entry in [*root.iterdir(), *(root / "waterbirds").iterdir()]:
        link = out / entry.relative_to(root)
        if not link.exists() and entry.name != "metadata.csv":
            link.symlink_to(entry.resolve())
    header, *rows = (root / "waterbirds/metadata.csv").read_text().splitlines(keepends=True)
    (out / "waterbirds/metadata.csv").write_text(header + "".join(rows[::3]))
    return out


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    thin(arguments.root, arguments.out)
