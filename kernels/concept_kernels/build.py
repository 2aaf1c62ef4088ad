"""Builds native libraries into a cache that many processes and unlike machines may share.

An entry's folder is named after all that went into the build. Its library appears by an atomic rename and is named
after its own checksum, so nothing unfinished or damaged is ever loaded. The lock only saves duplicate work.
"""

import atexit
import hashlib
import logging
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from concept_kernels.targets import SOURCES, BuildError, Target, platform_description

BUILD_TIMEOUT_SECONDS = 600
logger = logging.getLogger("concept_kernels")


@cache
def load(target: Target) -> Any:
    """The target's namespace under `torch.ops`, built first if need be."""
    library = build(target)
    try:
        torch.ops.load_library(str(library))
    except OSError:
        # Built on a machine with a newer C++ runtime, or cached where nothing may be executed.
        try:
            torch.ops.load_library(str(_compile(target, _private_folder())))
        except OSError as error:
            raise BuildError(f"the library does not load: {error.__cause__ or error}") from error
    return getattr(torch.ops, target.namespace)


def build(target: Target) -> Path:
    """The path of the target's library."""
    try:
        folder = cache_root() / f"{target.name}-{_fingerprint(target)}"
        if library := _intact_library(folder):
            return library
        folder.mkdir(parents=True, exist_ok=True)
        with _lock(folder / "lock"):
            return _intact_library(folder) or _compile(target, folder)
    except OSError as error:
        logger.warning("Building in a temporary folder; set CONCEPT_KERNELS_CACHE to a writable one (%s)", error)
        return _compile(target, _private_folder())


def cache_root() -> Path:
    if chosen := os.environ.get("CONCEPT_KERNELS_CACHE"):
        return Path(chosen).expanduser().absolute()
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "concept_kernels"
    except RuntimeError as error:  # as in a container whose user has no account
        raise FileNotFoundError("there is no home folder") from error


def _fingerprint(target: Target) -> str:
    sources = sorted(path for path in SOURCES.rglob("*") if path.suffix in (".h", ".cuh"))
    description = f"{target.flags} {platform_description()}".encode()
    return _checksum(b"\0".join([description, *(path.read_bytes() for path in [target.source, *sources])]))


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _intact_library(folder: Path) -> Path | None:
    return next((path for path in sorted(folder.glob("*.so")) if path.stem == _checksum(path.read_bytes())), None)


def _private_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="concept_kernels-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@contextmanager
def _lock(path: Path) -> Iterator[None]:
    """A lock that the system lifts when its holder dies. Goes on without it if it is unsupported or never comes."""
    deadline = time.monotonic() + BUILD_TIMEOUT_SECONDS
    with path.open("a") as file:
        with suppress(ImportError, OSError):
            import fcntl

            while time.monotonic() < deadline:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    time.sleep(0.1)
        yield


def _compile(target: Target, folder: Path) -> Path:
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder) as workspace:
        output = Path(workspace) / "library"
        command = target.command(output)
        logger.info("Compiling the %s kernels into %s; this happens once", target.name, folder)
        try:
            result = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=BUILD_TIMEOUT_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise BuildError(f"{command[0]} did not run to its end: {error}") from error
        if result.returncode != 0 or not output.exists():
            raise BuildError(f"{command[0]} failed with status {result.returncode}:\n{result.stderr[:2000]}")
        return output.replace(folder / f"{_checksum(output.read_bytes())}.so")
