"""Keyed sources: new rows are added, changed rows move, and rows that are gone leave."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from birchdb.arrays import Flags
from birchdb.changes.digests import value_digests
from birchdb.changes.keyed import comparison
from birchdb.changes.keyed.key_order import by_key_range
from birchdb.changes.load import Load
from birchdb.changes.parsed import default_batch_size
from birchdb.changes.spool import Spool
from birchdb.encoding.encoder import only, usable
from birchdb.errors import SourceError
from birchdb.handle.open_tree import Access, Writer
from birchdb.progress import track
from birchdb.sources.interface import Batch, Source
from birchdb.sources.table import TableSource
from birchdb.store import marks
from birchdb.store.marks import KEYED_ROWS, Mark
from birchdb.store.rows import NO_ENTRY, Keys, KeySet, RowStore, StoredRows

_FEW = 10  # Against this many times as many stored rows, it is quicker to look each key up.


class Sync:
    """First `read`, while the source is open; then `apply`, which refuses before it writes."""

    def __init__(self, load: Load, known: Mark | None) -> None:
        self._load = load
        self._stamp = known.rows_done if known else 0
        self._absent: Spool[Keys] = Spool()
        self._differs: Flags | None = None  # Which of the rows read; None for all.
        self._is_compared = False
        self._has_unique_keys = False

    def read(self, source: Source) -> None:
        load, layout, selection = self._load, self._load.plan.layout, self._load.plan.selection
        self._has_unique_keys = isinstance(source, TableSource) and source.table.is_unique(
            selection.keys
        )
        if not (isinstance(source, TableSource) and self._can_compare_in_sql(source)):
            load.reading.read(source.batches(selection))
            load.require_enough_values(load.reading.n_rows)
            return
        table = source.table
        rows = RowStore(table.tx, load.tree.record.tree_id, layout)
        compared = {f"f{position}": name for position, name in enumerate(selection.features)}
        compared |= {"weight": selection.weight} if selection.weight else {}
        chunks = table.read_differing(
            source.fields(selection),
            source.rows_at_once(selection),
            rows.name,
            selection.keys,
            compared,
        )
        load.reading.read(source.batch(chunk, selection, 0) for chunk in chunks)
        keys = KeySet(table.tx, layout, table.keys_query(selection.keys))
        if not self._has_unique_keys and (repeat := keys.first_repeat()):
            raise comparison.repeated_key(source.name, repeat)
        source_rows = table.count()
        load.require_enough_values(source_rows)
        self._is_compared = True
        if load.job.verb != "insert":
            self._note_absent(rows, keys.absent_from(rows), source_rows)

    def _can_compare_in_sql(self, source: TableSource) -> bool:
        """A table beside the stored rows is compared where it lies; only what differs is read."""
        load, table = self._load, source.table
        layout, selection = load.plan.layout, load.plan.selection
        return (
            load.input.store is load.tree.store
            and load.tree.record.layout is not None
            and layout.has_value_columns
            and [key.is_integer for key in layout.keys]
            == list(map(table.is_integer, selection.keys))
            and all(table.columns[name].kind != "text" for name in selection.features)
        )

    def _compare_by_digest(self) -> None:
        load, reading = self._load, self._load.reading
        if load.tree.record.layout is None or load.job.verb == "insert":
            if not self._has_unique_keys:
                comparison.require_unique_keys(reading)
            return
        is_snapshot = load.report.mode == "snapshot"
        with load.tree.reading() as access:
            rows = access.rows
            if not is_snapshot and _FEW * reading.n_rows < (stored := rows.count()):
                comparison.require_unique_keys(reading)
                found = sum(len(rows.find(keys)[0]) for keys in reading.key_batches())
                load.report.absent = stored - found
                return
            self._differs, is_absent = comparison.compare(
                reading, rows.digests(in_order=is_snapshot)
            )
            if not is_snapshot:
                load.report.absent = int(is_absent.sum())
            elif is_absent.any():
                self._note_absent(rows, _keys_where(rows, is_absent), reading.n_rows)

    def _note_absent(self, rows: RowStore, chunks: Iterable[Keys], source_rows: int) -> None:
        load, absent = self._load, 0
        for chunk in chunks:
            absent += len(chunk[0])
            if load.report.mode == "snapshot":
                self._absent.append(chunk)
        if load.report.mode != "snapshot":
            load.report.absent = absent
            return
        limit = 0.2 if load.options.max_delete is None else load.options.max_delete
        if absent and absent > limit * (stored := rows.count()):
            raise SourceError(
                f"{load.input.name} has {source_rows:,} rows, and lacks {absent:,} of the "
                f"{stored:,} stored ones: more than --max-delete {limit:g}. Nothing was changed. "
                "If they are really gone, raise --max-delete"
            )

    def apply(self, *, dry_run: bool) -> None:
        with closing(self._absent):
            if not self._is_compared:
                self._compare_by_digest()
            if dry_run:
                self._rehearse()
            else:
                self._write()

    def _batches(self) -> Iterator[Batch]:
        load = self._load
        size = load.options.batch_size or min(default_batch_size(load.plan.layout), 100_000)
        return by_key_range(load.reading, self._differs, size)

    def _write(self) -> None:
        load, report, was_empty = self._load, self._load.report, self._stamp == 0
        count = load.reading.n_rows if self._differs is None else int(self._differs.sum())
        with load.commits() as begin, track("Adding rows", count) as advance:
            for keys in self._absent:
                with begin() as writer, self._watching(writer):
                    load.tally(writer, deleted=delete_rows(writer, keys))
            for number, batch in enumerate(self._batches()):
                with begin() as writer, self._watching(writer) as is_alone:
                    if not number:
                        writer.rows.expect(count)
                    counts = upsert_rows(writer, [batch], are_new=was_empty and is_alone)
                    load.tally(writer, **counts)
                advance(len(batch))
            with begin() as writer:
                writer.rows.index_by_entry()
                mark = marks.find_mark(writer.tx, writer.tree_id, KEYED_ROWS)
                # A file with rows to report each time is read each time.
                if mark.rows_done == self._stamp and not (report.absent or report.missing):
                    digest = load.input.file_print[1]
                    marks.save_mark(writer.tx, writer.tree_id, replace(mark, path=digest))

    @contextmanager
    def _watching(self, writer: Writer) -> Iterator[bool]:
        """Keep up with the stamp for as long as no other job changes the rows."""
        is_alone = _stamp(writer) == self._stamp
        yield is_alone
        self._stamp = _stamp(writer) if is_alone else -1

    def _rehearse(self) -> None:
        load = self._load
        if load.tree.record.layout is None:
            load.append(None, self._batches())
            return
        with load.tree.reading() as access:
            for keys in self._absent:
                load.tally(
                    None, deleted=int((access.rows.find(keys)[1].entry_ids != NO_ENTRY).sum())
                )
            for batch in self._batches():
                load.tally(None, **_Changes(access, batch).counts)


def _keys_where(rows: RowStore, flags: Flags) -> Iterator[Keys]:
    """The flags are in the order of the stored keys."""
    for keys, _ in rows.digests(in_order=True):
        chosen, flags = flags[: len(keys[0])], flags[len(keys[0]) :]
        if chosen.any():
            yield [key[chosen] for key in keys]


class _Changes:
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


def upsert_rows(writer: Writer, batches: Iterable[Batch], *, are_new: bool = False) -> Counter[str]:
    """No key may come twice. `are_new` vouches that none is stored."""
    counts: Counter[str] = Counter()
    with ExitStack() as unwritten:
        summary = None
        for batch in batches:
            changes = _Changes(writer, batch, are_new=are_new)
            if summary is not None and len(changes.outgoing.entry_ids):
                unwritten.close()  # Stored rows find their entries only by stored forwards.
                summary, changes = None, _Changes(writer, batch)
            counts.update(changes.counts)
            if not len(rows := changes.incoming):
                continue
            if summary is None:
                summary = unwritten.enter_context(writer.summary())
            _take_out(writer, summary, changes.outgoing)
            ids = np.full(len(rows), NO_ENTRY)
            if len(held := only(rows, changes.is_held)):
                ids[changes.is_held] = summary.insert(held.values, held.weights, want_ids=True)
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
    writer.labels.recount(writer.record.run_id)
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
            summary.replace(imprecise, writer.rows.sums(imprecise))


def _stamp(access: Access) -> int:
    return marks.find_mark(access.tx, access.tree_id, KEYED_ROWS).rows_done


def _next_stamp(writer: Writer) -> int:
    stamp = _stamp(writer) + 1
    marks.save_mark(writer.tx, writer.tree_id, Mark(KEYED_ROWS, rows_done=stamp))
    return stamp
