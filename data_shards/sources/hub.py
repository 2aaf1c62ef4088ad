"""Names on the Hugging Face Hub, written `hf:OWNER/NAME[@REVISION][:SPLIT]`, and their files.

The prefix is required, so that a mistyped path never fetches a stranger's files.
"""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from data_shards.errors import DataError

_NAME = re.compile(r"hf:/*(?:datasets/)?(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^:]+))?(?::(?P<part>.+))?")
_TABLES = ("metadata.*", "labels.*", "_classes.*")


def is_hub_name(spec: str) -> bool:
    return spec.startswith("hf:")


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str | None
    part: str | None

    @staticmethod
    def of(spec: str) -> "HubName":
        if not (found := _NAME.fullmatch(spec)):
            raise DataError(f"{spec} is not a name on the Hugging Face Hub. Write hf:OWNER/NAME.")
        return HubName(**found.groupdict())

    def fetch(self, kind: str, patterns: list[str] | None) -> Path:
        """The folder in Hugging Face's cache. Without a network, what is there already."""
        from huggingface_hub import snapshot_download

        with explaining_failure(f"hf:{self.repo} could not be fetched"):
            return Path(
                str(snapshot_download(self.repo, repo_type=kind, revision=self.revision, allow_patterns=patterns))
            )

    def file_names(self) -> list[str]:
        """Of a data set. None are known without a network."""
        from huggingface_hub import HfApi

        with suppress(Exception):  # `fetch` then uses the cache, or says what is wrong
            return HfApi().list_repo_files(self.repo, repo_type="dataset", revision=self.revision)
        return []


def patterns_of(split: str | None) -> list[str]:
    """The files that have the split in their path, and the tables that may label them."""
    return [f"*{glob.escape(split).replace('/', '*')}*", *_TABLES] if split else ["*"]


@contextmanager
def explaining_failure(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client lets its HTTP library's errors out
        cause = " ".join(str(error).split())[:300]
        raise DataError(
            f"{what} ({cause}). Check the name and the connection. For a private one, run `hf auth login` first."
        ) from error
