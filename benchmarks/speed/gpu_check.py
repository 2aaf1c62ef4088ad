"""Runs the GPU tests and benchmarks, offline and within nine minutes, and writes one report. `make gpu-check`.

All stages start together. The benchmarks compile while the tests run, and then take turns on the idle machine.
"""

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

from benchmarks.timing import shared_machine

BUDGET_SECONDS = 530
UNTIMED = ("tests", "training")


def stages(out: Path, rehearse: bool = False) -> dict[str, list[str]]:
    """Each stage's arguments to Python."""
    to = ["--out", str(out), *["--rehearse"] * rehearse]
    device = ["--device", "cpu" if rehearse else "cuda"]
    parallel = ["-n", "5"] if find_spec("xdist") else []
    # Only these are collected, since others need libraries that a GPU machine may lack.
    files = [str(file) for file in Path("tests").glob("[!k]*/test_*.py") if b"mark.gpu" in file.read_bytes()]
    scope = ["--collect-only", "tests/training/test_gpu.py"] if rehearse else [*parallel, "tests/kernels", *files]
    return {
        "tests": ["-m", "pytest", "-q", "-m", "gpu", "--tb=short", "--disable-warnings", *scope],
        "training": ["-m", "benchmarks.speed.command", "engines", *to],
        "step": ["-m", "benchmarks.speed.step_gpu", *to, *["--cases", "resnet50", "rce"] * rehearse],
        "kernels": ["-m", "benchmarks.speed.kernels", "--seconds", "0" if rehearse else "0.3", *device, *to],
        "features": ["-m", "benchmarks.speed.features", *device, *to],
    }


def run_stage(arguments: list[str], log: Path, limit: float | None) -> str:
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | ({"OMP_NUM_THREADS": "2"} if "pytest" in arguments else {})
    environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")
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
        with contextlib.suppress(ProcessLookupError):  # whatever it started would disturb the other stages' times
            os.killpg(job.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rehearse", action="store_true", help="every stage at a tiny size, on the CPU")
    names = list(stages(Path()))
    parser.add_argument("--stages", nargs="+", choices=names, default=names, help="only these")
    arguments = parser.parse_args()
    out, rehearse = arguments.out, arguments.rehearse
    if not rehearse and not torch.cuda.is_available():
        print("error: torch sees no CUDA device. Run `make gpu-check` on a machine with a GPU.", file=sys.stderr)
        return 2
    out.mkdir(parents=True, exist_ok=True)
    began = time.monotonic()

    def run(name: str) -> tuple[str, str]:
        log, limit = out / f"{name}.log", None if rehearse else BUDGET_SECONDS * (0.55 if name in UNTIMED else 1)
        with shared_machine() if name in UNTIMED else contextlib.nullcontext():
            result = run_stage(stages(out, rehearse)[name], log, limit)
        print(heading := f"## {name}: {result} ({time.monotonic() - began:.0f} s)", flush=True)
        return result, "\n".join([heading, "\n```", *log.read_text().splitlines()[-80:], "```"])

    with ThreadPoolExecutor(len(names)) as pool:
        results, sections = zip(*pool.map(run, arguments.stages), strict=True)
    title = f"# {'A rehearsal' if rehearse else torch.cuda.get_device_name()}, torch {torch.__version__}"
    (out / "report.md").write_text("\n\n".join([title, *sections]) + "\n")
    print(f"The figures are in {out / 'report.md'} and the CSV files beside it.")
    return int(any(result != "passed" for result in results))


if __name__ == "__main__":
    sys.exit(main())
