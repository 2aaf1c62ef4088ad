"""Fetching a file over HTTP: once, with retries, and never half of it."""

import http.client
import time
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

from tqdm import tqdm

from data_shards.errors import DataError, log
from data_shards.storage import checksum, make_once, unwritable, written_atomically

RETRY_WAITS = (0.5, 2.0, 5.0)
_TIMEOUT_SECONDS = 30
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)


class _TransferError(Exception):
    """A failure that another attempt may not meet."""


def shown(url: str) -> str:
    """An address without the password or token that it may carry."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def download(url: str, path: Path, digest: tuple[str, str] | None = None) -> Path:
    """Fetches `url` to `path`, unless that exists. `digest` is an algorithm's name and the value to expect."""
    make_once(path, Path.is_file, lambda: _fetch_with_retries(url, path, digest))
    return path


def _fetch_with_retries(url: str, path: Path, digest: tuple[str, str] | None) -> None:
    log.info("Downloading %s to %s", shown(url), path)
    for wait in (*RETRY_WAITS, None):
        try:
            return _fetch(url, path, digest)
        except urllib.error.HTTPError as error:
            cause, wait = f"HTTP {error.code}", wait if error.code in _WORTH_RETRYING else None
            error.close()
        except (ValueError, http.client.InvalidURL):
            cause, wait = "not a valid address", None
        except (
            urllib.error.URLError,
            http.client.HTTPException,
            ConnectionError,
            TimeoutError,
            _TransferError,
        ) as error:
            cause = str(getattr(error, "reason", error))
        except OSError as error:
            raise unwritable(path, error) from None
        if wait is None:
            raise DataError(f"Cannot download {shown(url)}: {cause}. Check the address, or put the file at {path}.")
        log.warning("Downloading %s failed (%s); trying again", shown(url), cause)
        time.sleep(wait)


def _fetch(url: str, path: Path, digest: tuple[str, str] | None) -> None:
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, written_atomically(path) as file:
        promised = response.length
        with tqdm(desc=path.name, total=promised, unit="B", unit_scale=True, leave=False, delay=1, disable=None) as bar:
            while chunk := _read(response):
                bar.update(file.write(chunk))
        file.flush()
        if promised is not None and file.tell() != promised:
            raise _TransferError(f"the connection closed after {file.tell():,} of {promised:,} bytes")
        if digest and checksum(Path(file.name), digest[0]) != digest[1]:
            raise _TransferError("the file does not match its checksum")


def _read(response: http.client.HTTPResponse) -> bytes:
    try:
        return response.read(2**20)
    except OSError as error:  # such as a TLS error, which must not pass for a full disk
        raise _TransferError(error) from None
