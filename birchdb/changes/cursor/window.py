"""Following an append-only table by a cursor column, with ties and late commits counted once.

A row with a lower cursor can commit later, so "past the highest value seen" would lose it.
Instead the newest rows form a window, which each read covers again and tells apart by digest.
Below the window, the values that an integer cursor skipped are remembered and probed again.
"""

import base64
import re
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import datetime
from decimal import Decimal
from operator import itemgetter
from typing import Any, Self

import numpy as np

from birchdb import clock
from birchdb.arrays import Flags
from birchdb.changes.cursor.gaps import Gaps
from birchdb.changes.digests import DISTINCTIVE_ROWS, Hashes, hashes_of, row_hashes
from birchdb.changes.spool import Spool
from birchdb.encoding.plan import has_columns
from birchdb.errors import InvalidValueError, SourceError
from birchdb.sources.columns import match_columns
from birchdb.sources.interface import Batch, Selection
from birchdb.sources.table import TableSource
from birchdb.sources.values import objects
from birchdb.store.source_tables import Condition, SourceTable

WINDOW_ROWS = 10_000
DEFAULT_LOOKBACK_SECONDS = 3600
BAND_ROWS = 100_000
_LOWEST = -(2**63)


class RefilledError(SourceError):
    """The table is not the one that the cursor has followed."""


@dataclass(frozen=True)
class CursorState:
    column: str
    lookback: float | None = None
    kind: str | None = None  # Of the cursor's values: integer, number, time or text.
    on_postgres: bool = False
    floor: Any = None  # The window is the rows from this value
    top: Any = None  # up to this one.
    seen: str = ""  # The place and digest of each row in the window.
    # The features, keys and weight in those digests. A tree that merges this one may use others.
    digested: list[list[str]] | None = None
    gaps: str = ""
    # The rows accounted for under the floor, in bands: each one's lowest value, and its count.
    bands: list[list[Any]] = field(default_factory=list)
    audits: int = 0
    incomplete: int = 0  # Rows skipped so far for a missing value.

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))

    def position(self) -> dict[str, Any]:
        """The fields that decide which rows are new."""
        names = ("kind", "on_postgres", "floor", "top", "seen", "digested", "gaps")
        return {name: getattr(self, name) for name in names}

    def for_table(self, table: SourceTable, column: str) -> Self:
        """A copy. SQLite compares times as text, so those from PostgreSQL are spelled its way."""
        state = replace(self, on_postgres=table.tx.is_postgres, bands=list(map(list, self.bands)))
        if not (self.kind == "time" and self.on_postgres and not state.on_postgres):
            return state
        separator = "T" if "T" in str(table.any_value(column)) else " "

        def stem(moment: str | None) -> Any:
            """What every spelling of it begins with."""
            return moment and re.sub(r"(\.\d*?[1-9])0*$", r"\1", moment.split("+")[0]).replace(
                " ", separator
            )

        bands = [[stem(low), count] for low, count in self.bands]
        return replace(state, floor=stem(self.floor), top=stem(self.top) + "~", bands=bands)


