"""Following an append-only table by a cursor column, with ties and late commits counted once.

A row with a lower cursor can commit later, so "past the highest value seen" would lose it.
Instead the newest rows form a window, which each read covers again and tells apart by digest.
Below the window, the values that an integer cursor skipped are remembered and probed again.
"""

import base64
import logging
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from decimal import Decimal
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np
import xxhash

from birchdb import clock
from birchdb.errors import InvalidValueError, SourceError
from birchdb.jobs.reading import joined
from birchdb.jobs.table_source import Rows, TableSource
from birchdb.sources.columns import match_columns
from birchdb.sources.interface import Batch, Selection

WINDOW_ROWS = 10_000
DEFAULT_LOOKBACK_SECONDS = 3600
MAX_HOLES = 100_000
MAX_SPANS = 200
_WIDEST_HOLE = 100  # A wider gap is kept as a span.
_LOWEST = -(2**63) + 1
_ALWAYS_AUDITED_ROWS = 1_000_000
_AUDIT_SECONDS = 20 * 3600

_cursor_of = itemgetter(-1)


@dataclass(frozen=True)
class CursorState:
    column: str
    lookback: float | None = None
    floor: Any = None  # The window is the rows from this value up.
    seen: str = ""  # The digests of the window's rows.
    holes: list[int] = field(default_factory=list)
    spans: list[list[int]] = field(default_factory=list)
    below: int = 0  # The rows accounted for under the floor.
    audited_at: float = 0

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))


