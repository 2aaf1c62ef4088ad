"""Which images and labels a run has seen, so that scores and audits can leave them out.

A hash tells for certain whether an image trained the model. So they lie in the run's folder, and not in `model/`.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from trainer.errors import InputError
from trainer.plumbing.files import json_digest, written

HASHES = "image_hashes.safetensors"
FORMAT_VERSION = 1


def write_hashes(run_dir: Path, fingerprints: Mapping[str, str], hashes: dict[str, np.ndarray]) -> None:
    with written(run_dir / HASHES) as stream:
        stream.write(save(hashes, {"format": _stamp(fingerprints)}))


def read_hashes(run_dir: Path, fingerprints: Mapping[str, str]) -> dict[str, np.ndarray]:
    """uint64 content hashes, by set. There are none unless the file is of a run on this data."""
    try:
        with safe_open(run_dir / HASHES, "np") as stored:
            if stored.metadata() != {"format": _stamp(fingerprints)}:
                return {}
            return {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118 - it is no dict
    except FileNotFoundError:
        return {}
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{run_dir / HASHES} cannot be read ({error}). Run the training command again to restore it."
        ) from error


def _stamp(fingerprints: Mapping[str, str]) -> str:
    return f"conceptshift-image-hashes {FORMAT_VERSION} {json_digest(fingerprints)}"