class Follower:
    """Reads what is new since a state. `snapshot` gives the state after the rows given so far."""

    def __init__(self, source: TableSource, selection: Selection, state: CursorState) -> None:
        self._source = source
        self._table = source.table
        self._selection = selection
        self._digested = _digested(source, selection, state)
        self._column = match_columns([state.column], source)[0]
        self._state = state.for_table(self._table, self._column)
        self._gaps = Gaps(_unpacked(state.gaps).view(np.int64).cumsum().reshape(-1, 2))
        self._gone = _unpacked(state.seen).reshape(-1, 2)  # Of the old window, until found again.
        self._cursors: list[Any] = []
        self._hashes: list[Hashes] = []  # Of each row's keys, and of all of it.
        self._kept = self._given = 0
        self.n_changed = 0
        self.can_snapshot = False

    @property
    def window_rows(self) -> int:
        return len(self._cursors)

    def is_same_table(self) -> bool:
        """Whether this table, known by another name, has the rows that the state has seen."""
        old = self._gone[:, 1]
        is_telling = len(old) >= (1 if self._state.floor is None else DISTINCTIVE_ROWS)
        if not is_telling or self._kind(self._table.any_value(self._column)) != self._state.kind:
            return False
        for _, digested, cursors in self._read(self._old_window()):
            self._remember(digested, cursors)
        return bool(_paired(old, self._seen()[:, 1]).mean() >= 0.9)

    def new_rows(self, most: int | None = None) -> Iterator[Batch]:
        """`most` is the largest batch wanted."""
        table, column, top = self._table, self._column, self._state.top
        table.prefer_indexes()
        if table.has_null(column):
            raise SourceError(f"the cursor {column!r} is null in some rows of {self._source.name}")
        if top is not None:
            yield from self._in_gaps()
            yield from self._in_old_window()
        for batch, digested, cursors in self._read(table.beyond(column, top), most):
            key_hashes = self._remember(digested, cursors)
            if digested.keys and len(self._gone):
                has_moved = np.isin(key_hashes, self._gone[:, 0])
                self.n_changed += int(has_moved.sum())
                batch = batch[~has_moved]
            if len(self._cursors) > 2 * self._kept + WINDOW_ROWS:
                self._raise_floor()
            self.can_snapshot = True
            yield batch
        self._gone = self._gone[:0]  # Those rows have been deleted.

    def snapshot(self) -> CursorState:
        self._raise_floor()
        state, digested = self._state, self._digested
        weight = [digested.weight] if digested.weight else []
        return replace(
            state,
            top=_storable(self._cursors[-1]) if self._cursors else state.top,
            seen=_packed(np.concatenate([self._seen(), self._gone])),
            digested=[list(digested.features), list(digested.keys), weight],
            gaps=_packed(np.diff(self._gaps.ranges.ravel(), prepend=0)),
            bands=[list(band) for band in state.bands],
        )

    def audit(self) -> int:
        """Count the newest two bands and two older ones, in turn. Returns the rows too many."""
        self._raise_floor()
        state, late = self._state, 0
        bands = state.bands
        older = range(len(bands) - 2)
        chosen = {older[(2 * state.audits + turn) % len(older)] for turn in (0, 1) if older}
        for index in chosen.union(range(len(bands))[-2:]):
            low, known = bands[index]
            high = bands[index + 1][0] if index + 1 < len(bands) else state.floor
            bands[index][1] = self._table.count(self._table.between(self._column, low, high))
            late += max(bands[index][1] - known, 0)
        self._state = replace(state, audits=state.audits + 1)
        return late

    def _read(
        self, condition: Condition, most: int | None = None
    ) -> Iterator[tuple[Batch, Batch, list[Any]]]:
        """Rows as the tree takes them, the same as they are digested, and their cursor values."""
        source, selection = self._source, self._selection
        size = source.rows_at_once(selection)
        fields = source.fields(selection)
        others = [] if self._digested == selection else source.fields(self._digested)
        for rows in self._table.read_along(
            self._column, condition, fields + others, min(size, most or size)
        ):
            batch = digested = source.batch(rows, selection, self._given)
            if others:
                tails = [row[len(fields) :] for row in rows]
                digested = source.batch(tails, self._digested, self._given)
            yield batch, digested, list(map(itemgetter(-1), rows))
            self._given += len(rows)

    def _old_window(self) -> Condition:
        return self._table.between(self._column, self._state.floor, self._state.top, "<=")

    def _in_gaps(self) -> Iterator[Batch]:
        bands = self._state.bands or [[None, 0]]
        for condition in self._table.in_gaps(self._column, self._gaps.holes(), self._gaps.spans()):
            found: list[int] = []
            for batch, _, cursors in self._read(condition):
                found += cursors
                yield batch
            if found:
                self._gaps = self._gaps.without(self._integers(found))
                lows = [low for low, _ in bands[1:]]
                for value in found:
                    bands[bisect_right(lows, value)][1] += 1

    def _in_old_window(self) -> Iterator[Batch]:
        """A row that stands in the place of one that is gone has changed, and is not new."""
        n_in_gaps, old = self._given, self._gone
        with closing(Spool[Batch]()) as spool:
            for batch, digested, cursors in self._read(self._old_window()):
                self._remember(digested, cursors)
                spool.append(batch)
            seen = self._seen()
            is_new = ~_paired(seen[:, 1], old[:, 1])
            gone = old[~_paired(old[:, 1], seen[:, 1])]
            has_changed = _paired(seen[is_new, 0], gone[:, 0])
            self._gone = gone[~_paired(gone[:, 0], seen[is_new, 0])]
            is_new[is_new] = ~has_changed
            self.n_changed = int(has_changed.sum())
            if len(old) and len(gone) == len(old):
                self._require_emptied(n_in_gaps)
            for batch in spool:
                rows, is_new = is_new[: len(batch)], is_new[len(batch) :]
                yield batch[rows]

    def _require_emptied(self, n_in_gaps: int) -> None:
        """All the window is gone, which is well only if the older rows have been cleared too."""
        table, floor = self._table, self._state.floor
        below = 0 if floor is None else table.count(table.between(self._column, None, floor))
        if self.n_changed or below > n_in_gaps:
            raise RefilledError(
                f"{self._source.name} has none of the rows last read, and others behind the "
                f"cursor {self._column!r}. If it was emptied and filled again with new rows, pass "
                "--as-new; if its rows change, load it into a new tree by its key, with no cursor"
            )

    def _remember(self, batch: Batch, cursors: list[Any]) -> Hashes:
        if self._state.kind is None:
            self._state = replace(self._state, kind=self._kind(cursors[0]))
        whole = row_hashes(batch)
        of_keys = hashes_of(batch.keys) if batch.keys else whole
        self._cursors += cursors
        self._hashes.append(np.column_stack([of_keys, whole]))
        return of_keys

    def _seen(self) -> Hashes:
        """A row's place is its key, or else its cursor value. Both databases give the same."""
        seen = np.concatenate([self._gone[:0], *self._hashes])
        if self._state.kind == "integer":
            places = hashes_of([self._integers(self._cursors)])
        else:
            places = hashes_of([objects(list(map(_comparable, self._cursors)))])
        seen[:, 1] += places
        if not self._digested.keys:
            seen[:, 0] = places
        return seen

    def _kind(self, value: Any) -> str:
        if self._table.is_integer(self._column):
            return "integer"
        if isinstance(value, int | float | Decimal):
            return "number"
        return "text" if _magnitude(value) is None else "time"

    def _integers(self, values: list[Any]) -> Any:
        if not set(map(type, values)) <= {int}:
            raise self._mixed_types()
        return np.array(values, np.int64)

    def _mixed_types(self) -> SourceError:
        return SourceError(f"the cursor {self._column!r} mixes values of several types")

    def _raise_floor(self) -> None:
        cursors, state = self._cursors, self._state
        cut = self._lowest_to_keep() if cursors else 0
        if cut:
            cut = cursors.index(cursors[cut])  # Ties stay together.
        self._kept = len(cursors) - cut
        if not cut:
            return
        if state.kind == "integer":
            before = _LOWEST if state.floor is None else state.floor - 1
            passed = self._integers([before, *cursors[: cut + 1]])
            self._gaps = self._gaps.with_those_between(passed)
        if not state.bands or state.bands[-1][1] >= BAND_ROWS:
            state.bands.append([state.floor, 0])
        state.bands[-1][1] += cut
        self._state = replace(state, floor=_storable(cursors[cut]))
        self._hashes = [np.concatenate(self._hashes)[cut:]]
        del cursors[:cut]

    def _lowest_to_keep(self) -> int:
        cursors, lookback, kind = self._cursors, self._state.lookback, self._state.kind
        lowest = len(cursors) - 1
        if lookback is None:
            lowest = max(len(cursors) - WINDOW_ROWS, 0)
            if kind != "time":
                return lowest
            lookback = DEFAULT_LOOKBACK_SECONDS
        elif kind == "text":
            raise InvalidValueError(
                "lookback needs a cursor of numbers or ISO times, "
                f"and {self._column!r} holds {cursors[-1]!r}"
            )
        try:
            within = bisect_left(cursors, _magnitude(cursors[-1]) - lookback, key=_magnitude)
        except TypeError:
            raise self._mixed_types() from None
        return min(lowest, max(within - 1, 0))


