"""A user's file of phrases, one a line."""

from pathlib import Path

from data_shards import DataError
from data_shards.names import loose, tidy
from data_shards.sources.headings import heading
from data_shards.sources.text import numbered_lines
from trainer.errors import InputError

MOST_PHRASES, MOST_BYTES = 1000, 2**20


def read_phrases(file: Path, setting: str, most: int = MOST_PHRASES) -> dict[int, str]:
    """By line number. Blank lines and those that begin with "# " are passed over."""
    if not file.is_file():
        raise InputError(f"{setting}: there is no file {file}. Check the path.")
    too_many = f"{setting}: {file} is over the limit of {most:,} phrases or 1 MiB. Keep those that matter most."
    if file.stat().st_size > MOST_BYTES:
        raise InputError(too_many)
    try:
        phrases = {number: tidy(line).replace("\xa0", " ") for number, line in numbered_lines(file)}
    except DataError as error:
        raise InputError(f"{setting}: {error}") from error
    if not phrases:
        raise InputError(f'{setting}: {file} holds no phrase. Write one a line, such as "has wheels".')
    if len(phrases) > most:
        raise InputError(too_many)
    first: dict[str, int] = {}
    for number, phrase in phrases.items():
        if not heading(phrase):
            raise InputError(f"{setting}: {file}, line {number}: {phrase[:80]!r} holds no word. Remove it.")
        if (earlier := first.setdefault(loose(phrase), number)) != number:
            raise InputError(f"{setting}: {file}, line {number}: {phrase[:80]!r} repeats line {earlier}. Remove one.")
    return phrases