class Follower:
    """Reads what is new since a state, and gives the state after each batch."""

    def __init__(
        self, source: TableSource, selection: Selection, state: CursorState, *, audited: bool = True
    ) -> None:
        self._audited = audited
        self._source = source
        self._selection = selection
        self._column = match_columns([state.column], source)[0]
        self._is_integer = source.table.is_integer(self._column)
        self._unmatched = Counter(np.frombuffer(base64.b64decode(state.seen), "<u8").tolist())
        self._window: Rows = []
        self.state = state
        self.late_rows = 0

    def steps(self, size: int) -> Iterator[tuple[Batch | None, CursorState]]:
        """Batches of about `size` rows. The last step may bring a state and no rows."""
        source, table, start = self._source, self._source.table, self.state
        if table.has_null(self._column):
            raise SourceError(f"the cursor {self._column!r} is null in some rows of {source.name}")
        at_once = min(source.rows_at_once(self._selection), size)
        fields = source.fields(self._selection)
        parts: list[Batch] = []
        position = 0
        for is_below, rows in table.read_past(
            fields, at_once, self._column, start.floor, start.holes, start.spans
        ):
            fresh = self._filling_gaps(rows) if is_below else self._unseen(rows)
            if fresh:
                parts.append(source.batch(fresh, self._selection, position))
                position += len(fresh)
            # Rows that tie in a gap must commit together, since the first of them closes it.
            if not is_below and sum(map(len, parts)) >= size:
                yield joined(parts), self._snapshot()
                parts = []
        self._unmatched.clear()  # Those rows have been deleted.
        self._snapshot()
        self._audit()
        yield joined(parts) if parts else None, self.state

    def _audit(self) -> None:
        """Count the rows under the floor. On a large table that is a long scan, so once a day."""
        state, now = self.state, clock.now().timestamp()
        is_due = state.below <= _ALWAYS_AUDITED_ROWS or now - state.audited_at > _AUDIT_SECONDS
        if state.floor is not None and is_due and self._audited:
            below = self._source.table.count_below(self._column, state.floor)
            self.late_rows = max(below - state.below, 0)
            self.state = replace(state, below=below, audited_at=now)

    def _digest(self, row: tuple[Any, ...]) -> int:
        keys = len(self._selection.keys)
        identity = (*row[:keys], row[-1]) if keys else row
        return xxhash.xxh3_64_intdigest("\x1f".join(map(str, identity)).encode())

    def _unseen(self, rows: Rows) -> Rows:
        self._window += rows
        fresh: Rows = []
        for position, row in enumerate(rows):
            if not self._unmatched:
                return fresh + rows[position:]
            digest = self._digest(row)
            if digest not in self._unmatched:
                fresh.append(row)
            elif self._unmatched[digest] == 1:
                del self._unmatched[digest]
            else:
                self._unmatched[digest] -= 1
        return fresh

    def _filling_gaps(self, rows: Rows) -> Rows:
        state = self.state
        found = sorted(set(map(_cursor_of, rows)))
        holes = sorted(set(state.holes).difference(found))
        spans: list[list[int]] = []
        for low, high in state.spans:
            inside = found[bisect_left(found, low) : bisect_right(found, high)]
            _add_gaps([low - 1, *inside, high + 1], holes, spans)
        self.state = replace(state, holes=sorted(holes), spans=spans, below=state.below + len(rows))
        return rows

    def _snapshot(self) -> CursorState:
        self._raise_floor()
        digests = [*map(self._digest, self._window), *self._unmatched.elements()]
        seen = base64.b64encode(np.array(digests, "<u8").tobytes()).decode()
        self.state = replace(self.state, seen=seen)
        return self.state

    def _raise_floor(self) -> None:
        window, state = self._window, self.state
        if not window:
            return
        try:
            cut = self._lowest_to_keep()
        except TypeError:
            raise SourceError(
                f"the cursor {self._column!r} mixes values of several types"
            ) from None
        floor = _cursor_of(window[cut])
        while cut and _cursor_of(window[cut - 1]) == floor:
            cut -= 1
        if not cut:
            return
        holes, spans = list(state.holes), list(state.spans)
        if self._is_integer:
            start = _LOWEST if state.floor is None else state.floor
            _add_gaps([start - 1, *map(_cursor_of, window[: cut + 1])], holes, spans)
        self.state = replace(
            state,
            floor=floor if isinstance(floor, int | float) else str(floor),
            holes=holes[-MAX_HOLES:],
            spans=spans[-MAX_SPANS:],
            below=state.below + cut,
        )
        del window[:cut]

    def _lowest_to_keep(self) -> int:
        window, lookback = self._window, self.state.lookback
        newest = _cursor_of(window[-1])
        top = _magnitude(newest)
        lowest = max(len(window) - WINDOW_ROWS, 0) if lookback is None else len(window) - 1
        if lookback is None and not isinstance(newest, int | float | Decimal):
            lookback = None if top is None else DEFAULT_LOOKBACK_SECONDS
        if lookback is None:
            return lowest
        if top is None:
            raise InvalidValueError(
                f"lookback needs a cursor of numbers or ISO times, "
                f"and {self._column!r} holds {newest!r}"
            )
        within = bisect_left(window, top - lookback, key=lambda row: _magnitude(_cursor_of(row)))
        return min(lowest, max(within - 1, 0))


def _add_gaps(ascending: list[int], holes: list[int], spans: list[list[int]]) -> None:
    """Note the integers that lie between these."""
    for before, after in pairwise(ascending):
        if after - before > _WIDEST_HOLE:
            spans.append([before + 1, after - 1])
        elif after - before > 1:
            holes.extend(range(before + 1, after))


def _magnitude(value: Any) -> Any:
    """A cursor value as a number, which is seconds for a time. None for other text."""
    if isinstance(value, int | float | Decimal):
        return float(value)
    try:
        moment = datetime.fromisoformat(str(value))
    except ValueError:
        return None
    return clock.in_utc(moment).timestamp()


def report_late_rows(count: int, source: str) -> str:
    message = (
        f"{count:,} rows of {source} arrived too far behind the cursor and are not counted; "
        "raise --lookback, or follow the table by its key"
    )
    logging.getLogger("birchdb").warning(message)
    return message
