"""Trains a study's runs, each in a process of its own."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trainer.plumbing.files import explaining_failure
from trainer.studies.plan import Job

_log = logging.getLogger(__name__)


def is_finished(job: Job) -> bool:
    return (job.folder / "metrics.json").exists()


def train_all(jobs: Sequence[Job], launcher: Sequence[str], at_once: int, threads: int | None) -> None:
    """A run that fails does not stop the others. Finished runs are skipped, and stopped ones resume."""
    waiting = list({job.folder: job for job in jobs if not is_finished(job)}.values())
    _log.info("%d of %d runs are finished.", sum(map(is_finished, jobs)), len(jobs))
    if threads is None and at_once > 1 and "OMP_NUM_THREADS" not in os.environ:
        import joblib

        threads = max(1, joblib.cpu_count() // at_once)
    pool = ThreadPoolExecutor(at_once)
    try:
        list(pool.map(lambda job: _train(job, launcher or [sys.executable], threads), waiting))
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C reaches the runs under way, which write a checkpoint


def _train(job: Job, launcher: Sequence[str], threads: int | None) -> None:
    flags = [f"--{key}={_as_flag(value)}" for key, value in job.given.items()]
    # Or a trainer.py in the working directory would be taken for this package.
    environment = os.environ | {"PYTHONSAFEPATH": "1"} | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    log = job.folder.with_suffix(".log")
    _log.info("%s: training, with its log in %s", job.title, log)
    with explaining_failure(log):
        log.parent.mkdir(parents=True, exist_ok=True)
        stream = log.open("wb")
    with stream:
        command = [*launcher, "-m", "trainer.main", *flags]
        subprocess.run(command, env=environment, stdout=stream, stderr=subprocess.STDOUT, check=False)
    if not is_finished(job):
        lines = log.read_text(errors="replace").splitlines() or [""]
        cause = next((line for line in lines if line.startswith("error: ")), lines[-1])
        _log.warning("%s did not finish: %s", job.title, cause.removeprefix("error: "))


def _as_flag(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
