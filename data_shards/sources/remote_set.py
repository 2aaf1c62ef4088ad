"""Brings the cache's copy of a packed set into line with the set at its address."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from data_shards.manifest import DAMAGE_MARK, MANIFEST_FILE, SAMPLES_FILE, Manifest
from data_shards.storage import checksum, unwritable


def fetch_set(folder: Path, fetch: Callable[[str, Path, str | None], Path]) -> None:
    """Fetches the files that are missing or damaged. `fetch` takes a name, where to put it, and its SHA-256."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # A folder of this process's own, since another node may be fetching the same set.
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as own:
            fetched = fetch(MANIFEST_FILE, Path(own, MANIFEST_FILE), None)
            for name, sha256 in _checksums(fetched).items():
                if (folder / name).exists() and checksum(folder / name) != sha256:
                    (folder / name).unlink(missing_ok=True)
                fetch(name, folder / name, sha256)
            fetched.replace(folder / MANIFEST_FILE)
        (folder / DAMAGE_MARK).unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(folder, error) from None


def _checksums(manifest_file: Path) -> dict[str, str]:
    manifest = Manifest.parse(manifest_file)
    checksums = {SAMPLES_FILE: manifest.samples_sha256}
    for shard in manifest.shards:
        checksums |= {shard.file: shard.sha256, Path(shard.file).with_suffix(".idx").name: shard.index_sha256}
    return checksums
