"""Lets one rank of a job look at a set's millions of files, and the others take its word.

Data is opened before the ranks meet, so they speak through the cache. A rank that hears nothing looks for itself.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from data_shards.storage import cache_folder, locked, written_atomically

_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "SLURM_JOB_ID")


@contextmanager
def one_rank_first(subject: str) -> Iterator[None]:
    """The first rank to come runs the block alone. The others wait for it, and then run it together."""
    if _job() is not None:
        with locked(_note(subject).with_suffix(".lock")):
            if heard_from_other_rank(subject) is None:
                yield
                tell_other_ranks(subject, "done")
                return
    yield


def tell_other_ranks(subject: str, word: str) -> None:
    if job := _job():
        with suppress(OSError):
            _note(subject).parent.mkdir(parents=True, exist_ok=True)
            with written_atomically(_note(subject)) as file:
                file.write(json.dumps([job, os.environ.get("RANK"), time.time(), word]).encode())


def heard_from_other_rank(subject: str) -> str | None:
    """Only what another rank of this job said after this process began. An earlier launch saw earlier files."""
    if job := _job():
        with suppress(OSError, ValueError, TypeError):
            its_job, rank, when, word = json.loads(_note(subject).read_bytes())
            if its_job == job and rank != os.environ.get("RANK") and when > _start_of_process():
                return word
    return None


def _start_of_process() -> float:
    # The system's boot time, from which psutil counts, is cut to a whole second.
    return psutil.Process().create_time() + 1


def _job() -> list[str | None] | None:
    return [os.environ.get(name) for name in _JOB_VARIABLES] if os.environ.get("WORLD_SIZE", "1") != "1" else None


def _note(subject: str) -> Path:
    return cache_folder() / "ranks" / hashlib.sha256(os.fsencode(subject)).hexdigest()[:20]
