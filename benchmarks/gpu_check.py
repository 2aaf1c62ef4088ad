"""Runs the GPU tests and benchmarks, offline and within eight minutes, and writes one report. `make gpu-check`."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import torch

BUDGET_SECONDS = 470


def turns(out: Path, rehearse: bool = False) -> list[tuple[int, dict[str, list[str]]]]:
    """Each turn's share of the budget, and its stages' arguments to Python. The most valuable comes first.

    A turn's stages run side by side, so only those that time nothing share one.
    """
    to = ["--out", str(out), *["--rehearse"] * rehearse]
    device = ["--device", "cpu" if rehearse else "cuda"]
    parallel = ["-n", "8"] if find_spec("xdist") else []
    scope = ["--collect-only", "tests/training/test_gpu.py"] if rehearse else parallel
    tests = ["-m", "pytest", "-q", "-m", "gpu", "--tb=short", "--disable-warnings", *scope]
    cases = ["resnet50", "rce" if rehearse else "resnet50_large"]  # compiling and timing more does not fit
    return [
        (180, {"tests": tests, "training": ["-m", "benchmarks.command", "engines", *to]}),
        (210, {"step": ["-m", "benchmarks.step_gpu", *to, "--cases", *cases]}),
        (35, {"kernels": ["-m", "benchmarks.kernels", "--seconds", "0" if rehearse else "0.5", *device, *to]}),
        (45, {"features": ["-m", "benchmarks.features", "--backbones", "dinov2-small", *device, *to]}),
    ]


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
    names = [name for _, stages in turns(Path()) for name in stages]
    parser.add_argument("--stages", nargs="+", choices=names, default=names, help="only these")
    arguments = parser.parse_args()
    out, rehearse = arguments.out, arguments.rehearse
    if not rehearse and not torch.cuda.is_available():
        print("error: torch sees no CUDA device. Run `make gpu-check` on a machine with a GPU.", file=sys.stderr)
        return 2
    out.mkdir(parents=True, exist_ok=True)
    report = [f"# {'A rehearsal' if rehearse else torch.cuda.get_device_name()}, torch {torch.__version__}"]
    deadline, failed = time.monotonic(), False
    for share, stages in turns(out, rehearse):
        deadline += share  # time that a turn leaves goes to the next
        began, logs = time.monotonic(), {name: out / f"{name}.log" for name in stages if name in arguments.stages}
        with ThreadPoolExecutor() as pool:
            limit = None if rehearse else deadline - began
            jobs = {name: pool.submit(run_stage, stages[name], log, limit) for name, log in logs.items()}
        for name, job in jobs.items():
            failed |= job.result() != "passed"
            heading = f"## {name}: {job.result()} ({time.monotonic() - began:.0f} s)"
            print(heading, flush=True)
            report += [heading, "```\n" + "\n".join(logs[name].read_text().splitlines()[-80:]) + "\n```"]
        (out / "report.md").write_text("\n\n".join(report) + "\n")
    print(f"The figures are in {out / 'report.md'} and the CSV files beside it.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
