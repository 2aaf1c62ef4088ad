"""Runs the GPU tests and benchmarks, offline and within eight minutes, and writes one report. `make gpu-check`."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

BUDGET_SECONDS = 470


def stages(out: Path) -> dict[str, tuple[int, list[str]]]:
    """Each stage's most seconds, and its arguments to Python."""
    on_gpu = ["--device", "cuda", "--out", str(out)]
    return {
        "tests": (170, ["-m", "pytest", "-q", "-m", "gpu", "--tb=short"]),
        "kernels": (110, ["-m", "benchmarks.kernels", *on_gpu]),
        "step": (150, ["-m", "benchmarks.step", "--rounds", "2", *on_gpu]),
        "prototype bank": (45, ["-m", "benchmarks.bank", "--rounds", "20", *on_gpu]),
        "loaders": (
            110,
            ["-m", "benchmarks.loaders", "--device", "cuda", "--rounds", "2", "--out", f"{out}/loaders.csv"],
        ),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    out = parser.parse_args().out
    if not torch.cuda.is_available():
        print("error: torch sees no CUDA device. Run `make gpu-check` on a machine with a GPU.", file=sys.stderr)
        return 2
    out.mkdir(parents=True, exist_ok=True)
    report = [f"# {torch.cuda.get_device_name()}, torch {torch.__version__}"]
    deadline, failed = time.monotonic() + BUDGET_SECONDS, False
    for name, (limit, arguments) in stages(out).items():
        began, log = time.monotonic(), out / f"{name.replace(' ', '_')}.log"
        with log.open("w") as stream:
            try:
                status = subprocess.run(
                    [sys.executable, *arguments],
                    stdout=stream,
                    stderr=subprocess.STDOUT,
                    env=os.environ | {"HF_HUB_OFFLINE": "1"},
                    timeout=max(1, min(limit, deadline - began)),
                    check=False,
                ).returncode
                verdict = f"failed with status {status}" if status else "passed"
            except subprocess.TimeoutExpired:
                verdict = "ran out of time"
        failed |= verdict != "passed"
        heading = f"## {name}: {verdict} ({time.monotonic() - began:.0f} s)"
        print(heading, flush=True)
        report += [heading, "```\n" + "\n".join(log.read_text().splitlines()[-80:]) + "\n```"]
        (out / "report.md").write_text("\n\n".join(report) + "\n")
    print(f"The figures are in {out / 'report.md'} and the CSV files beside it.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
