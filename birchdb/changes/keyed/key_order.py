"""A source's rows in batches that each cover a narrow range of keys.

A batch of scattered keys rewrites nearly every page of the stored rows, so that a load would
take time in the square of its size.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from birchdb.arrays import Flags
from birchdb.changes.bins import Bins
from birchdb.changes.parsed import ParsedRows, default_batch_size
from birchdb.encoding.encoder import only
from birchdb.sources.interface import Batch
from birchdb.store.rows import key_order

_MOST_RANGES = 256
_RANGES_PER_BATCH = 4
_SAMPLE_KEYS = 10_000


def by_key_range(parsed: ParsedRows, wanted: Flags | None, size: int) -> Iterator[Batch]:
    """The wanted rows, or all. Each batch is sorted, however a database came to find its rows."""
    return (batch[key_order(batch.keys)] for batch in _in_ranges(parsed, wanted, size))


def _in_ranges(parsed: ParsedRows, wanted: Flags | None, size: int) -> Iterator[Batch]:
    """Their order does not depend on which are wanted."""
    usual = default_batch_size(parsed.layout)
    bounds = _bounds(parsed, usual) if parsed.n_rows > usual else None
    if bounds is None:
        yield from _chosen(parsed, wanted, size)
        return
    with closing(Bins(len(bounds) + 1)) as bins:
        for batch in _chosen(parsed, wanted, usual):
            bins.deal(batch, np.searchsorted(bounds, batch.keys[0]))
        yield from _resized((piece for n in range(bins.count) for piece in bins.pieces(n)), size)


def _bounds(parsed: ParsedRows, batch_rows: int) -> Any:
    """Values of the first key column that part the rows evenly. None if those are in order."""
    step = parsed.n_rows // _SAMPLE_KEYS + 1
    sample = np.concatenate([keys[0][::step].copy() for keys in parsed.key_batches()])
    ascending = np.sort(sample)
    if (sample == ascending).all() or (sample == ascending[::-1]).all():
        return None
    count = min(_RANGES_PER_BATCH * parsed.n_rows // batch_rows, _MOST_RANGES)
    return ascending[np.arange(1, count) * len(sample) // count]


def _chosen(parsed: ParsedRows, wanted: Flags | None, size: int) -> Iterator[Batch]:
    if wanted is None:
        return parsed.batches(size)
    step = default_batch_size(parsed.layout)
    starts = range(0, parsed.n_rows, step)
    pairs = zip(starts, parsed.batches(step), strict=True)
    return _resized((only(batch, wanted[start : start + step]) for start, batch in pairs), size)


def _resized(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    parts: list[Batch] = []
    room = size
    for batch in batches:
        while len(batch) >= room:
            yield Batch.joined([*parts, batch[:room]])
            parts, batch, room = [], batch[room:], size
        if len(batch):
            parts.append(batch)
            room -= len(batch)
    if parts:
        yield Batch.joined(parts)
