"""Fetching a file over HTTP: once, with retries, and never half of it."""

import filecmp
import http.client
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from email.utils import parsedate
from pathlib import Path
from urllib.parse import urlsplit

from data_shards.errors import DataError, log
from data_shards.progress import progress
from data_shards.storage import checksum, locked, make_once, unwritable, written_atomically

RETRY_WAITS = (0.5, 2.0, 5.0)
_TIMEOUT_SECONDS = 30
_ASKING_SECONDS = 10
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)


class _TransferError(Exception):
    """A failure that another attempt may not meet."""


class UnreachableError(DataError):
    """No server answered. One that says "not found" has answered."""


def shown(url: str) -> str:
    """An address without the password or token that it may carry."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def download(url: str, path: Path, digest: tuple[str, str] | None = None) -> Path:
    """Fetches `url` to `path`, unless that exists. `digest` is an algorithm's name and the value to expect."""
    make_once(path, Path.is_file, lambda: _fetch_with_retries(url, path, digest))
    return path


def download_if_changed(urls: Sequence[str], paths: Sequence[Path]) -> None:
    """Brings each path into line with its address. If no server answers, the copies that are there serve."""
    for url, path in zip(urls, paths, strict=True):
        note, new = path.with_name(f".{path.name}.version"), path.with_name(f".{path.name}.new")
        with locked(path.with_name(f".{path.name}.lock")):
            try:
                if path.is_file() and (now := ask_version(url)) and note.is_file() and note.read_text() == now:
                    continue
            except UnreachableError as error:
                if not all(map(Path.is_file, paths)):
                    raise
                return warn_of_unchecked(url, error)
            version = _fetch_with_retries(url, new if path.is_file() else path, None)
            with suppress(FileNotFoundError):  # an unchanged file keeps its times, and so its packed copy
                new.unlink() if filecmp.cmp(new, path, shallow=False) else new.replace(path)
            with written_atomically(note) as file:
                file.write(version.encode())


def ask_version(url: str) -> str:
    """What changes whenever the file at an address does; empty if the server tells nothing of the kind."""
    try:
        with urllib.request.urlopen(url, timeout=_ASKING_SECONDS) as response:  # signed addresses allow no HEAD
            return _version(response)
    except urllib.error.HTTPError as error:
        error.close()
        kind = UnreachableError if error.code in _WORTH_RETRYING else DataError
        raise kind(f"Cannot download {shown(url)}: HTTP {error.code}. Check the address.") from None
    except (OSError, http.client.HTTPException) as error:
        raise UnreachableError(f"Cannot reach {shown(url)}: {getattr(error, 'reason', error)}.") from None


def warn_of_unchecked(url: str, error: UnreachableError) -> None:
    log.warning("%s The copy that was last downloaded from %s is used.", error, shown(url))


def _version(response: http.client.HTTPResponse) -> str:
    changed, now = (parsedate(response.headers.get(name)) for name in ("Last-Modified", "Date"))
    # Dates have whole seconds, so that of a file just written may also be that of the next.
    is_telling = changed < now if changed and now else "ETag" in response.headers
    return ascii([response.headers.get(name) for name in ("ETag", "Last-Modified", "Content-Length")]) * is_telling


def _fetch_with_retries(url: str, path: Path, digest: tuple[str, str] | None) -> str:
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
    raise AssertionError("the last attempt returns or raises")


def _fetch(url: str, path: Path, digest: tuple[str, str] | None) -> str:
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, written_atomically(path) as file:
        promised = response.length
        with progress(f"bytes of {path.name}", promised) as advance:
            while chunk := _read(response):
                advance(file.write(chunk))
        file.flush()
        if promised is not None and file.tell() != promised:
            raise _TransferError(f"the connection closed after {file.tell():,} of {promised:,} bytes")
        if digest and checksum(Path(file.name), digest[0]) != digest[1]:
            raise _TransferError("the file does not match its checksum")
        return _version(response)


def _read(response: http.client.HTTPResponse) -> bytes:
    try:
        return response.read(2**20)
    except OSError as error:  # such as a TLS error, which must not pass for a full disk
        raise _TransferError(error) from None
