"""Keeps the cache's copy of a packed set in line with the set at its address."""

import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from data_shards.damage import is_sound
from data_shards.manifest import DAMAGE_MARK, MANIFEST_FILE, SAMPLES_FILE, Manifest
from data_shards.sources.download import UnreachableError, ask_version, download, warn_of_unchecked
from data_shards.storage import checksum, copy_of, make_once, other_copies, remove_other_copies, unwritable


def fetch_set(url: str) -> Path:
    """The folder of the set as the server has it now, or of the last copy if no server answers."""
    parts, any_copy = urlsplit(url), copy_of("downloads", url, "")

    def address(name: str) -> str:
        return parts._replace(path=f"{parts.path.removesuffix(MANIFEST_FILE).rstrip('/')}/{name}").geturl()

    if copies := [copy / MANIFEST_FILE for copy in other_copies(any_copy) if (copy / MANIFEST_FILE).is_file()]:
        try:
            ask_version(address(MANIFEST_FILE))
        except UnreachableError as error:
            warn_of_unchecked(url, error)
            return max(copies, key=lambda manifest: manifest.stat().st_mtime_ns).parent
    try:
        any_copy.parent.mkdir(parents=True, exist_ok=True)
        # A folder of this process's own, since another node may be fetching the same set.
        with tempfile.TemporaryDirectory(prefix=".", dir=any_copy.parent) as own:
            manifest = download(address(MANIFEST_FILE), Path(own, MANIFEST_FILE))
            folder = copy_of("downloads", url, checksum(manifest))

            def fetch_missing_and_damaged() -> None:
                for name, sha256 in _checksums(manifest).items():
                    if (folder / name).exists() and checksum(folder / name) != sha256:
                        (folder / name).unlink(missing_ok=True)
                    download(address(name), folder / name, ("sha256", sha256))
                manifest.replace(folder / MANIFEST_FILE)
                (folder / DAMAGE_MARK).unlink(missing_ok=True)

            make_once(folder, is_sound, fetch_missing_and_damaged)
    except OSError as error:
        raise unwritable(any_copy.parent, error) from None
    remove_other_copies(folder)
    return folder


def _checksums(manifest_file: Path) -> dict[str, str]:
    manifest = Manifest.parse(manifest_file)
    checksums = {SAMPLES_FILE: manifest.samples_sha256}
    for shard in manifest.shards:
        checksums |= {shard.file: shard.sha256, Path(shard.file).with_suffix(".idx").name: shard.index_sha256}
    return checksums
