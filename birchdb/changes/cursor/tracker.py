"""Ingesting an append-only table from its cursor's mark."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from birchdb.changes.change import Change
from birchdb.changes.cursor.window import CursorState, Follower, RefilledError
from birchdb.changes.inputs import Input
from birchdb.changes.keyed.comparison import require_unique_keys
from birchdb.changes.load import Load
from birchdb.changes.parsed import ParsedRows, numbered
from birchdb.changes.spool import Spool
from birchdb.changes.tracker import OvertakenError, Position, PositionOf, Span, Work
from birchdb.encoding.encoder import Encoder
from birchdb.encoding.plan import has_columns, select, selection_for
from birchdb.errors import SourceError
from birchdb.handle.open_tree import OpenTree, Writer
from birchdb.sources.interface import Batch
from birchdb.sources.table import TableSource
from birchdb.store import marks
from birchdb.store.marks import Mark


def by_cursor(tree: OpenTree, cleanup: ExitStack, load: Load) -> "CursorTracker":
    return CursorTracker(tree, cleanup, load.input)


def followed_by(tree: OpenTree, found: Input, *, by_rows: bool) -> str | None:
    """The cursor by which the tree has followed this table, if any."""
    mark = _find_mark(tree, found, by_rows=by_rows)
    return mark.cursor["column"] if mark and mark.cursor else None


def _find_mark(tree: OpenTree, found: Input, *, by_rows: bool) -> Mark | None:
    """`by_rows` also finds a table that was followed under another name or address."""
    if not tree.record.layout:
        return None
    with tree.reading() as access:
        if (mark := marks.table_mark(access.tx, access.tree_id, found.name)) or not by_rows:
            return mark
        known = marks.all_marks(access.tx, access.tree_id)
    for mark, state in ((each, CursorState(**each.cursor)) for each in known if each.cursor):
        with found.opened(tree.record.shape.kind) as source:
            assert isinstance(source, TableSource)
            selection = select(tree.record, source)
            if (
                has_columns(source, [state.column])
                and Follower(source, selection, state).is_same_table()
            ):
                return mark
    return None


@dataclass
class CursorTracker:
    tree: OpenTree
    cleanup: ExitStack
    found: Input
    _read: tuple[Position, ParsedRows, Position] | None = None  # From where, what, and to where.

    def changes(self, load: Load) -> Iterator[Change]:
        mark = _find_mark(self.tree, self.found, by_rows=not load.options.as_new)
        follow = _Follow(load, self.cleanup, mark)
        self._read = follow.read()
        yield from follow.changes(self._read[1])

    def since(self, position_of: PositionOf, work: Work) -> Iterator[Span]:
        mark = _find_mark(self.tree, self.found, by_rows=False)
        assert mark and mark.cursor
        last = position_of(mark.source) or {}
        start = CursorState(
            mark.cursor["column"], mark.cursor["lookback"], **last.get("cursor", {})
        )
        if not (self._read and self._read[0] == start.position()):
            self._read = self._read_from(start)
        _, rows, end = self._read
        before = last.get("rows", 0)
        position = {"rows": before + rows.n_rows, "cursor": end}
        may_overlap = bool(self.tree.record.shape.keys) and not last
        results = work(numbered(rows.batches(), before))
        yield Span(mark.source, results, rows.n_rows, position, not last, may_overlap)

    def _read_from(self, start: CursorState) -> tuple[Position, ParsedRows, Position]:
        record = self.tree.record
        encoder = Encoder.stored(record, self.found.name)
        rows = self.cleanup.enter_context(ParsedRows(encoder, digested=False))
        with self.found.opened(record.shape.kind) as source:
            assert isinstance(source, TableSource)
            follower = Follower(source, selection_for(record, source), start)
            rows.read(follower.new_rows())
            if not source.table.is_unique([key.name for key in record.shape.keys]):
                require_unique_keys(rows)
        return start.position(), rows, follower.snapshot().position()


class _Follow:
    """One read from the stored mark on."""

    def __init__(self, load: Load, cleanup: ExitStack, mark: Mark | None) -> None:
        self._load = load
        self._cleanup = cleanup
        self._known: list[Mark] = []
        if load.tree.is_stored:
            with load.tree.reading() as access:
                self._known = marks.all_marks(access.tx, access.tree_id)
        self._stored = mark
        self._mark = mark or self._new_mark()
        # After how many rows each commit comes, and the state that it stores.
        self._steps: Spool[tuple[int, CursorState]] = cleanup.enter_context(closing(Spool()))
        self._n_changed = 0

    def _new_mark(self) -> Mark:
        name = self._load.input.name
        return Mark(marks.free_name(name, {mark.source for mark in self._known}), name)

    def read(self) -> tuple[Position, ParsedRows, Position]:
        load = self._load
        with load.opened(load.input) as source:
            assert isinstance(source, TableSource)
            rows = self._cleanup.enter_context(ParsedRows(load.encoder, digested=False))
            try:
                rows.read(self._new_rows(source, rows))
            except RefilledError:
                if not load.options.as_new:
                    raise
                rows.clear()
                self._mark = self._new_mark()
                rows.read(self._new_rows(source, rows))
            start, mark = self._start(source), self._mark
            is_unique = source.table.is_unique(load.plan.selection.keys)
        if not mark.rows_done:
            self._mark = replace(mark, opening=rows.opening)
            self._require_unseen()
        load.accept(rows, mark.rows_done + rows.n_rows, start.incomplete * bool(rows.n_incomplete))
        if not is_unique:
            require_unique_keys(rows)
        return start.position(), rows, self._end

    def _require_unseen(self) -> None:
        opening, load = self._mark.opening, self._load
        twins = [mark.source for mark in self._known if opening and mark.opening == opening]
        if twins and not load.options.as_new:
            raise SourceError(
                f"{load.input.name} begins with the same rows as {twins[0]}, which are counted "
                "already. If all its rows are new, pass --as-new; else use a new tree"
            )

    def _start(self, source: TableSource) -> CursorState:
        mark, options = self._mark, self._load.options
        column = str(options.cursor)
        state = CursorState(**mark.cursor) if mark.cursor else CursorState(column)
        if state.column.casefold() != column.casefold() or (mark.rows_done and not mark.cursor):
            how = f"by the cursor {state.column!r}" if mark.cursor else "without a cursor"
            raise SourceError(f"{source.name} has been read {how}; keep to that, or use a new tree")
        return state if options.lookback is None else replace(state, lookback=options.lookback)

    def _new_rows(self, source: TableSource, rows: ParsedRows) -> Iterator[Batch]:
        load, start = self._load, self._start(source)
        follower = Follower(source, load.plan.selection, start)

        def note_step() -> CursorState:
            incomplete = start.incomplete + rows.n_incomplete
            state = replace(follower.snapshot(), incomplete=incomplete)
            self._steps.append((rows.n_rows, state))
            return state

        committed = 0
        for batch in follower.new_rows(most=load.rows_per_commit):
            yield batch
            # Every commit stores the window, so a wide one is stored less often.
            due = max(load.rows_per_commit, follower.window_rows // 10)
            if follower.can_snapshot and rows.n_rows - committed >= due:
                committed = rows.n_rows
                note_step()
        load.report.late, self._n_changed = follower.audit(), follower.n_changed
        self._end = note_step().position()

    def changes(self, rows: ParsedRows) -> Iterator[Change]:
        self._load.n_due, start, mark = rows.n_rows, 0, self._mark
        for stop, state in self._steps:
            moved = replace(mark, rows_done=mark.rows_done + stop, cursor=state.to_json())
            yield Change(partial(self._move, moved), rows.batches(start=start, stop=stop))
            start = stop
        self._warn()

    @contextmanager
    def _move(self, mark: Mark, writer: Writer) -> Iterator[None]:
        tx, tree_id, name, stored = writer.tx, writer.tree_id, self._load.input.name, self._stored
        now = marks.table_mark(tx, tree_id, name)
        if stored and not now:
            now = marks.find_mark(tx, tree_id, stored.source)
        if now != stored:
            raise OvertakenError
        yield
        if stored and stored.source != mark.source:
            marks.save_mark(tx, tree_id, replace(stored, path=None))
        if name != mark.source:
            mark = replace(mark, path=name)
        marks.save_mark(tx, tree_id, mark)
        self._stored = mark

    def _warn(self) -> None:
        load, faults = self._load, []
        if load.report.late:
            faults.append(
                f"{load.report.late:,} rows of {load.input.name} arrived too far behind the cursor "
                "and are not counted; raise --lookback, or follow the table by its key"
            )
        if self._n_changed:
            faults.append(
                f"{self._n_changed:,} rows of {load.input.name} have changed, and the tree keeps "
                "their first values; to follow changes, use a new tree with a key and no cursor"
            )
        for fault in faults:
            logging.getLogger("birchdb").warning("%s", fault)
        load.job.message = "; ".join(faults) or load.job.message
