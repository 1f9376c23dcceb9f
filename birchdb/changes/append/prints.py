"""A row without a key is its whole record, and these hashes stand for it.

They are stored, so they never change. Neither the order of the columns nor the format matters.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
import xxhash

from birchdb.arrays import Floats
from birchdb.changes.append.evidence import ODD_REPEATS, Chances, chances_of, do_recur, repeat_rate
from birchdb.changes.append.index import distinct
from birchdb.changes.append.orders import Orders, orders_of
from birchdb.changes.append.rounding import END_ROWS, Digits, digits_of, sample_of
from birchdb.changes.append.traits import (
    RANKED_COLUMNS,
    Cells,
    FirstRows,
    Ranks,
    Times,
    first_times,
    unpacked,
    with_skipped,
)
from birchdb.changes.digests import Hashes, hashes_of, mixed, unmixed
from birchdb.sources import identifiers
from birchdb.sources.interface import Batch, Selection, Source
from birchdb.store.layout import Layout

# A print is a row of three hashes: of the features, of the other columns, and of the identifier.
# The last two are 0 where there is no such column. A sensor's readings have a fourth, of the id
# and the times, if they have further columns.
VALUES, OTHERS, IDENTIFIER, DATED = range(4)
Prints = Hashes
CELL_RANGE = 2**35

# Exports number their rows anew each time, so these columns say nothing about a row.
_ROW_COUNTER = re.compile(r"|#|index|level_0|row[ _.]?(num(ber)?|names?)?|unnamed: 0|__index.*")
_JUDGED_ROWS = 10_000


def widened(columns: Hashes, width: int = 3) -> Prints:
    """From those of a print's hashes that a source has. Zeros that are not read cost nothing."""
    if columns.shape[1] >= width:
        return columns
    prints = np.zeros((len(columns), width), np.uint64, order="F")
    prints[:, : columns.shape[1]] = columns
    return prints


def handles(prints: Prints, column: int) -> Hashes:
    """All the other columns stand in for the id and the times, where a row lacks that hash."""
    if column < DATED or prints.shape[1] <= DATED:
        return prints[:, column if column < DATED else OTHERS]
    return np.where(prints[:, DATED], prints[:, DATED], prints[:, OTHERS])


def records(prints: Prints) -> Hashes:
    return np.asarray(prints[:, VALUES] + prints[:, OTHERS])


def are_ids(hashes: Hashes, rows: Hashes) -> bool:
    """Whether they never repeat, but in the odd row that was entered twice. `rows` are records."""
    count = len(distinct(hashes))
    return count == len(hashes) or len(distinct(rows)) == count > (1 - ODD_REPEATS) * len(hashes)


def unnumbered(prints: Prints, identifier: str) -> Hashes:
    """The records, less a column that only numbers them."""
    if not prints[:, IDENTIFIER].any():
        return np.ascontiguousarray(prints[:, VALUES])
    rest = unmixed(prints[:, OTHERS]) - prints[:, IDENTIFIER] * _factors((identifier,))
    return np.asarray(prints[:, VALUES] + rest)


def without_numbers(prints: Prints, identifier: str) -> Prints:
    """As they would be without that column."""
    rest = unnumbered(prints, identifier) - prints[:, VALUES]
    return widened(np.column_stack([prints[:, VALUES], mixed(rest) * (rest != 0)]))


def restamped(prints: Prints, changes: dict[str, tuple[int, int]]) -> Prints:
    """Where these columns had one hash in every row, and are to have another."""
    old, new = np.array(list(changes.values()), np.uint64).T
    prints = prints.copy()
    prints[:, OTHERS] = mixed(unmixed(prints[:, OTHERS]) + (new - old) @ _factors(tuple(changes)))
    return prints


