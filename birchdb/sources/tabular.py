"""What every format with columns shares: judging the columns, and making batches of chunks."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from birchdb.arrays import Floats
from birchdb.errors import SourceError
from birchdb.limits import MAX_FEATURES
from birchdb.sources.columns import is_identifier_name, listing
from birchdb.sources.interface import Batch, Column, Selection
from birchdb.sources.numerals import NumberStyle
from birchdb.sources.read_options import ReadOptions
from birchdb.sources.values import (
    BadValueError,
    Raw,
    Tally,
    to_baskets,
    to_categories,
    to_keys,
    to_numbers,
    to_vectors,
)

BASKET_COLUMN = "items"
MAX_COLUMNS = 4 * MAX_FEATURES  # Most of a wide file may go unused.

_VALUES_PER_CHUNK = 2**19
_SAMPLED_VALUES = 10_000
_ENOUGH_VALUES = 20
_NUMERIC = ("integer", "number")
_TOTAL_LABEL = re.compile(r"\W*((grand|sub) ?)?(totals?|totale|totaal|sum|summe|gesamt)\W*", re.I)


@dataclass(frozen=True)
class Wanted:
    """The columns to read, by position."""

    # Wanted only as numbers, so a reader may parse them itself.
    numbers: Sequence[int] = ()
    style: NumberStyle | None = None
    # Wanted as they are written.
    verbatim: Sequence[int] = ()
    # Only to judge the columns, which the first rows usually settle.
    is_sample: bool = False

    @property
    def positions(self) -> list[int]:
        return [*self.numbers, *self.verbatim]


@dataclass(frozen=True)
class Chunk:
    n_rows: int
    columns: Mapping[int, Raw]
    lines: Sequence[int] | None = None  # Each row's line in the file, where known.
    last_row: Sequence[Any] = ()  # Given by formats that people add totals to.


def rows_per_chunk(n_values: int) -> int:
    return max(1, min(2**16, _VALUES_PER_CHUNK // max(1, n_values)))


class TabularSource(ABC):
    """A reader gives `_names` and `_chunks`, and `_declared` if its format has types."""

    is_named = True
    _line_word = "line"
    _has_semicolons = False

    def __init__(self, options: ReadOptions, name: str) -> None:
        self.name = name
        self._options = options

    @property
    @abstractmethod
    def _names(self) -> Sequence[str]: ...

    @abstractmethod
    def _chunks(self, request: Wanted) -> Iterator[Chunk]: ...

    def _declared(self, position: int) -> Column | None:
        """The column, if its type settles what it is."""
        return None

    def _role(self, position: int) -> str | None:
        return None

    def columns(self) -> list[Column]:
        if self._options.baskets:
            return [
                Column(name, "text", role=None if name == BASKET_COLUMN else "not the baskets")
                for name in self._positions
            ]
        return list(self._columns)

    def batches(self, selection: Selection) -> Iterator[Batch]:
        features = [self._position(name) for name in selection.features]
        keys = [self._position(name) for name in selection.keys]
        weight = [] if selection.weight is None else [self._position(selection.weight)]
        as_text = selection.categorical or self._options.baskets
        numeric = weight if as_text else features + weight
        verbatim = dict.fromkeys(keys + features if as_text else keys)
        style = self._style(numeric)
        numbers = [position for position in dict.fromkeys(numeric) if position not in verbatim]
        request = Wanted(numbers, style, list(verbatim))
        to_text = to_baskets if self._options.baskets else to_categories
        totals = _TotalsGuard(self, request, numeric)
        for rows in self._numbered(request):
            if as_text:
                values = np.empty((rows.chunk.n_rows, len(features)), dtype=object)
                for place, position in enumerate(features):
                    values[:, place] = rows.convert(position, to_text)
            else:
                values = rows.matrix(features)
            totals.check(rows)
            weights = rows.matrix(weight)[:, 0] if weight else None
            yield Batch(values, [rows.convert(key, to_keys) for key in keys], weights)

    def _numbered(self, request: Wanted) -> Iterator[_Rows]:
        assert request.style is not None
        before = 0
        for chunk in self._chunks(request):
            if chunk.n_rows:
                yield _Rows(self, chunk, before, request.style)
                before += chunk.n_rows

    @cached_property
    def _columns(self) -> list[Column]:
        columns = []
        for position, name in enumerate(self._names):
            column = self._declared(position)
            if position in self._tallies:
                column = self._tallies[position].column(name)
            assert column is not None
            columns.append(replace(column, role=self._role(position)))
        return columns

    @cached_property
    def _tallies(self) -> dict[int, Tally]:
        """Reads on for as long as some column has shown too few values to judge it by."""
        if len(self._names) > MAX_COLUMNS:
            raise SourceError(too_many_columns(self.name))
        tallies = {p: Tally() for p in range(len(self._names)) if self._needs_sample(p)}
        if not tallies:
            return tallies
        pending = list(tallies)
        most = max(_ENOUGH_VALUES, _SAMPLED_VALUES // len(tallies))
        for chunk in self._chunks(Wanted(verbatim=pending, is_sample=True)):
            for position in pending:
                tallies[position].add(chunk.columns[position], most)
            # In place, so that the reader stops preparing the settled columns.
            pending[:] = [p for p in pending if tallies[p].kinds.total() < _ENOUGH_VALUES]
            if not pending:
                break
        return tallies

    def _needs_sample(self, position: int) -> bool:
        column = self._declared(position)
        # One null makes pandas store identifiers as floats.
        return column is None or (column.kind == "number" and is_identifier_name(column.name))

    @cached_property
    def _positions(self) -> dict[str, int]:
        place = self._basket_position() if self._options.baskets else None
        return {BASKET_COLUMN if p == place else name: p for p, name in enumerate(self._names)}

    def _position(self, name: str) -> int:
        if name not in self._positions:
            raise SourceError(f"{self.name} has no column {listing([name])}")
        return self._positions[name]

    def _basket_position(self) -> int:
        if BASKET_COLUMN in self._names:
            return self._names.index(BASKET_COLUMN)
        lists = [p for p, tally in self._tallies.items() if tally.kinds["list"] or tally.widths]
        if len(lists) != 1:
            raise SourceError(
                f"--baskets needs one column of lists, or one named {BASKET_COLUMN!r}, "
                f"and {self.name} has {listing([self._names[p] for p in lists]) or 'none'}"
            )
        return lists[0]

    def _style(self, positions: Sequence[int]) -> NumberStyle:
        """By the columns being read; if they give no clue, by all the numeric ones."""
        clues: Counter[str] = Counter()
        for group in (positions, range(len(self._names))) if positions else ():
            for position in group:
                if position in self._tallies and self._columns[position].kind in _NUMERIC:
                    clues.update(self._tallies[position].clues)
            if clues:
                break
        return NumberStyle.settle(self._options.decimal, clues, semicolons=self._has_semicolons)


def too_many_columns(name: str) -> str:
    return (
        f"{name} has more than {MAX_COLUMNS:,} columns; the limit on features is {MAX_FEATURES:,}"
    )


@dataclass(frozen=True)
class _Rows:
    """A chunk that knows its place in the source."""

    source: TabularSource
    chunk: Chunk
    before: int
    style: NumberStyle

    def place(self, row: int) -> str:
        lines = self.chunk.lines
        line = "" if lines is None else f" ({self.source._line_word} {lines[row]:,})"
        return f"{self.source.name}, row {self.before + row + 1:,}{line}"

    def convert(self, position: int, convert: Callable[[Raw], Raw]) -> Raw:
        try:
            return convert(self.chunk.columns[position])
        except BadValueError as error:
            column = listing([self.source._names[position]])
            is_first = self.before + error.position == 0 and self.chunk.lines is not None
            hint = "; if this row is part of the header, see --skip-rows" if is_first else ""
            raise SourceError(
                f"{self.place(error.position)}, column {column}: {error}{hint}"
            ) from None

    def matrix(self, positions: Sequence[int]) -> Floats:
        widths = [self.source._columns[position].width for position in positions]
        matrix = np.empty((self.chunk.n_rows, sum(widths)))
        start = 0
        for position, width in zip(positions, widths, strict=True):
            matrix[:, start : start + width] = self._numbers(position).reshape(-1, width)
            start += width
        return matrix

    def _numbers(self, position: int) -> Raw:
        column = self.source._columns[position]
        if column.kind == "vector":
            return self.convert(position, lambda raw: to_vectors(raw, column.width))
        flags = column.kind == "other" and (
            position not in self.source._tallies or self.source._tallies[position].is_flags
        )
        return self.convert(position, lambda raw: to_numbers(raw, self.style, flags=flags))


@dataclass
class _TotalsGuard:
    """Refuses a last row that is labelled as a total and holds the sums of the others."""

    source: TabularSource
    request: Wanted
    positions: Sequence[int]

    def check(self, rows: _Rows) -> None:
        texts = (value for value in rows.chunk.last_row if isinstance(value, str))
        if not self.positions or not any(map(_TOTAL_LABEL.fullmatch, texts)):
            return
        if self.source._options.start:
            raise SourceError(f"a totals row can be told only from all of {self.source.name}")
        n_rows, sums = self._sums
        last = rows.matrix(self.positions)[-1]
        is_sum = np.isclose(2 * last, sums, rtol=1e-4, atol=0) & (last != 0)
        if rows.before + rows.chunk.n_rows == n_rows and is_sum.any():
            raise SourceError(
                f"{rows.place(rows.chunk.n_rows - 1)} is a totals row, which would be "
                "clustered as if it were data; delete it"
            )

    @cached_property
    def _sums(self) -> tuple[int, Any]:
        n_rows, sums = 0, 0.0
        for rows in self.source._numbered(self.request):
            n_rows += rows.chunk.n_rows
            sums += np.nansum(rows.matrix(self.positions), axis=0)
        return n_rows, sums
