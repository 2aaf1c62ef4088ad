"""A run's data sets. All are read before any is packed, so that a mistake in the last costs no waiting."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from data_shards import Conversion, DataError, ImageSet, Layout, UnmatchedTableError
from data_shards.errors import UndecidedClassesError
from data_shards.opening import open_sources, with_table
from data_shards.reading import check_layout, read_ahead, resolve_all
from data_shards.sources.concept_table import read_concept_table
from data_shards.sources.listing import Source
from trainer.config import Data
from trainer.data.phrases import read_phrases
from trainer.errors import InputError

_log = logging.getLogger(__name__)
_SETTINGS = ("source", "target", "labelled", "validation", "test")


def check_paths(data: Data) -> None:
    """Find every missing path before anything is packed."""
    for setting in _given(data):
        _resolve(data, setting, Layout.of(data))
    _concept_table(data)


def concept_phrases(data: Data) -> dict[int, str]:
    """By line number."""
    file = _file(data, "concept_words")
    return read_phrases(file, "data.concept_words") if file else {}


class Inputs:
    def __init__(self, data: Data) -> None:
        self.data, self._layout = data, Layout.of(data)
        with _blaming("levels"):
            self.conversion = Conversion(data.bands, data.levels)  # type: ignore[arg-type]
        found = {setting: _resolve(data, setting, self._layout) for setting in _given(data)}
        table = _concept_table(data)
        try:
            check_layout(self._layout, [source for sources in found.values() for source in sources], table)
        except DataError as error:
            raise InputError(str(error)) from error
        self._sources = {setting: self._read(setting, sources) for setting, sources in found.items()}
        with _blaming("concepts"):
            self._table = read_concept_table(table, self._layout) if table else None

    def open(self, setting: str, conversion: Conversion, class_names: Sequence[str] = ()) -> ImageSet:
        """One set, packed if need be. Only the source gets the concept table here."""
        sources = self._sources.pop(setting)
        if (layout := self._layout.knowing(class_names)) != self._layout:
            sources = self._read(setting, _resolve(self.data, setting, layout))
        with _blaming(setting):
            table = self._table if setting == "source" else None
            return open_sources(sources, table, self.data.skip_broken, conversion)

    def with_source_table(self, images: ImageSet, setting: str, source: ImageSet) -> ImageSet:
        """The source's concept table also scores other domains, if it covers them."""
        with _blaming(setting):
            try:
                return with_table(images, self._table, source or None) if self._table else images
            except UnmatchedTableError:
                _log.info(
                    "%s does not cover data.%s, so those images have no concept labels.", self.data.concepts, setting
                )
                return images

    def _read(self, setting: str, sources: list[Source]) -> list[Source]:
        data = self.data
        draws_shots = data.shots and not data.labelled
        uses_labels = setting != "target" or draws_shots or data.development or data.absent_classes or data.skew > 1
        with _blaming(setting):
            try:
                return list(map(read_ahead, sources))
            except UndecidedClassesError:
                if uses_labels:
                    raise
            _log.info("data.target: its classes are unclear, and this run needs none, so it is read as unlabelled.")
            return list(map(read_ahead, _resolve(data, setting, replace(self._layout, label_column=()))))


def _given(data: Data) -> list[str]:
    return [setting for setting in _SETTINGS if getattr(data, setting)]


def _resolve(data: Data, setting: str, layout: Layout) -> list[Source]:
    with _blaming(setting):
        return resolve_all(getattr(data, setting), Path(data.root), layout)


@contextlib.contextmanager
def _blaming(setting: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise InputError(f"data.{setting}: {error}") from error


def _concept_table(data: Data) -> Path | None:
    return _file(data, "concepts")


def _file(data: Data, setting: str) -> Path | None:
    if getattr(data, setting) is None:
        return None
    given = Path(getattr(data, setting)).expanduser()
    for path in (Path(data.root).expanduser() / given, given):
        if path.is_file():
            return path
    raise InputError(f"data.{setting}: there is no file {given}. Check the path.")