@dataclass
class Printer:
    """Takes the prints of one source's batches. `finish` settles what is said of it as a whole."""

    selection: Selection
    signature: str  # Records can be compared only where this agrees.
    _features: tuple[str, ...]
    identifier: str | None = None
    chances: Chances = field(default_factory=Chances)
    do_records_recur: bool = False
    chance_of_rest: float = 1  # That their columns are, but for the features and the identifier.
    stamps: dict[str, int] = field(default_factory=dict)
    exports: dict[str, int] = field(default_factory=dict)  # Those that date a copy, in every row.
    orders: Orders = field(default_factory=dict)
    digits: Digits = field(default_factory=dict)
    skipped: str = ""  # See `with_skipped`.
    times: Times = field(default_factory=dict)
    written: dict[str, list[Any]] = field(default_factory=dict)  # Each time's form, and its first.
    ranks: Ranks | None = None  # If its ids count from 1.
    cells: tuple[Cells, dict[str, float]] = field(default_factory=lambda: ({}, {}))
    usual_identifier: str | None = None
    _chances_of_rest: Chances = field(default_factory=Chances)  # Without a running number.
    _is_judged: bool = False
    _typed_as_times: tuple[str, ...] = ()
    _sample: Any = None  # Of the first batch's values.
    _ends: list[Floats] = field(default_factory=list)
    _first_rows: FirstRows = field(default_factory=FirstRows)

    @classmethod
    def of(cls, layout: Layout, source: Source, selection: Selection) -> Self:
        names = Counter(source.names)
        others = tuple(
            name
            for name, count in names.items()
            if count == 1 and name not in selection.features + selection.categories
            if not _ROW_COUNTER.fullmatch(_folded(name))
        )
        signature = xxhash.xxh3_64_hexdigest(repr(sorted(map(_folded, others))).encode())
        return cls(replace(selection, others=others), signature, tuple(layout.feature_names))

    def chance(self, is_whole: bool) -> float:
        return self.chances.record if is_whole else self.chances.values

    def chance_of_values(self, prints: Prints) -> float:
        """That two of these rows have equal ones, whether or not the columns are independent."""
        return max(self.chance(False), repeat_rate(prints[:, VALUES]))

    @property
    def n_features(self) -> int:
        return len(self._features)

    @cached_property
    def some_features(self) -> dict[str, int]:
        return _some(self._features, set())

    @property
    def width(self) -> int:
        """How many of a print's hashes it may fill."""
        others, times = self.selection.others, self._named_as_times
        is_dated = 0 < len(times) < len(others) - 1 and any(map(_is_observed_id, others))
        return 4 if is_dated else min(1 + len(others), 3)

    @property
    def traits(self) -> dict[str, Any]:
        traits: dict[str, Any] = {"stamps": self.stamps, "times": self.times, "ranks": self.ranks}
        if self.ranks is not None:
            traits |= {"cells": self.cells[0], "chance_of_rest": self.chance_of_rest}
        optional = "written", "identifier", "exports", "orders", "digits", "skipped"
        return traits | {name: value for name in optional if (value := getattr(self, name))}

    def grown(self, traits: dict[str, Any], is_tail: bool) -> dict[str, Any]:
        """A source's, once it has these rows too."""
        exports = dict(traits.get("exports", {}).items() & self.exports.items())
        skipped = with_skipped(traits.get("skipped", "") * is_tail, unpacked(self.skipped, "<u4"))
        return traits | {"exports": exports, "skipped": skipped}

    @property
    def days(self) -> set[str]:
        """The columns that say when its rows are of."""
        return {*self.times, *map(_folded, self._named_as_times)}

    @property
    def _named_as_times(self) -> list[str]:
        names = filter(identifiers.is_period_name, self.selection.others)
        return [name for name in names if not identifiers.is_change_name(name)]

    @property
    def has_own_times(self) -> bool:
        """Whether each row says when it is of."""
        times = {*self.days, *self.written, *self._typed_as_times}
        return bool(times - self.stamps.keys())

    @property
    def is_revised(self) -> bool:
        """Whether a column says when the row was changed or exported."""
        return any(map(identifiers.is_change_name, self.selection.others))

    @property
    def dates_of_copy(self) -> set[str]:
        """The columns that say when a row was changed, exported or loaded."""
        return set(map(_folded, filter(_dates_a_copy, self.selection.others)))

    @property
    def has_readings(self) -> bool:
        """Whether an id is of something that has a row at each time."""
        return bool(self.days) and _is_observed_id(str(self.identifier)) and not self.is_revised

    @property
    def handle_column(self) -> int:
        """The id alone, unless it is likely to come again for other rows."""
        if self.width == 2 or (self.counts_from_one and not self.has_readings):
            return OTHERS
        return DATED if self.has_readings else IDENTIFIER

    @property
    def key(self) -> str:
        """The columns that would tell its rows apart."""
        times = self._named_as_times if self.has_readings else []
        return ",".join([self.identifier or "COLUMN", *times])

    @property
    def has_lasting_ids(self) -> bool:
        return identifiers.is_lasting_name(str(self.identifier))

    @property
    def counts_from_one(self) -> bool:
        """With ids that the next file may use again."""
        return self.ranks is not None and not self.has_lasting_ids

    def as_only_column(self, ids: Hashes) -> Hashes:
        """What a source with nothing else beside its features has for these ids."""
        return mixed(ids * _factors((str(self.identifier),)))

    def without_identifier(self) -> Self:
        """For prints from which `without_numbers` has taken it."""
        return replace(self, identifier=None, ranks=None, chances=self._chances_of_rest)

    def without_each_feature(self, prints: Prints) -> Iterator[Hashes]:
        """Words that lie within `CELL_RANGE` of each other where only that feature differs.

        A feature adds its bits times an odd factor to the hash, and that product can be undone.
        """
        whole = unmixed(prints[:, VALUES]) + prints[:, OTHERS]
        for factor in _factors(self._features).tolist():
            yield whole * np.uint64(pow(factor, -1, 2**64))

    def ids_in(self, prints: Prints) -> Hashes:
        """Of its own rows, or of a source whose identifier has the same name."""
        if prints[:, IDENTIFIER].any():
            return prints[:, IDENTIFIER]
        factor = int(_factors((str(self.identifier),))[0])
        return unmixed(prints[:, OTHERS]) * np.uint64(pow(factor, -1, 2**64))

    @property
    def is_numbered(self) -> bool:
        """Whether its handles may be no more than the numbers of its rows."""
        return self.counts_from_one and (self.is_revised or self.chance_of_rest > 0.01)

    def __call__(self, batch: Batch) -> Hashes:
        prints, names = np.zeros((len(batch), self.width), np.uint64), self.selection.others
        prints[:, VALUES] = _of_values(batch.values, self._features)
        others = batch.others if names else None
        if others is not None:
            prints[:, OTHERS] = mixed(np.einsum("ij,j", others, _factors(names)))
        if not self._is_judged:
            self._is_judged, self.chances = True, chances_of(batch)
            judged = records(widened(prints[:_JUDGED_ROWS]))
            self.do_records_recur = do_recur(judged)
            if others is not None:
                cells = dict(zip(names, others[:_JUDGED_ROWS].T, strict=False))
                self._judge(cells, judged)
                if self.identifier:
                    rest = np.delete(others, names.index(self.identifier), axis=1)
                    self._chances_of_rest = chances_of(replace(batch, others=rest))
            if batch.values.dtype != object:
                self._sample = sample_of(batch.values, self.some_features)
                self._ends = [sample_of(batch.values[:END_ROWS], self.some_features)] * 2
                self.orders = {} if self.identifier else orders_of(batch.values, self.some_features)
        if self._ends:
            self._ends[1] = sample_of(batch.values[-END_ROWS:], self.some_features)
        if others is not None:
            for name, hashes in zip(map(_folded, names), others.T, strict=False):
                if name in self.exports and (hashes != self.exports[name]).any():
                    del self.exports[name]
            if self.identifier:
                ids = others[:, names.index(self.identifier)]
                self._first_rows.take(ids, batch.values, others)
                if len(names) > 1:
                    prints[:, IDENTIFIER] = ids
                if prints.shape[1] > DATED and _is_observed_id(self.identifier):
                    dated = self.identifier, *self._named_as_times
                    columns = others[:, list(map(names.index, dated))]
                    prints[:, DATED] = mixed(np.einsum("ij,j", columns, _factors(dated)))
        return prints

    def _judge(self, columns: dict[str, Hashes], rows: Hashes) -> None:
        keys = self.selection.keys
        named = [name for name in columns if name in keys or identifiers.is_identifier_name(name)]
        named.sort(key=lambda name: name != self.usual_identifier)
        self.identifier = next((name for name in named if are_ids(columns[name], rows)), None)
        columns.pop(self.identifier or "", None)
        if self.identifier:
            self.chance_of_rest = math.prod(repeat_rate(each[:500]) for each in columns.values())
        for name, hashes in columns.items():
            if hashes[0] and (hashes == hashes[0]).all():
                if not identifiers.is_change_name(name):
                    self.stamps[_folded(name)] = int(hashes[0])
                if _dates_a_copy(name):
                    self.exports[_folded(name)] = int(hashes[0])

    def finish(self, source: Source, n_rows: int, *, is_file: bool) -> None:
        first_rows, self._first_rows = self._first_rows, FirstRows()
        if self._ends:
            self.digits = digits_of(self._sample, np.concatenate(self._ends), self.some_features)
            self._sample = None
        if first_rows.count_from_one(n_rows):
            self.ranks = {}
            features = {} if self.selection.categorical else self.some_features
            # Columns that single rows out are in their handles already.
            others = self.selection.others if self.is_numbered else ()
            unranked = {self.identifier, *self._named_as_times}
            self.ranks = first_rows.ranks(features, _some(others, unranked))
            self.cells = first_rows.cells(features)
        if is_file and n_rows:
            stamped = [name for name in self.selection.others if _folded(name) in self.stamps]
            found, forms = first_times(source, list(self.selection.others))
            days = found.keys() & {*stamped, *self._named_as_times}
            self.times = {_folded(name): found[name] for name in sorted(days)}
            own = (name for name in found if not identifiers.is_change_name(name))
            self.written = {_folded(name): [forms[name], found[name]] for name in own}
        elif n_rows and self.selection.others and not self.has_own_times:
            named = [name for name in self.selection.others if not identifiers.is_change_name(name)]
            typed = (each.name for each in source.columns(named) if each.kind == "time")
            self._typed_as_times = tuple(map(_folded, typed))


