"""Ingesting an append-only table from its cursor's mark."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from birchdb.changes.cursor.window import CursorState, Follower, RefilledError
from birchdb.changes.keyed.comparison import require_unique_keys
from birchdb.changes.load import Load, OvertakenError
from birchdb.changes.spool import Spool
from birchdb.encoding.plan import has_columns
from birchdb.errors import SourceError
from birchdb.handle.open_tree import Writer
from birchdb.progress import track
from birchdb.sources.interface import Batch, Selection, Source
from birchdb.sources.table import TableSource
from birchdb.store import marks
from birchdb.store.marks import Mark


def mark_by_rows(known: list[Mark], source: TableSource, selection: Selection) -> Mark | None:
    """The mark of a table that has been followed under another name, or at another address."""
    for mark in known:
        if mark.cursor and has_columns(source, [mark.cursor["column"]]):
            follower = Follower(source, selection, CursorState(**mark.cursor))
            if follower.is_same_table():
                return mark
    return None


class Follow:
    """First `read`, while the table is open; then `apply`."""

    def __init__(self, load: Load, known: list[Mark], mark: Mark | None) -> None:
        self._load = load
        self._known = known
        self._stored = mark
        self._mark = mark or self._new_mark()
        # After how many rows each commit comes, and the state that it stores.
        self._steps: Spool[tuple[int, CursorState]] = Spool()
        self._has_unique_keys = False
        self._n_changed = 0

    def _new_mark(self) -> Mark:
        name = self._load.input.name
        return Mark(marks.free_name(name, {mark.source for mark in self._known}), name)

    def read(self, source: Source) -> None:
        load, reading = self._load, self._load.reading
        assert isinstance(source, TableSource)
        self._has_unique_keys = source.table.is_unique(load.plan.selection.keys)
        try:
            reading.read(self._new_rows(source))
        except RefilledError:
            if not load.options.as_new:
                raise
            reading.clear()
            self._mark = self._new_mark()
            reading.read(self._new_rows(source))
        mark = self._mark
        if not mark.rows_done:
            self._mark = replace(mark, opening=reading.opening)
            self._require_unseen()
        earlier = mark.cursor["incomplete"] if mark.cursor else 0
        if reading.n_incomplete:
            load.require_enough_values(mark.rows_done + reading.n_rows, earlier)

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

    def _new_rows(self, source: TableSource) -> Iterator[Batch]:
        load, reading, start = self._load, self._load.reading, self._start(source)
        follower = Follower(source, load.plan.selection, start)

        def note_step() -> CursorState:
            incomplete = start.incomplete + reading.n_incomplete
            state = replace(follower.snapshot(), incomplete=incomplete)
            self._steps.append((reading.n_rows, state))
            return state

        committed = 0
        for batch in follower.new_rows(most=load.rows_per_commit):
            yield batch
            # Every commit stores the window, so a wide one is stored less often.
            due = max(load.rows_per_commit, follower.window_rows // 10)
            if follower.can_snapshot and reading.n_rows - committed >= due:
                committed = reading.n_rows
                note_step()
        load.report.late, self._n_changed = follower.audit(), follower.n_changed
        reading.cursor_moves = start.position(), note_step().position()

    def apply(self, *, dry_run: bool) -> None:
        load = self._load
        with closing(self._steps):
            if not self._has_unique_keys:
                require_unique_keys(load.reading)
            if dry_run:
                load.append(None, load.reading.batches())
            else:
                self._write()
        self._warn()

    def _write(self) -> None:
        load, start = self._load, 0
        with load.commits() as begin, track("Adding rows", load.reading.n_rows) as advance:
            for stop, state in self._steps:
                mark = self._mark
                mark = replace(
                    mark, rows_done=mark.rows_done + stop - start, cursor=state.to_json()
                )
                with begin() as writer:
                    self._move_mark(writer, mark)
                    load.append(writer, load.reading.batches(start=start, stop=stop))
                advance(stop - start)
                start = stop

    def _move_mark(self, writer: Writer, mark: Mark) -> None:
        tx, tree_id, name, stored = writer.tx, writer.tree_id, self._load.input.name, self._stored
        now = marks.table_mark(tx, tree_id, name)
        if stored and not now:
            now = marks.find_mark(tx, tree_id, stored.source)
        if now != stored:
            raise OvertakenError
        if stored and stored.source != mark.source:
            marks.save_mark(tx, tree_id, replace(stored, path=None))
        if name != mark.source:
            mark = replace(mark, path=name)
        marks.save_mark(tx, tree_id, mark)
        self._stored = self._mark = mark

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
