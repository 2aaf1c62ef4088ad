"""Images written out of a packed set, which must still count as the images that they were copied from.

Packing re-encodes some images, so a copy's bytes may differ from its original's. A hidden file among the copies
leads from the one hash to the other; a copy that is edited later no longer matches, and counts as a new image.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from data_shards.errors import DataError

ORIGINALS_FILE = ".originals.json"


def folder_of_copies(table: Path) -> Path:
    return table.with_name(f"{table.stem}_images")


def content_id(data: bytes) -> int:
    """What packing calls the file with these bytes."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def originals_as_text(originals: Mapping[int, int]) -> str:
    return json.dumps({f"{copy:016x}": f"{original:016x}" for copy, original in sorted(originals.items())}, indent=1)


def read_originals(folder: Path) -> dict[int, int]:
    """From each copy's content id to its original's. Empty for any other folder."""
    file = folder / ORIGINALS_FILE
    if not file.is_file():
        return {}
    try:
        return {int(copy, 16): int(original, 16) % 2**64 for copy, original in json.loads(file.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError, RecursionError):
        raise DataError(f"{file} is damaged. Delete it; the copies beside it then count as new images.") from None