def _dates_a_copy(name: str) -> bool:
    return identifiers.is_change_name(name) or identifiers.is_load_name(name)


def _is_observed_id(name: str) -> bool:
    return identifiers.is_identifier_name(name) and identifiers.is_observed_name(name)


def _some(names: tuple[str, ...], but: set[str | None]) -> dict[str, int]:
    """With their positions, which have no bearing on the choice."""
    order = np.argsort(_factors(names)).tolist()
    return dict([(_folded(names[at]), at) for at in order if names[at] not in but][:RANKED_COLUMNS])


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


@lru_cache(16)
def _factors(names: tuple[str, ...]) -> Hashes:
    hashes = (xxhash.xxh3_64_intdigest(_folded(name).encode(errors="replace")) for name in names)
    return np.fromiter(hashes, np.uint64) | np.uint64(1)


def _of_values(values: Any, names: tuple[str, ...]) -> Hashes:
    factors = _factors(names)
    if values.dtype == object:
        return hashes_of([values[:, np.argsort(factors)]])
    from birchdb.changes.append.printing import hash_rows  # It loads numba.

    return hash_rows(values, factors)


def tally(prints: Prints, earlier: int = 0) -> int:
    """A digest of the values in any order, which later rows add to. It fits a bigint."""
    return (earlier + int(prints[:, VALUES].sum())) % 2**63


def in_order(prints: Prints, position: int = 0) -> int:
    places = mixed(np.arange(position, position + len(prints), dtype=np.uint64))
    return int(mixed(prints[:, VALUES] ^ places).sum())
