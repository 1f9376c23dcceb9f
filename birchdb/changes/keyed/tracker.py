"""Keyed sources: new rows are added, changed rows move, and rows that are gone leave."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from birchdb.arrays import Flags
from birchdb.changes.change import Change
from birchdb.changes.inputs import Input
from birchdb.changes.keyed import comparison
from birchdb.changes.keyed.key_order import by_key_range
from birchdb.changes.keyed.real_keys import respell_real_keys
from birchdb.changes.keyed.stored import stored_pages
from birchdb.changes.load import Load
from birchdb.changes.parsed import ParsedRows, default_batch_size, read_whole
from birchdb.changes.spool import Spool
from birchdb.changes.tracker import PositionOf, Span, Work
from birchdb.errors import SourceError
from birchdb.handle.open_tree import OpenTree, Writer
from birchdb.sources.interface import Batch, Selection
from birchdb.sources.table import TableSource
from birchdb.store.marks import KEYED_ROWS, rows_stamp, save_stamp
from birchdb.store.rows import Keys, KeySet, RowStore, StoredRows

_MOST_ROWS = 100_000  # In a commit, since each is stored while the write lock is held.
_FEW = 10  # Against this many times as many stored rows, it is quicker to look each key up.


@dataclass
class KeyedTracker:
    """Without a source, its rows are the stored ones."""

    tree: OpenTree
    cleanup: ExitStack
    found: Input | None
    loaded: tuple[int, ParsedRows] | None = None  # A stamp, and all its rows, still spooled.

    def changes(self, load: Load) -> Iterator[Change]:
        respell_real_keys(load)
        return Sync(load, self.cleanup).changes()

    def since(self, position_of: PositionOf, work: Work) -> Iterator[Span]:
        if self.found:
            yield self._of_source(self.found, work)
            return
        since = (position_of(KEYED_ROWS) or {}).get("stamp", 0)
        pages: Iterable[StoredRows] = stored_pages(self.tree.reading, with_vectors=False)
        with self.tree.reading() as access:
            position = {"stamp": rows_stamp(access.tx, access.tree_id)}
            if since:
                pages = tail = self.cleanup.enter_context(closing(Spool[StoredRows]()))
                for page in access.rows.stamped_after(since):
                    tail.append(page)
        if self.loaded and not since and self.loaded[0] == position["stamp"]:
            rows = self.loaded[1]
            batches = by_key_range(rows, None, default_batch_size(rows.layout))
            yield Span(KEYED_ROWS, work(batches), rows.n_rows, position, True)
            return
        inside = (page.without_outside() for page in pages)
        results = work(
            filter(len, (Batch(each.values, each.keys, each.weights) for each in inside))
        )
        yield Span(KEYED_ROWS, results, None, position, not since, is_spooled=False)

    def _of_source(self, found: Input, work: Work) -> Span:
        """What is in memory has no name of its own, so it adds to the labels of the last such."""
        rows = read_whole(self.tree, found, self.cleanup)
        comparison.require_unique_keys(rows)
        is_whole = bool(found.address and rows.n_rows)
        return Span(found.name, work(rows.batches()), rows.n_rows, {}, is_whole)


class Sync:
    """One comparison of a source with the stored rows."""

    def __init__(self, load: Load, cleanup: ExitStack) -> None:
        self._load = load
        self._cleanup = cleanup
        self._absent: Iterable[Keys] = ()
        self._stamp = 0
        if load.tree.is_stored:
            with load.tree.reading() as access:
                self._stamp = rows_stamp(access.tx, access.tree_id)
        self._was_empty = not self._stamp

    @property
    def batch_size(self) -> int:
        load = self._load
        return load.options.batch_size or min(default_batch_size(load.plan.layout), _MOST_ROWS)

    def is_alone(self, writer: Writer) -> bool:
        return rows_stamp(writer.tx, writer.tree_id) == self._stamp

    def changes(self) -> Iterator[Change]:
        load = self._load
        rows, differs = self._read()
        load.n_due = rows.n_rows if differs is None else int(differs.sum())
        for keys in self._absent:
            yield Change(self.move, removed=[Batch(np.empty((len(keys[0]), 0)), keys)])
        batches = by_key_range(rows, differs, self.batch_size)
        together = max(min(load.rows_per_commit, _MOST_ROWS) // self.batch_size, 1)
        for number, some in enumerate(iter(lambda: list(islice(batches, together)), [])):
            yield Change(partial(self.move, expected=0 if number else load.n_due), some)
        yield Change(self._finish)
        if self._was_empty and not load.plan.layout.time:
            load.spooled = self._stamp, rows

    def _read(self) -> tuple[ParsedRows, Flags | None]:
        """The rows, and which of them differ from the stored ones; None for all."""
        load = self._load
        load.input.look_again()
        with load.opened(load.input) as source:
            if isinstance(source, TableSource) and (rows := self._read_in_place(source)):
                return rows, None
            rows = self._cleanup.enter_context(ParsedRows(load.encoder))
            selection = load.plan.selection
            is_unique = isinstance(source, TableSource) and source.table.is_unique(selection.keys)
            rows.read(source.batches(selection))
        load.accept(rows, rows.n_rows)
        load.input.require_unchanged()
        if load.tree.record.layout and load.job.verb != "insert":
            return rows, self._compare_by_digest(rows)
        if not is_unique:
            comparison.require_unique_keys(rows)
        return rows, None

    def _read_in_place(self, source: TableSource) -> ParsedRows | None:
        """Only the rows that may differ, where the database can tell which those are."""
        if not self._can_compare_in_sql(source):
            return None
        parsed = self._cleanup.enter_context(ParsedRows(self._load.encoder))
        load, layout, selection = self._load, self._load.plan.layout, self._load.plan.selection
        table = source.table
        rows = RowStore(table.tx, load.tree.record.tree_id, layout)
        chunks = table.read_differing(
            source.fields(selection),
            source.rows_at_once(selection),
            rows.name,
            selection.keys,
            _compared(selection),
            _load_tree_code,
        )
        parsed.read(source.batch(chunk, selection, 0) for chunk in chunks)
        keys = KeySet(table.tx, layout, table.keys_query(selection.keys))
        if not table.is_unique(selection.keys) and (repeat := keys.first_repeat()):
            raise comparison.repeated_key(source.name, repeat)
        source_rows = table.count()
        load.accept(parsed, source_rows)
        if _FEW * parsed.n_rows < source_rows:  # Then counting is quicker than a second scan.
            n_new = parsed.n_rows - _count_stored(rows, parsed)
            if rows.count() + n_new == source_rows:
                return parsed
        self._note_absent(rows, keys.absent_from(rows), source_rows, rows.count)
        return parsed

    def may_differ(self, source: TableSource) -> str:
        """A condition that spares the reading of rows that are stored as they are."""
        load, table, selection = self._load, source.table, self._load.plan.selection
        if not (self._can_compare_in_sql(source) and table.is_unique(selection.keys)):
            return "1 = 1"
        stored = RowStore(table.tx, load.tree.record.tree_id, load.plan.layout).name
        return table.differs(stored, selection.keys, _compared(selection))

    def _can_compare_in_sql(self, source: TableSource) -> bool:
        """A table beside the stored rows is compared where it lies; only what differs is read."""
        load, table = self._load, source.table
        layout, selection = load.plan.layout, load.plan.selection
        return (
            load.input.store is load.tree.store
            and load.tree.record.layout is not None
            and layout.has_value_columns
            and not any(key.is_real or key.notation for key in layout.keys)
            and [key.is_integer for key in layout.keys]
            == list(map(table.is_integer, selection.keys))
            and source.compares_in_sql(selection)
        )

    def _compare_by_digest(self, parsed: ParsedRows) -> Flags | None:
        load, is_snapshot = self._load, self._load.report.mode == "snapshot"
        with load.tree.reading() as access:
            rows = access.rows
            if not is_snapshot and _FEW * parsed.n_rows < (stored := rows.count()):
                comparison.require_unique_keys(parsed)
                load.report.absent = stored - _count_stored(rows, parsed)
                return None
            differs, is_absent = comparison.compare(parsed, rows.digests(in_order=is_snapshot))
            if not is_snapshot:
                load.report.absent = int(is_absent.sum())
            elif is_absent.any():
                self._note_absent(rows, _keys_where(rows, is_absent), parsed.n_rows, rows.count)
        return differs

    def _note_absent(
        self,
        rows: RowStore,
        chunks: Iterable[Keys],
        source_rows: int,
        count_stored: Callable[[], int],
    ) -> None:
        load, absent = self._load, 0
        noted: Spool[Keys] = self._cleanup.enter_context(closing(Spool()))
        for chunk in chunks:
            absent += len(chunk[0])
            if load.report.mode == "snapshot":
                noted.append(chunk)
        if load.report.mode != "snapshot":
            load.report.absent = absent
            return
        limit = delete_limit(load)
        if absent and load.arrivals.has_spans:
            absent, count_stored = load.arrivals.at_stake(rows, noted, limit)
        if absent and absent > limit * (stored := count_stored()):
            raise SourceError(
                f"{load.input.name} has {source_rows:,} rows, and lacks {absent:,} of the "
                f"{stored:,} stored ones: more than --max-delete {limit:g}. Nothing was changed. "
                "If they are really gone, raise --max-delete"
            )
        self._absent = noted

    @contextmanager
    def move(self, writer: Writer, expected: int = 0) -> Iterator[bool]:
        """Keep up with the stamp for as long as no other job changes the rows."""
        is_alone = self.is_alone(writer)
        writer.rows.expect(expected)
        yield is_alone and self._was_empty
        self._stamp = rows_stamp(writer.tx, writer.tree_id) if is_alone else -1

    @contextmanager
    def _finish(self, writer: Writer) -> Iterator[None]:
        yield
        writer.rows.index_by_entry()
        load, tx, tree_id = self._load, writer.tx, writer.tree_id
        # A file with rows to report each time is read each time.
        if rows_stamp(tx, tree_id) == self._stamp and not (
            load.report.absent or load.report.missing
        ):
            save_stamp(tx, tree_id, self._stamp, load.input.file_print[1])


def _compared(selection: Selection) -> dict[str, str]:
    """The source's columns, by those of the stored rows."""
    compared = {f"f{position}": name for position, name in enumerate(selection.features)}
    return compared | ({"weight": selection.weight} if selection.weight else {})


def _load_tree_code() -> None:
    from birchdb.tree.rehearsal import load_ahead

    load_ahead()


def delete_limit(load: Load) -> float:
    return 0.2 if load.options.max_delete is None else load.options.max_delete


def _count_stored(rows: RowStore, parsed: ParsedRows) -> int:
    return sum(map(rows.count_among, parsed.key_batches()))


def _keys_where(rows: RowStore, flags: Flags) -> Iterator[Keys]:
    """The flags are in the order of the stored keys."""
    for keys, _ in rows.digests(in_order=True):
        chosen, flags = flags[: len(keys[0])], flags[len(keys[0]) :]
        if chosen.any():
            yield [key[chosen] for key in keys]
