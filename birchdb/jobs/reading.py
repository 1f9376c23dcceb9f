"""A source read once: every row checked, counted and spooled before anything is written."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from birchdb.arrays import Flags
from birchdb.errors import SourceError
from birchdb.limits import MAX_KEY_BYTES, MAX_MAGNITUDE, MAX_WEIGHT
from birchdb.progress import track
from birchdb.sources.fingerprint import RowsDigest, prefix_digests
from birchdb.sources.interface import Batch
from birchdb.sources.spool import Spool
from birchdb.store.layout import Key, Layout

# Two sources that begin with this many different rows in common are the same source.
_DISTINCTIVE_ROWS = 20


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
        for row, text in enumerate(texts):
            if fault := _key_fault(text, key):
                raise SourceError(
                    f"{self.source}, row {position + row + 1:,}: the key {key.name!r} {fault}"
                )
        return np.array(list(map(int, texts)), np.int64) if key.is_integer else values


def _key_fault(text: str | None, key: Key) -> str | None:
    if text is None:
        return "is null"
    if len(text.encode()) > MAX_KEY_BYTES or "\0" in text:
        return f"is longer than {MAX_KEY_BYTES:,} bytes, or holds a NUL character"
    if key.is_integer:
        is_plain = text.isascii() and text.removeprefix("-").isdecimal() and str(int(text)) == text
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


def joined(parts: list[Batch]) -> Batch:
    if len(parts) == 1:
        return parts[0]
    keys = [np.concatenate(column) for column in zip(*(part.keys for part in parts), strict=True)]
    weights = [part.weights for part in parts if part.weights is not None]
    values = np.concatenate([part.values for part in parts])
    return Batch(values, keys, np.concatenate(weights) if weights else None)


def in_sizes(batches: Iterable[Batch], size: int, start: int = 0) -> Iterator[Batch]:
    """The rows from `start` on, in batches of exactly `size` but for the last."""
    held: list[Batch] = []
    wanted = size
    for batch in batches:
        batch, start = batch[start:], max(start - len(batch), 0)
        while len(batch) >= wanted:
            whole, batch = joined([*held, batch[:wanted]]), batch[wanted:]
            held, wanted = [], size
            yield whole
        if len(batch):
            held.append(batch)
            wanted -= len(batch)
    if held:
        yield joined(held)


def default_batch_size(layout: Layout) -> int:
    return max(min(2_000_000 // layout.width, 250_000), 250)


class Reading:
    def __init__(self, rules: RowRules) -> None:
        self.rules = rules
        self.n_rows = 0
        self.is_distinctive = False
        self._spool: Spool[Batch] = Spool()
        self._digest = RowsDigest()
        self._holes = np.zeros(rules.layout.width, np.int64)
        self._sums = np.zeros(rules.layout.width)
        self._n_incomplete = 0
        self._first_rows: set[Any] = set()

    def read(self, batches: Iterable[Batch]) -> None:
        with track(f"Reading {self.rules.source}") as advance:
            for batch in batches:
                self._add(batch)
                advance(len(batch))
        rules = self.rules
        if rules.missing == "mean" and rules.means is None and self.n_rows:
            if (empty := np.flatnonzero(self._holes == self.n_rows)).size:
                name = rules.layout.feature_names[empty[0]]
                raise SourceError(
                    f"column {name!r} of {rules.source} has no values to take a mean of"
                )
            self.rules = replace(rules, means=(self._sums / (self.n_rows - self._holes)).tolist())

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
            self._n_incomplete += int((~usable(rules.layout, Batch(values, [], weights))).sum())
        if rules.missing == "mean" and rules.means is None:
            self._sums += np.nansum(batch.values, axis=0)
        if not self.is_distinctive:
            self._first_rows.update(map(repr, batch.values[:200, :64].tolist()))
            self.is_distinctive = len(self._first_rows) >= _DISTINCTIVE_ROWS
        self._digest.update(batch)
        self._spool.append(batch)
        self.n_rows += len(batch)

    @property
    def missing_counts(self) -> dict[str, int]:
        names = self.rules.layout.feature_names
        return {names[column]: int(self._holes[column]) for column in np.flatnonzero(self._holes)}

    def require_enough_values(self, max_missing: float, source_rows: int) -> None:
        if self._n_incomplete > max_missing * source_rows:
            worst = sorted(self.missing_counts.items(), key=lambda item: -item[1])[:5]
            columns = ", ".join(f"{name!r}: {count:,}" for name, count in worst) or "the weight"
            raise SourceError(
                f"{self._n_incomplete:,} of the {source_rows:,} rows of {self.rules.source} miss a "
                f"value ({columns}), more than --max-missing {max_missing:g}; exclude those "
                "columns, fill them with --missing mean, or raise --max-missing"
            )

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    def digests_at(self, lengths: Iterable[int]) -> dict[int, str]:
        shorter = [length for length in lengths if 0 < length < self.n_rows]
        return {**prefix_digests(self._spool, shorter), self.n_rows: self.digest}

    def keys(self) -> Iterator[list[Any]]:
        return (batch.keys for batch in self._spool)

    def batches(self, size: int | None = None, start: int = 0) -> Iterator[Batch]:
        """The rows from `start` on, with missing values filled."""
        size = size or default_batch_size(self.rules.layout)
        return map(self.rules.filled, in_sizes(self._spool, size, start))

    def batches_as_read(self) -> Iterator[Batch]:
        return map(self.rules.filled, self._spool)

    def no_rows(self) -> Batch:
        layout = self.rules.layout
        values = np.empty((0, layout.width), float if layout.is_numeric else object)
        return Batch(values, [np.empty(0, object) for _ in layout.keys])

    def close(self) -> None:
        self._spool.close()
