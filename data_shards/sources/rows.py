"""A table's cells, kept by column in about as much memory as the file takes on disk."""

from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, compress, islice
from typing import Any

import numpy as np

Row = tuple[int, list[str]]
"""A line number and the cells that start on that line."""

# A string for each cell costs some 60 bytes, so a block of cells is one string. The text reader lets no NUL through.
_BETWEEN_CELLS = "\0"
_CELLS_AT_ONCE = 2**16
_ROWS_AT_ONCE = 4096
_FEW_VALUES = 100
_MANY_VALUES = 5000
_TURNS = 16


class Column(Collection[str]):
    """Cells from top to bottom."""

    def __init__(self) -> None:
        self._blocks: list[str] = []
        self._length = 0
        self._counts: Counter[str] | None = None

    def add(self, cells: Sequence[str]) -> None:
        self._blocks.append(_BETWEEN_CELLS.join(cells))
        self._length += len(cells)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(block.split(_BETWEEN_CELLS) for block in self._blocks)

    def __contains__(self, cell: object) -> bool:
        return any(cell == own for own in self)

    def counts(self) -> Counter[str]:
        """How often each value occurs. A column of thousands of values is judged by blocks from all over it."""
        if self._counts is not None:
            return self._counts
        counts: Counter[str] = Counter()
        for start in range(_TURNS):
            for block in self._blocks[start::_TURNS] if len(counts) <= _MANY_VALUES else ():
                counts.update(block.split(_BETWEEN_CELLS))
        if len(counts) <= _FEW_VALUES:
            self._counts = counts
        return counts

    def spread(self, count: int) -> list[str]:
        """About so many cells, evenly from top to bottom."""
        return list(islice(self, 0, None, max(1, len(self) // count)))

    def where(self, kept: Sequence[bool]) -> "Column":
        column, cells = Column(), compress(self, kept)
        while block := list(islice(cells, _ROWS_AT_ONCE)):
            column.add(block)
        return column


class Rows(Sequence[Row]):
    """Equally wide rows. Go through them in order, or by column: finding one by its number is slow."""

    def __init__(self, lines: Sequence[int], columns: Sequence[Column]) -> None:
        self.lines, self.columns = lines, columns

    @staticmethod
    def of(rows: Iterable[Row], width: int) -> "Rows":
        lines, columns, remaining = array("q"), [Column() for _ in range(width)], iter(rows)
        while block := list(islice(remaining, min(_ROWS_AT_ONCE, 1 + _CELLS_AT_ONCE // max(1, width)))):
            lines.extend(line for line, _ in block)
            for column, cells in zip(columns, zip(*(cells for _, cells in block), strict=True), strict=True):
                column.add(cells)
        return Rows(lines, columns)

    def __len__(self) -> int:
        return len(self.lines)

    def __iter__(self) -> Iterator[Row]:
        return zip(self.lines, map(list, zip(*self.columns, strict=True)), strict=True)

    def __getitem__(self, index: Any) -> Any:
        wanted = range(len(self))[index]
        if isinstance(wanted, int):
            return next(islice(self, wanted, None))
        return list(islice(self, wanted.start, wanted.stop, wanted.step))

    def where(self, mask: np.ndarray) -> "Rows":
        kept = mask.tolist()
        return Rows(array("q", compress(self.lines, kept)), [column.where(kept) for column in self.columns])
