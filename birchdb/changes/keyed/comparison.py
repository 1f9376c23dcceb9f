"""A source's keys, set against each other and against the stored rows by their 128-bit hashes.

The hashes wait on disk, so memory grows by only a flag for each row.
"""

from collections.abc import Iterable
from contextlib import closing
from typing import Any

import numpy as np

from birchdb.arrays import Flags, Ints
from birchdb.changes.bins import Bins
from birchdb.changes.digests import Hashes, key_hashes, value_digests
from birchdb.changes.parsed import ParsedRows
from birchdb.errors import SourceError
from birchdb.store.rows import Keys

_ROWS_PER_BIN = 2**18
_MOST_BINS = 1024
_RECORD = np.dtype(
    [("key", np.uint64), ("rest", np.uint64), ("digest", np.int64), ("position", np.int64)]
)

Digested = Iterable[tuple[Keys, Ints | int]]


def repeated_key(source: str, key: tuple[Any, ...]) -> SourceError:
    shown = ", ".join(map(repr, key))
    return SourceError(f"{source} has the key {shown} more than once; a key must be unique")


def require_unique_keys(parsed: ParsedRows) -> None:
    if not parsed.layout.keys or parsed.n_rows < 2:
        return
    with closing(_bins_for(parsed)) as bins:
        _deal(bins, ((keys, 0) for keys in parsed.key_batches()))
        for number in range(bins.count):
            _require_no_repeat(parsed, np.sort(_records(bins, number)["key"]))


def compare(parsed: ParsedRows, stored: Digested) -> tuple[Flags, Flags]:
    """Which of the source's rows are not stored as they are, and which stored keys it lacks.

    A key that the source repeats is an error.
    """
    with closing(_bins_for(parsed)) as ours, closing(Bins(ours.count)) as theirs:
        digested = ((batch.keys, value_digests(batch)) for batch in parsed.batches())
        differs = np.ones(_deal(ours, digested), bool)
        is_absent = np.ones(_deal(theirs, stored), bool)
        for number in range(ours.count):
            rows = _by_key(_records(ours, number))
            keys = rows["key"].copy()
            _require_no_repeat(parsed, keys)
            for piece in map(_by_key, theirs.pieces(number) if len(rows) else ()):
                partners = rows.take(np.searchsorted(keys, piece["key"]), mode="clip")
                is_there = (partners["key"] == piece["key"]) & (partners["rest"] == piece["rest"])
                is_absent[piece["position"][is_there]] = False
                is_same = is_there & (partners["digest"] == piece["digest"])
                differs[partners["position"][is_same]] = False
    return differs, is_absent


def _bins_for(parsed: ParsedRows) -> Bins:
    return Bins(min(parsed.n_rows // _ROWS_PER_BIN + 1, _MOST_BINS))


def _deal(bins: Bins, chunks: Digested) -> int:
    """Returns the number of rows."""
    count = 0
    for keys, digests in chunks:
        records = np.empty(len(keys[0]), _RECORD)
        records["key"], records["rest"] = key_hashes(keys)
        records["digest"] = digests
        records["position"] = np.arange(count, count + len(records))
        bins.deal(records, records["key"] % bins.count)
        count += len(records)
    return count


def _records(bins: Bins, number: int) -> Any:
    return np.concatenate([np.empty(0, _RECORD), *bins.pieces(number)])


def _by_key(records: Any) -> Any:
    return records.take(np.argsort(records["key"]))


def _require_no_repeat(parsed: ParsedRows, ascending: Hashes) -> None:
    """Equal hashes only raise the suspicion. The keys themselves decide."""
    suspects, seen = ascending[1:][ascending[1:] == ascending[:-1]], set()
    for keys in parsed.key_batches() if len(suspects) else ():
        rows = np.isin(key_hashes(keys)[0], suspects)
        for key in zip(*(column[rows].tolist() for column in keys), strict=True):
            if key in seen:
                raise repeated_key(parsed.encoder.source, key)
            seen.add(key)
