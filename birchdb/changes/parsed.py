"""A source read once: every row checked, counted and spooled before anything is written."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from birchdb.arrays import Flags
from birchdb.changes.digests import Opening, extended
from birchdb.changes.spool import RowSpool
from birchdb.errors import SourceError
from birchdb.limits import MAX_KEY_BYTES, MAX_MAGNITUDE, MAX_WEIGHT
from birchdb.progress import track
from birchdb.sources.interface import Batch
from birchdb.store.layout import Key, Layout
from birchdb.store.marks import Content


@dataclass(frozen=True)
class RowRules:
    """What a tree accepts as a row, and what it makes of a missing value."""

    layout: Layout
    source: str
    missing: str = "skip"
    means: list[float] | None = None
    first_row: int = 1  # Files count their rows from 1, and Python from 0.

    def checked(self, batch: Batch, position: int) -> tuple[Batch, Flags | None]:
        """The batch with its keys in the tree's types, and its missing cells if it has any."""
        batch = replace(batch, keys=self.typed_keys(batch.keys, position))
        if batch.weights is not None:
            weights = batch.weights
            self._refuse(
                batch,
                position,
                (weights < 0) | (weights > MAX_WEIGHT),
                f"a weight from 0 to {MAX_WEIGHT:g}",
            )
            if self.missing == "error":
                self._refuse(batch, position, np.isnan(weights), "a weight")
        values = batch.values
        if not self.layout.is_numeric:
            holes = np.equal(values, np.array(None))
        elif not len(batch) or float(max(-values.min(), values.max())) <= MAX_MAGNITUDE:
            return batch, None
        else:
            self._refuse(
                batch,
                position,
                np.abs(values) > np.float64(MAX_MAGNITUDE),
                f"a number within ±{MAX_MAGNITUDE:g}",
            )
            holes = np.isnan(values)
            batch = replace(batch, values=np.where(holes, np.nan, values))  # One bit pattern.
        if self.missing == "error":
            self._refuse(batch, position, holes, "a value, and missing ones are refused")
        return batch, holes

    def typed_keys(self, keys: list[Any], position: int) -> list[Any]:
        pairs = zip(self.layout.keys, keys, strict=False)
        return [self._typed(key, values, position) for key, values in pairs]

    def filled(self, batch: Batch) -> Batch:
        if self.missing not in ("mean", "zero"):
            return batch
        filling = np.array(self.means if self.missing == "mean" else 0.0)
        return replace(batch, values=np.where(np.isnan(batch.values), filling, batch.values))

    def _refuse(self, batch: Batch, position: int, faults: Flags, expected: str) -> None:
        if not faults.any():
            return
        row, *column = np.argwhere(faults)[0]
        place = f"column {self.layout.feature_names[column[0]]!r}" if column else "the weight"
        value = batch.values[row, column[0]] if column else np.asarray(batch.weights)[row]
        which = f"row {position + row + self.first_row:,}"
        if batch.keys:
            which = "the row with key " + ", ".join(
                repr(key[row : row + 1].tolist()[0]) for key in batch.keys
            )
        raise SourceError(f"{self.source}, {which}, {place}: found {value}; expected {expected}")

    def _typed(self, key: Key, values: Any, position: int) -> Any:
        if values.dtype != object:
            return values if key.is_integer else values.astype(str).astype(object)
        texts = values.tolist()
        if None not in texts and not key.is_integer:
            longest = max(map(len, texts), default=0)
            if 4 * longest <= MAX_KEY_BYTES and "\0" not in "".join(texts):
                return values
        if None not in texts and key.is_integer:
            with suppress(ValueError, OverflowError):
                numbers = list(map(int, texts))
                if list(map(str, numbers)) == texts:
                    return np.array(numbers, np.int64)
        for row, text in enumerate(texts):
            if fault := _key_fault(text, key):
                raise SourceError(
                    f"{self.source}, row {position + row + 1:,}: the key {key.name!r} {fault}"
                )
        return values


def _key_fault(text: str | None, key: Key) -> str | None:
    if text is None:
        return "is null"
    if len(text.encode()) > MAX_KEY_BYTES or "\0" in text:
        return f"is longer than {MAX_KEY_BYTES:,} bytes, or holds a NUL character"
    if key.is_integer:
        is_plain = re.fullmatch("0|-?[1-9][0-9]{0,18}", text)
        if not is_plain or not -(2**63) <= int(text) < 2**63:
            return f"is {text!r}, but this tree's keys are 64-bit integers"
    return None


def usable(layout: Layout, batch: Batch) -> Flags:
    """The rows that count: those with every value, or with any category, and with weight."""
    values = batch.values
    if layout.is_numeric:
        rows: Any = np.ones(len(batch), bool)
        if len(batch) and np.isnan(values.min()):
            rows = ~np.isnan(values).any(axis=1)
    else:
        rows = values.astype(bool).any(axis=1)
    return rows if batch.weights is None else rows & (batch.weights > 0)


def only(batch: Batch, rows: Flags) -> Batch:
    return batch if rows.all() else batch[rows]


