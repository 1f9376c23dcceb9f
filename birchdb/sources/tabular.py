"""What every source shares: judging its columns, and making batches of its chunks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from birchdb.arrays import Floats
from birchdb.errors import SourceError
from birchdb.limits import MAX_FEATURES
from birchdb.sources import identifiers, times, values
from birchdb.sources.columns import listing
from birchdb.sources.conversion import Blame, Conversion, Step, side_by_side
from birchdb.sources.interface import Batch, Column, Selection
from birchdb.sources.numerals import MissingWords, NumberStyle
from birchdb.sources.raw import Raw
from birchdb.sources.read_options import ReadOptions
from birchdb.sources.tally import Tally
from birchdb.sources.totals import TotalsGuard, is_labelled_total

BASKET_COLUMN = "items"
MAX_COLUMNS = 4 * MAX_FEATURES  # Most of a wide file may go unused.

_VALUES_PER_CHUNK = 2**19
_SAMPLED_VALUES = 10_000
_ENOUGH_VALUES = 20
_NUMERIC = ("integer", "number")


@dataclass(frozen=True)
class Wanted:
    """The columns to read, by position."""

    # Wanted only as plain numbers in this style, so a reader may parse them itself.
    numbers: Sequence[int] = ()
    style: NumberStyle | None = None
    rest: Sequence[int] = ()
    # Those of the rest in which 1.10 is not 1.1.
    as_typed: Sequence[int] = ()
    # Those of the rest that are only hashed, so a reader may parse whole numbers itself.
    hashed: Sequence[int] = ()
    # Only to judge the columns, which the first rows usually settle.
    is_sample: bool = False

    @property
    def positions(self) -> list[int]:
        return [*self.numbers, *self.rest]


@dataclass(frozen=True)
class Chunk:
    n_rows: int
    columns: Mapping[int, Raw]
    lines: Sequence[int] | None = None  # Each row's line in the file, where known.
    last_row: Sequence[Any] = ()  # Given by formats that people add totals to.


def rows_per_chunk(n_values: int) -> int:
    return max(1, min(2**16, _VALUES_PER_CHUNK // max(1, n_values)))


def too_many_columns(name: str) -> str:
    return (
        f"{name} has more than {MAX_COLUMNS:,} columns; the limit on features is {MAX_FEATURES:,}"
    )


class TabularSource(ABC):
    """A reader gives `_names` and `_chunks`, and `_declared` if its format has types."""

    is_named = True
    _line_word = "line"
    _has_semicolons = False
    _lacks_header = False  # A file's, that is: an array's columns are all meant as features.

    def __init__(self, options: ReadOptions, name: str) -> None:
        self.name = name
        self._options = options
        self._na = MissingWords(options.na)
        self._judged: dict[int, Column] = {}
        self._tallies: dict[int, Tally] = {}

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

    @property
    def names(self) -> list[str]:
        return list(self._positions if self._options.baskets else self._names)

    def columns(self, names: Sequence[str] | None = None) -> list[Column]:
        if self._options.baskets:
            return [
                Column(name, "text", role=None if name == BASKET_COLUMN else "not the baskets")
                for name in (self.names if names is None else names)
            ]
        return self._columns(
            range(len(self._names)) if names is None else map(self._position, names)
        )

    def batches(self, selection: Selection) -> Iterator[Batch]:
        conversion = self._conversion(selection)
        positions = [self._position(step.name) for step in conversion.steps]
        paired = list(zip(positions, conversion.steps, strict=True))
        rest = dict.fromkeys(position for position, step in paired if not step.is_plain)
        numbers = dict.fromkeys(position for position in positions if position not in rest)
        as_typed = selection.keys + selection.features * conversion.has_text_features
        style = self._style([step.name for step in conversion.numeric])
        request = Wanted(list(numbers), style, list(rest), list(map(self._position, as_typed)))
        n_read = len(positions) - len(conversion.others)
        hashed = list({*positions[n_read:]} - {*positions[:n_read]})
        request = replace(request, hashed=hashed, is_sample=selection.is_sample)
        totals = TotalsGuard(partial(self._numbers, request, conversion.numeric))
        for before, chunk in self._numbered(request):
            columns = [chunk.columns[position] for position in positions]
            batch = conversion.batch(chunk.n_rows, columns, self._blame(before, chunk))
            if conversion.numeric and is_labelled_total(chunk.last_row):
                if self._options.start:
                    raise SourceError(f"a totals row can be told only from all of {self.name}")
                totals.check(before + chunk.n_rows, self._place(before, chunk, chunk.n_rows - 1))
            yield batch

    def _numbers(self, request: Wanted, steps: list[Step]) -> Iterator[Floats]:
        for before, chunk in self._numbered(request):
            columns = [chunk.columns[self._position(step.name)] for step in steps]
            yield side_by_side(steps, chunk.n_rows, columns, self._blame(before, chunk), float)

    def _numbered(self, request: Wanted) -> Iterator[tuple[int, Chunk]]:
        """Each chunk, after the number of rows before it."""
        before = 0
        for chunk in self._chunks(request):
            if chunk.n_rows:
                yield before, chunk
                before += chunk.n_rows

    def _n_values(self, request: Wanted) -> int:
        """How many values a row has, as far as the columns have been judged."""
        return sum(self._judged[p].width if p in self._judged else 1 for p in request.positions)

    def _place(self, before: int, chunk: Chunk, row: int) -> str:
        line = "" if chunk.lines is None else f" ({self._line_word} {chunk.lines[row]:,})"
        return f"{self.name}, row {before + row + 1:,}{line}"

    def _blame(self, before: int, chunk: Chunk) -> Blame:
        def blame(name: str, error: values.BadValueError) -> SourceError:
            is_first = before + error.position == 0 and chunk.lines is not None
            hint = "; if this row is part of the header, see --skip-rows" * is_first
            place = self._place(before, chunk, error.position)
            return SourceError(f"{place}, column {listing([name])}: {error}{hint}")

        return blame

    def _conversion(self, selection: Selection) -> Conversion:
        na, baskets = self._na, self._has_baskets
        as_text = selection.categorical or baskets
        numeric = [*(() if as_text else selection.features), *filter(None, [selection.weight])]
        style = self._style(numeric)
        steps = [self._number_step(name, style, name in selection.times) for name in numeric]
        to_text = values.to_baskets if baskets else values.to_texts
        to_text = partial(to_text, na=na, as_typed=not selection.canonical)
        n_features = len(selection.features)
        return Conversion(
            [Step(name, self._keys) for name in selection.keys],
            [Step(name, to_text) for name in selection.features] if as_text else steps[:n_features],
            steps[-1:] if selection.weight else [],
            [
                Step(
                    column.name,
                    partial(values.to_categories, na=na, booleans=column.kind == "boolean"),
                )
                for column in self.columns(selection.categories)
            ],
            [Step(name, _hashes) for name in selection.others],
            as_text,
            selection.coded_at,
        )

    @property
    def _has_baskets(self) -> bool:
        return self._options.baskets

    def _keys(self, raw: Raw) -> Any:
        return values.to_keys(raw.verbatim())

    def _number_step(self, name: str, style: NumberStyle, is_time: bool) -> Step:
        position = self._position(name)
        (column,) = self._columns([position])
        if is_time:
            order, are_dates = (
                self._date_order(position),
                column.role == identifiers.DATES_AS_NUMBERS,
            )
            return Step(
                name, partial(values.to_seconds, order=order, na=self._na, are_dates=are_dates)
            )
        if column.kind == "vector":
            convert = partial(values.to_vectors, width=column.width)
            return Step(name, convert, column.width)
        if column.unit:
            clues = self._tallies[position].clues
            style = style.for_unit(column.unit, self._options.decimal, clues)
        booleans = column.kind == "boolean"
        convert = partial(values.to_numbers, style=style, na=self._na, booleans=booleans)
        return Step(name, convert, is_plain=not (column.unit or booleans))

    def _date_order(self, position: int) -> str | None:
        """Reads on for as long as the column's dates could have the day or the month first."""
        if self._options.date_order or position not in self._tallies:
            return self._options.date_order
        for chunk in self._chunks(Wanted(rest=[position], is_sample=True)):
            found = chunk.columns[position].distinct()[1]
            texts = (text for text in found if isinstance(text, str) and not values.is_blank(text))
            shown = set()
            for order in map(times.order_shown, texts):
                if order in ("dmy", "mdy"):
                    return order
                shown.add(order)
            if shown == {None}:
                break
        return None

    def _columns(self, positions: Iterable[int]) -> list[Column]:
        """Each is judged when it is first asked for, since a tree needs few of them later."""
        positions = list(positions)
        if new := [position for position in positions if position not in self._judged]:
            self._sample([position for position in new if self._needs_sample(position)])
            self._judged |= {position: self._judge(position) for position in new}
        return [self._judged[position] for position in positions]

    def _judge(self, position: int) -> Column:
        name, tally = self._names[position], self._tallies.get(position)
        column = self._sampled(position, tally) if tally else self._declared(position)
        assert column is not None
        role = self._role(position) or column.role
        if not role and tally and column.kind in _NUMERIC and len(self._names) > 1:
            if tally.is_rounded_off():
                role = "identifiers saved in exponent form"
            elif self._is_suspect(position):
                role = identifiers.reason_against(
                    name if self.is_named else None, tally.first_numbers()
                )
        if not role and column.kind == "integer" and identifiers.is_code_name(name):
            role = identifiers.CODES
        return replace(column, role=role)

    def _sampled(self, position: int, tally: Tally) -> Column:
        return tally.column(self._names[position])

    def _sample(self, positions: list[int]) -> None:
        """Reads on for as long as some column has shown too few values to judge it by."""
        if len(self._names) > MAX_COLUMNS:
            raise SourceError(too_many_columns(self.name))
        if not positions:
            return
        tallies = {position: Tally(self._na) for position in positions}
        # The same for any choice of columns, so that each is always judged alike.
        most = max(_ENOUGH_VALUES, _SAMPLED_VALUES // len(self._names))
        for chunk in self._sample_chunks(positions):
            for position in positions:
                tallies[position].add(chunk.columns[position].verbatim(), most)
            # In place, so that the reader stops preparing the settled columns.
            positions[:] = [p for p in positions if tallies[p].kinds.total() < _ENOUGH_VALUES]
            if not positions:
                break
        self._tallies |= tallies

    def _sample_chunks(self, positions: list[int]) -> Iterable[Chunk]:
        return self._chunks(Wanted(rest=positions, is_sample=True))

    def _needs_sample(self, position: int) -> bool:
        if (column := self._declared(position)) is None:
            return True
        # One null makes pandas store identifiers as floats.
        is_identifier = column.kind == "number" and (
            identifiers.is_identifier_name(column.name) or identifiers.is_code_name(column.name)
        )
        return is_identifier or (column.kind in _NUMERIC and self._is_suspect(position))

    def _is_suspect(self, position: int) -> bool:
        name = self._names[position]
        return identifiers.is_suspect_name(name) if self.is_named else self._lacks_header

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
        self._columns(range(len(self._names)))
        lists = [p for p, t in self._tallies.items() if t.kinds["list"] or t.kinds["vector"]]
        if len(lists) != 1:
            raise SourceError(
                f"--baskets needs one column of lists, or one named {BASKET_COLUMN!r}, "
                f"and {self.name} has {listing([self._names[p] for p in lists]) or 'none'}"
            )
        return lists[0]

    def _style(self, names: Sequence[str]) -> NumberStyle:
        """By the plain numbers being read; if they are text and give no clue, by all there are."""
        positions = list(map(self._position, names))
        clues = self._clues(positions)
        if not clues and any(self._declared(position) is None for position in positions):
            clues = self._clues(range(len(self._names)))
        return NumberStyle.settle(self._options.decimal, clues, semicolons=self._has_semicolons)

    def _clues(self, positions: Sequence[int]) -> Counter[str]:
        """Those of plain numbers come first, as a currency may bring its own marks."""
        plain: Counter[str] = Counter()
        dressed: Counter[str] = Counter()
        for position, column in zip(positions, self._columns(positions), strict=True):
            if position in self._tallies and column.kind in _NUMERIC:
                (dressed if column.unit else plain).update(self._tallies[position].clues)
        return plain or dressed


def _hashes(raw: Raw) -> Any:
    from birchdb.sources.hashes import hash_values

    return hash_values(raw)
