"""Rows added, moved and taken out by key, in the summary and in the stored rows together."""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np

from birchdb.arrays import Flags
from birchdb.changes.digests import value_digests
from birchdb.encoding.encoder import only, usable
from birchdb.handle.open_tree import Access, Writer
from birchdb.sources.interface import Batch
from birchdb.store import marks
from birchdb.store.rows import NO_ENTRY, Keys, StoredRows


class _Edits:
    """A batch, set against the stored rows that have its keys."""

    def __init__(self, access: Access, batch: Batch, *, are_new: bool = False) -> None:
        positions, stored = access.rows.find([key[:0] if are_new else key for key in batch.keys])
        same = _equal(stored.values, batch.values[positions]).all(axis=1)
        same &= _equal(stored.weights, 1.0 if batch.weights is None else batch.weights[positions])
        self.outgoing = stored[~same]
        differs, was_held = np.ones(len(batch), bool), np.zeros(len(batch), bool)
        differs[positions[same]] = False
        was_held[positions] = stored.entry_ids != NO_ENTRY
        is_held = usable(access.record.shape, batch)
        self.incoming, self.is_held = only(batch, differs), is_held[differs]
        self.counts = {
            "added": int((is_held & ~was_held).sum()),
            "updated": int((is_held & was_held & differs).sum()),
            "deleted": int((was_held & ~is_held).sum()),
            "skipped": int((~is_held).sum()),
        }


def _equal(old: Any, new: Any) -> Flags:
    return np.asarray((old == new) | ((old != old) & (new != new)), bool)


def count_edits(access: Access, added: Iterable[Batch], removed: Iterable[Batch]) -> Counter[str]:
    """What `upsert_rows` and `delete_rows` would do."""
    held = (access.rows.find(batch.keys)[1].entry_ids != NO_ENTRY for batch in removed)
    counts = Counter(deleted=sum(int(rows.sum()) for rows in held))
    for batch in added:
        counts.update(_Edits(access, batch).counts)
    return counts


def upsert_rows(writer: Writer, batches: Iterable[Batch], *, are_new: bool = False) -> Counter[str]:
    """No key may come twice. `are_new` vouches that none is stored."""
    counts: Counter[str] = Counter()
    with ExitStack() as unwritten:
        summary = None
        for batch in batches:
            edits = _Edits(writer, batch, are_new=are_new)
            if summary is not None and len(edits.outgoing.entry_ids):
                unwritten.close()  # Stored rows find their entries only by stored forwards.
                summary, edits = None, _Edits(writer, batch)
            counts.update(edits.counts)
            if not len(rows := edits.incoming):
                continue
            if summary is None:
                summary = unwritten.enter_context(writer.summary())
            _take_out(writer, summary, edits.outgoing)
            ids = np.full(len(rows), NO_ENTRY)
            if len(held := only(rows, edits.is_held)):
                ids[edits.is_held] = summary.insert(held.values, held.weights, want_ids=True)
            stamp, digests = _next_stamp(writer), value_digests(rows)
            writer.rows.add(rows.keys, ids, stamp, digests, rows.weights, rows.values)
    return counts


def delete_rows(writer: Writer, keys: Keys) -> int:
    """Returns how many rows left the summary."""
    # A key that is given twice must not have its row taken out twice.
    firsts = {key: row for row, key in enumerate(zip(*(key.tolist() for key in keys), strict=True))}
    _, stored = writer.rows.find([key[list(firsts.values())] for key in keys])
    with writer.summary() as summary:
        _take_out(writer, summary, stored)
    _next_stamp(writer)
    writer.labels.delete_keys(keys)
    return int((stored.entry_ids != NO_ENTRY).sum())


def _take_out(writer: Writer, summary: Any, stored: StoredRows) -> None:
    if not len(stored.entry_ids):
        return
    writer.rows.delete(stored.keys)
    held = stored[stored.entry_ids != NO_ENTRY]
    if len(held.entry_ids):
        imprecise = np.unique(summary.remove(held.entry_ids, held.values, held.weights))
        if len(imprecise):  # Subtraction has lost too many of their digits.
            writer.rows.index_by_entry()
            summary.add_up_again(imprecise)


def _next_stamp(writer: Writer) -> int:
    stamp = marks.rows_stamp(writer.tx, writer.tree_id) + 1
    marks.save_stamp(writer.tx, writer.tree_id, stamp)
    return stamp
