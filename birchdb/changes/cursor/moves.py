"""Whether rows without a key have only moved past the cursor, as updated rows do.

Such a row leaves its place, and seems new. An identifier column shows that it was counted. Without
one, any row that has left may be among the new ones, unless it was of the oldest, which a purge
takes too. Those are told by what they have in common with new rows: all their values, those of
one column, the order of them, or a witness, which is another column that singles rows out. A cursor
that is named for changes needs a witness to clear them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from birchdb.arrays import Flags
from birchdb.changes.append.evidence import (
    IMPLAUSIBLE,
    chance_of_column,
    chances_of,
    repeat_rate,
)
from birchdb.changes.append.traits import (
    RANKED_COLUMNS,
    RANKED_ROWS,
    Ranks,
    cell_hashes,
    is_in_step,
    packed,
    ranks_of,
    unpacked,
)
from birchdb.changes.cursor.pairing import partners_among
from birchdb.changes.cursor.reader import CURSOR_BITS, NO_ROWS, Reader, is_of_a_change
from birchdb.changes.cursor.state import CursorState
from birchdb.changes.digests import Hashes, are_among
from birchdb.sources.identifiers import is_change_name, is_identifier_name
from birchdb.sources.interface import Batch, Selection
from birchdb.sources.table import TableSource

_SAMPLE_ROWS = 10_000


def identifier_of(source: TableSource, cursor: str, selection: Selection) -> str | None:
    """A column that is named as one and differs in each of the first rows, or else a witness."""
    table = source.table
    names = (name for name, column in table.columns.items() if column.is_readable)
    others = [name for name in names if name.casefold() != cursor.casefold()]
    for name in filter(is_identifier_name, others):
        if not table.repeats(name, _SAMPLE_ROWS):
            return name
    used = {*selection.features, *selection.categories, selection.weight}
    shares = {
        name: table.repeats(name, _SAMPLE_ROWS)
        for name in others
        if name not in used and not (is_identifier_name(name) or is_change_name(name))
        if table.columns[name].kind in ("text", "time", "integer")
    }
    return min(
        (name for name in shares if shares[name] < 0.5), key=shares.__getitem__, default=None
    )


@dataclass
class Departures:
    """The counted rows that one read finds gone."""

    hashes: list[Hashes] = field(default_factory=list)
    n_holes: int = 0  # Those that an older row has outlasted, unlike rows cleared by age.

    def note(self, counted: Hashes, is_gone: Flags, was_there: Flags, *, has_older: bool) -> None:
        """Of one range of the cursor, in its order."""
        has_left = is_gone & was_there
        self.hashes.append(counted[has_left])
        self.n_holes += int((has_left & (has_older | (np.cumsum(was_there & ~is_gone) > 0))).sum())


class Moves:
    def __init__(self, reader: Reader, departures: Departures, start: CursorState) -> None:
        self._reader, self._departures, self._oldest = reader, departures, start.oldest
        self._cells = [unpacked(each, "<u4").astype(np.uint64) for each in start.oldest_cells]
        self._have_come = [np.zeros(len(each), bool) for each in self._cells]
        self._first_values: list[Any] = []
        self._new: list[Hashes] = []
        self._chance: float | None = None  # That two rows have equal values.

    def watch(self, batch: Batch, hashes: Hashes) -> None:
        if (room := RANKED_ROWS - len(self._first_values)) > 0:
            self._first_values += list(batch.values[:room, :RANKED_COLUMNS].copy())
        self._new.append(hashes)
        if self._chance is None:
            self._chance = chances_of(batch).values
        columns = zip(_columns(batch.values), self._cells, self._have_come, strict=False)
        for column, cells, have_come in columns:
            new = cell_hashes(column).astype(np.uint64)
            have_come |= np.isin(cells, new[are_among(new, cells)]) & (cells > 0)

    @cached_property
    def _oldest_now(self) -> Any:
        """The table's first rows, where nothing else can tell whether they come again."""
        reader = self._reader
        if reader.identifier or not reader.may_move_unseen or is_of_a_change(reader.column):
            return np.empty((0, 0))
        return reader.oldest_values(RANKED_ROWS)

    @property
    def oldest(self) -> dict[str, Any]:
        """What the mark keeps of them."""
        cells = [packed(cell_hashes(each)) for each in _columns(self._oldest_now)]
        return {"oldest": _ranks(self._oldest_now), "oldest_cells": cells}

    def _are_alike(self, n_gone: int) -> bool:
        """Readings that come in a cycle are like the rows that have stayed, too."""
        first, now = _ranks(np.array(self._first_values)), _ranks(self._oldest_now)
        if first != now and is_in_step(self._oldest, now, n_gone):
            return False
        return is_in_step(self._oldest, first, n_gone) or self._has_come_again(n_gone, first == now)

    def _has_come_again(self, n_gone: int, are_all_gone: bool) -> bool:
        """Whether the new rows have a column's lost values, more often than those that stayed."""
        n_new, known = sum(map(len, self._new)), _columns(self._oldest_now)
        for column, cells, have_come in zip(known, self._cells, self._have_come, strict=False):
            lost, stayed = have_come[:n_gone], have_come[n_gone:]
            if len(stayed) < len(lost) and not are_all_gone:
                break  # Too few are known to show what chance does.
            rate = max(chance_of_column(column), repeat_rate(cells), 2.0**-24) * n_new
            expected = len(lost) * max(rate, 10 * stayed.mean() if len(stayed) else 0)
            count = len(np.unique(cells[:n_gone][lost]))
            # A bound on the tail of a Poisson count.
            if count * math.log(expected) - math.lgamma(count + 1) < math.log(IMPLAUSIBLE):
                return True
        return False

    def count(self, were_counted: Callable[[Hashes, int], Flags], n_unhashed: int) -> int:
        """After the last row. `n_unhashed` rows have gone of which the tree had only a count."""
        reader, n_holes = self._reader, self._departures.n_holes
        if not self._new:
            return 0
        new = np.concatenate(self._new)
        if reader.has_unique_identifier:
            count = int(were_counted(new[:, 0], CURSOR_BITS).sum())
            if not (count and reader.table.repeats(str(reader.identifier))):
                return count or min(n_holes, n_unhashed)
            reader.has_unique_identifier = False
        gone = np.concatenate([NO_ROWS, *self._departures.hashes])
        if n_holes or not len(gone):
            return n_holes
        # Without an identifier, a digest is the sum of a row's place and the hash of its values.
        count = _returned(gone[:, 1] - gone[:, 0], new[:, 1] - new[:, 0], self._chance or 0)
        if not reader.identifier:
            are_suspect = is_of_a_change(reader.column) or self._are_alike(len(gone))
            return len(gone) if are_suspect else count
        before, now = (each[:, 0] >> np.uint64(CURSOR_BITS) for each in (gone, new))
        if reader.has_witness and is_of_a_change(reader.column):
            return count or int(np.isin(before, now).sum())
        if not count and (count := _returned(before, now, 0.1 / len(before) / len(now))):
            return count * (reader.table.repeats(reader.identifier) < 0.1)
        return count


def _columns(values: Any) -> Any:
    return values.T[:RANKED_COLUMNS] if len(values) and values.dtype != object else ()


def _ranks(values: Any) -> Ranks:
    return {str(at): ranks_of(each, range(len(each))) for at, each in enumerate(_columns(values))}


def _returned(before: Hashes, now: Hashes, chance: float) -> int:
    """How many, if that is far more than chance would bring."""
    count = int((partners_among(before, now) >= 0).sum())
    chance = max(chance, repeat_rate(before, now))
    return count * (count > 100 * chance * len(before) * len(now))