def default_batch_size(layout: Layout) -> int:
    """Rows to hold in memory at once."""
    return max(min(2_000_000 // layout.width, 250_000), 250)


class Reading:
    """`digested` is for a source that is to be recognised by its rows."""

    def __init__(self, rules: RowRules, *, digested: bool = True) -> None:
        self.rules = rules
        self._digested = digested
        self._spool = RowSpool()
        # Where a cursor stood before and after these rows, if one read them.
        self.cursor_moves: tuple[dict[str, Any], dict[str, Any]] | None = None
        self.clear()

    def clear(self, after: Content | None = None, opening: str | None = None) -> None:
        """Begin again: with no rows, or with the tail of a source whose other rows are known."""
        self.first_row = after.n_rows if after else 0
        self.n_incomplete = 0
        self._spool.close()
        self._spool = RowSpool(self.first_row)
        self._digests = [after.rows_digest if after else ""]  # Up to each batch in the spool.
        self._opening = Opening(opening)
        self._holes = np.zeros(self.rules.layout.width, np.int64)
        self._sums = np.zeros(self.rules.layout.width)

    @property
    def n_rows(self) -> int:
        return self._spool.starts[-1]

    @property
    def digest(self) -> str:
        return self._digests[-1]

    @property
    def opening(self) -> str | None:
        return self._opening.digest

    @property
    def is_distinctive(self) -> bool:
        return self.opening is not None

    def read(self, batches: Iterable[Batch]) -> None:
        with track(f"Reading {self.rules.source}") as advance:
            for batch in filter(len, batches):
                self._add(batch)
                advance(len(batch))
        rules, count = self.rules, self.n_rows - self.first_row
        if rules.missing == "mean" and rules.means is None and count:
            if (empty := np.flatnonzero(self._holes == count)).size:
                name = rules.layout.feature_names[empty[0]]
                raise SourceError(
                    f"column {name!r} of {rules.source} has no values to take a mean of"
                )
            self.rules = replace(rules, means=(self._sums / (count - self._holes)).tolist())

    def _add(self, batch: Batch) -> None:
        rules = self.rules
        batch, holes = rules.checked(batch, self.n_rows)
        if holes is not None:
            self._holes += holes.sum(axis=0)
        if holes is not None or batch.weights is not None:
            # A weight of 0 is meant, so it does not count as missing.
            weights = (
                None if batch.weights is None else np.where(batch.weights == 0, 1, batch.weights)
            )
            values = batch.values if rules.missing == "skip" else np.ones((len(batch), 1))
            self.n_incomplete += int((~usable(rules.layout, Batch(values, [], weights))).sum())
        if rules.missing == "mean" and rules.means is None:
            self._sums += np.nansum(batch.values, axis=0)
        self._opening.update(batch)
        if self._digested:
            self._digests.append(extended(self.digest, self.n_rows, batch))
        self._spool.append(batch)

    @property
    def missing_counts(self) -> dict[str, int]:
        names = self.rules.layout.feature_names
        return {names[column]: int(self._holes[column]) for column in np.flatnonzero(self._holes)}

    def require_enough_values(self, max_missing: float, source_rows: int, earlier: int = 0) -> None:
        """`earlier` counts the source's incomplete rows that were not read this time."""
        if (count := self.n_incomplete + earlier) > max_missing * source_rows:
            worst = sorted(self.missing_counts.items(), key=lambda item: -item[1])[:5]
            columns = ", ".join(f"{name!r}: {count:,}" for name, count in worst) or "the weight"
            raise SourceError(
                f"{count:,} of the {source_rows:,} rows of {self.rules.source} miss a "
                f"value ({columns}), more than --max-missing {max_missing:g}; exclude those "
                "columns, fill them with --missing mean, or raise --max-missing"
            )

    def digests_at(self, lengths: Iterable[int]) -> dict[int, str]:
        """The digest of the first n rows, for each n that this reading reaches."""
        starts, digests = self._spool.starts, {self.n_rows: self.digest}
        position, digest = -1, ""
        for length in sorted({n for n in lengths if self.first_row <= n < self.n_rows}):
            part = bisect_right(starts, length) - 1
            if position < starts[part]:
                position, digest = starts[part], self._digests[part]
            if position < length:
                digest = extended(digest, position, self._spool.rows(position, length))
            position, digests[length] = length, digest
        return digests

    def digests_in_order(self, columns: Sequence[int], lengths: Iterable[int]) -> dict[int, str]:
        """As `digests_at`, had the features come in this order. A tail alone gives none."""
        digests, digest, position = {}, "", 0
        for length in sorted(n for n in lengths if n <= self.n_rows and not self.first_row):
            while position < length:
                stop = min(position + default_batch_size(self.rules.layout), length)
                batch = self._spool.rows(position, stop)
                batch = replace(batch, values=batch.values.take(columns, axis=1))
                digest, position = extended(digest, position, batch), stop
            digests[length] = digest
        return digests

    def key_batches(self) -> Iterator[list[Any]]:
        return (batch.keys for batch in self._spool.without_numbers())

    def batches(
        self, size: int | None = None, start: int = 0, stop: int | None = None
    ) -> Iterator[Batch]:
        """The rows from `start` on, with missing values filled."""
        assert start >= self.first_row
        size = size or default_batch_size(self.rules.layout)
        stop = self.n_rows if stop is None else stop
        for first in range(start, stop, size):
            yield self.rules.filled(self._spool.rows(first, min(first + size, stop)))

    def no_rows(self) -> Batch:
        layout = self.rules.layout
        values = np.empty((0, layout.width), float if layout.is_numeric else object)
        return Batch(values, [np.empty(0, object) for _ in layout.keys])

    def close(self) -> None:
        self._spool.close()
