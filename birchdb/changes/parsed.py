"""A source read once: every row checked, counted and spooled before anything is written."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import numpy as np

from birchdb.changes.digests import Opening, extended
from birchdb.changes.inputs import Input
from birchdb.changes.spool import RowSpool
from birchdb.encoding.encoder import Encoder, usable
from birchdb.encoding.plan import selection_for
from birchdb.errors import SourceError
from birchdb.handle.open_tree import OpenTree
from birchdb.progress import track
from birchdb.sources.interface import Batch
from birchdb.store.layout import Layout
from birchdb.store.marks import Content


def default_batch_size(layout: Layout) -> int:
    """Rows to hold in memory at once."""
    return max(min(2_000_000 // layout.width, 250_000), 250)


class ParsedRows:
    """`digested` is for a source that is to be recognised by its rows."""

    def __init__(self, encoder: Encoder, *, digested: bool = True) -> None:
        self.encoder = encoder
        self._digested = digested
        self._spool = RowSpool()
        self.clear()

    def clear(self, after: Content | None = None, opening: str | None = None) -> None:
        """Begin again: with no rows, or with the tail of a source whose other rows are known."""
        self.first_row = after.n_rows if after else 0
        self.n_incomplete = 0
        self._spool.close()
        self._spool = RowSpool(self.first_row)
        self._digests = [after.rows_digest if after else ""]  # Up to each batch in the spool.
        self._opening = Opening(opening)
        self._holes = np.zeros(self.encoder.layout.width, np.int64)
        self._sums = np.zeros(self.encoder.layout.width)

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
        with track(f"Reading {self.encoder.source}") as advance:
            for batch in filter(len, batches):
                self._add(batch)
                advance(len(batch))
        encoder, count = self.encoder, self.n_rows - self.first_row
        if encoder.missing == "mean" and encoder.means is None and count:
            if (empty := np.flatnonzero(self._holes == count)).size:
                name = encoder.layout.feature_names[empty[0]]
                raise SourceError(
                    f"column {name!r} of {encoder.source} has no values to take a mean of"
                )
            self.encoder = replace(encoder, means=(self._sums / (count - self._holes)).tolist())

    def _add(self, batch: Batch) -> None:
        encoder = self.encoder
        batch, holes = encoder.checked(batch, self.n_rows)
        if holes is not None:
            self._holes += holes.sum(axis=0)
        if holes is not None or batch.weights is not None:
            # A weight of 0 is meant, so it does not count as missing.
            weights = (
                None if batch.weights is None else np.where(batch.weights == 0, 1, batch.weights)
            )
            values = batch.values if encoder.missing == "skip" else np.ones((len(batch), 1))
            self.n_incomplete += int((~usable(encoder.layout, Batch(values, [], weights))).sum())
        if encoder.missing == "mean" and encoder.means is None:
            self._sums += np.nansum(batch.values, axis=0)
        self._opening.update(batch)
        if self._digested:
            self._digests.append(extended(self.digest, self.n_rows, batch))
        self._spool.append(batch)

    @property
    def missing_counts(self) -> dict[str, int]:
        names = self.encoder.layout.feature_names
        return {names[column]: int(self._holes[column]) for column in np.flatnonzero(self._holes)}

    def require_enough_values(self, max_missing: float, source_rows: int, earlier: int = 0) -> None:
        """`earlier` counts the source's incomplete rows that were not read this time."""
        if (count := self.n_incomplete + earlier) > max_missing * source_rows:
            worst = sorted(self.missing_counts.items(), key=lambda item: -item[1])[:5]
            columns = ", ".join(f"{name!r}: {count:,}" for name, count in worst) or "the weight"
            raise SourceError(
                f"{count:,} of the {source_rows:,} rows of {self.encoder.source} miss a "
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
                stop = min(position + default_batch_size(self.encoder.layout), length)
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
        size = size or default_batch_size(self.encoder.layout)
        stop = self.n_rows if stop is None else stop
        for first in range(start, stop, size):
            yield self.encoder.filled(self._spool.rows(first, min(first + size, stop)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spool.close()


def read_whole(tree: OpenTree, found: Input, cleanup: ExitStack) -> ParsedRows:
    rows = cleanup.enter_context(ParsedRows(Encoder.stored(tree.record, found.name)))
    with found.opened(tree.record.shape.kind) as source:
        rows.read(source.batches(selection_for(tree.record, source)))
    return rows


def numbered(batches: Iterable[Batch], before: int = 0) -> Iterator[Batch]:
    """Rows without a key take their numbers as one."""
    for batch in batches:
        yield batch if batch.keys else replace(batch, keys=[before + 1 + np.arange(len(batch))])
        before += len(batch)
