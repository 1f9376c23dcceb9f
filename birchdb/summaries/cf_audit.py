"""Comparing a keyed CF-tree's entries with its stored rows."""

from contextlib import suppress

import numpy as np

from birchdb.arrays import Flags
from birchdb.cf.features import Features
from birchdb.errors import CorruptionError
from birchdb.store import audit
from birchdb.store.pages import page_reads
from birchdb.summaries.interface import TreeAccess

_MOST_OF_A_KIND = 20
_TOLERANCE = 1e-6
_LAST_DIGITS = 1e-11
_VALUES_IN_MEMORY = 2**21


def row_faults(access: TreeAccess) -> list[str]:
    if not access.record.shape.tracks_rows:
        return []
    faults = list(entries_unlike_their_rows(access).values())
    if (unlisted := len(faults) - _MOST_OF_A_KIND) > 0:
        faults[_MOST_OF_A_KIND:] = [f"and {unlisted:,} more entries differ from their rows"]
    return faults


def entries_unlike_their_rows(access: TreeAccess) -> dict[int, str]:
    """A keyed tree's entries that are not the sum of their stored rows, and how they differ."""
    encoding, faults = access.encoding, {}
    for entry_id, held, stored in audit.miscounted_entries(access.tx, access.tree_id):
        faults[entry_id] = (
            f"entry {entry_id} counts {held:g} rows, and {stored:g} are stored for it"
        )
    with suppress(CorruptionError), np.errstate(all="ignore"):  # The pages' check names those.
        chunks = page_reads.leaf_chunks(access.tx, access.tree_id, encoding.width)
        # One scan of the rows is several times quicker than finding each entry's by the index.
        are_all = 0 < access.size().n_entries * encoding.width <= _VALUES_IN_MEMORY
        if are_all and (parts := list(chunks)):
            id_parts, cf_parts = zip(*parts, strict=True)
            chunks = iter([(np.concatenate(id_parts), Features.concatenate(cf_parts))])
        for ids, entries in chunks:
            sums = access.rows.sums(ids, encoding.points, are_all=are_all)
            for entry_id in ids[~_are_close(entries, sums)].tolist():
                faults.setdefault(entry_id, f"entry {entry_id} is not the sum of its stored rows")
    return faults


def _are_close(entries: Features, sums: Features) -> Flags:
    spread = np.sqrt(sums.variance)
    blur = _LAST_DIGITS * np.abs(sums.mean) + _TOLERANCE * spread
    is_close = np.abs(entries.mean - sums.mean) <= blur
    is_close &= np.abs(np.sqrt(entries.variance) - spread) <= blur
    return np.asarray(is_close.all(axis=1) & np.isclose(entries.n, sums.n, _TOLERANCE, 0))