def _digested(source: TableSource, selection: Selection, state: CursorState) -> Selection:
    if not (state.digested and all(has_columns(source, names) for names in state.digested)):
        return selection
    features, keys, weight = (tuple(match_columns(names, source)) for names in state.digested)
    return replace(selection, features=features, keys=keys, weight=weight[0] if weight else None)


def _paired(values: Hashes, others: Hashes) -> Flags:
    """Which values have an equal among the others, each of which serves once."""
    order, others = np.argsort(values, kind="stable"), np.sort(others)
    ordered = values[order]
    equals_before = np.arange(len(values)) - np.searchsorted(ordered, ordered)
    partners = np.searchsorted(others, ordered, "right") - np.searchsorted(others, ordered)
    is_paired = np.empty(len(values), bool)
    is_paired[order] = equals_before < partners
    return is_paired


def _packed(words: Any) -> str:
    data = words.view(np.uint64).astype("<u8").tobytes()
    return base64.b64encode(zlib.compress(data, 1)).decode() if data else ""


def _unpacked(text: str) -> Hashes:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)) if text else b"", "<u8")


def _storable(value: Any) -> Any:
    return value if isinstance(value, int | float) else str(value)


def _comparable(value: Any) -> Any:
    magnitude = _magnitude(value)
    return str(value) if magnitude is None else magnitude


def _magnitude(value: Any) -> Any:
    """A cursor value as a number, which is seconds for a time. None for other text."""
    if isinstance(value, int | float | Decimal):
        return float(value)
    try:
        moment = value if isinstance(value, datetime) else datetime.fromisoformat(str(value))
    except ValueError:
        return None
    return clock.in_utc(moment).timestamp()
