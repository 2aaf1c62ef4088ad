"""Runs the GPU tests and benchmarks, offline and within eight minutes, and writes one report. `make gpu-check`."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import torch

BUDGET_SECONDS = 470


def stages(out: Path, rehearse: bool = False) -> dict[str, tuple[int, list[str]]]:
    """Each stage's share of the budget, and its arguments to Python. The most valuable comes first."""
    to = ["--out", str(out), *["--rehearse"] * rehearse]
    device = ["--device", "cpu" if rehearse else "cuda"]
    parallel = ["-n", "8"] if find_spec("xdist") else []
    tests = ["--collect-only", "tests/training/test_gpu.py"] if rehearse else parallel
    return {
        "tests": (110, ["-m", "pytest", "-q", "-m", "gpu", "--tb=short", "--disable-warnings", *tests]),
        "step": (230, ["-m", "benchmarks.step_gpu", *to, *["--cases", "resnet50", "rce"] * rehearse]),
        "training": (55, ["-m", "benchmarks.command", "engines", *to]),
        "features": (40, ["-m", "benchmarks.features", *device, *to]),
        "kernels": (35, ["-m", "benchmarks.kernels", "--seconds", "0" if rehearse else "0.5", *device, *to]),
    }


def run_stage(arguments: list[str], log: Path, limit: float | None) -> str:
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | ({"OMP_NUM_THREADS": "2"} if "pytest" in arguments else {})
    with log.open("w") as stream:
        command = [sys.executable, *arguments]
        job = subprocess.Popen(command, stdout=stream, stderr=stream, env=environment, start_new_session=True)
    try:
        return f"failed with status {status}" if (status := job.wait(limit)) else "passed"
    except subprocess.TimeoutExpired:
        job.send_signal(signal.SIGINT)  # pytest then prints the failures so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(3)
        return "ran out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):  # whatever it started would disturb the next stage's times
            os.killpg(job.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rehearse", action="store_true", help="every stage at a tiny size, on the CPU")
    parser.add_argument("--stages", nargs="+", choices=stages(Path()), help="only these")
    arguments = parser.parse_args()
    out, rehearse = arguments.out, arguments.rehearse
    if not rehearse and not torch.cuda.is_available():
        print("error: torch sees no CUDA device. Run `make gpu-check` on a machine with a GPU.", file=sys.stderr)
        return 2
    out.mkdir(parents=True, exist_ok=True)
    report = [f"# {'A rehearsal' if rehearse else torch.cuda.get_device_name()}, torch {torch.__version__}"]
    deadline, failed = time.monotonic(), False
    for name, (share, command) in stages(out, rehearse).items():
        deadline += share  # time that a stage leaves goes to the next
        if arguments.stages and name not in arguments.stages:
            continue
        began, log = time.monotonic(), out / f"{name}.log"
        verdict = run_stage(command, log, None if rehearse else deadline - began)
        failed |= verdict != "passed"
        heading = f"## {name}: {verdict} ({time.monotonic() - began:.0f} s)"
        print(heading, flush=True)
        report += [heading, "```\n" + "\n".join(log.read_text().splitlines()[-80:]) + "\n```"]
        (out / "report.md").write_text("\n\n".join(report) + "\n")
    print(f"The figures are in {out / 'report.md'} and the CSV files beside it.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
