"""Ingesting an append-only table from its cursor's mark."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from birchdb.errors import SourceError
from birchdb.jobs.cursor import CursorState, Follower, report_late_rows
from birchdb.jobs.loading import Load
from birchdb.jobs.reading import default_batch_size
from birchdb.jobs.table_source import TableSource
from birchdb.progress import track
from birchdb.sources.interface import Batch, Source
from birchdb.sources.spool import Spool
from birchdb.store import marks
from birchdb.store.marks import Mark


class MarkMovedError(Exception):
    """Another job has read the same table in the meantime, so this one must start over."""


class Follow:
    """First `read`, while the table is open; then `apply`."""

    def __init__(self, load: Load, mark: Mark) -> None:
        self._load = load
        self._mark = mark
        self._steps: Spool[tuple[int, CursorState]] = Spool()

    def read(self, source: Source) -> None:
        load, mark = self._load, self._mark
        assert isinstance(source, TableSource)
        column = str(load.options.cursor)
        state = CursorState(**mark.cursor) if mark.cursor else CursorState(column)
        if state.column.casefold() != column.casefold() or (mark.rows_done and not mark.cursor):
            how = f"by the cursor {state.column!r}" if mark.cursor else "without a cursor"
            raise SourceError(f"{source.name} has been read {how}; keep to that, or use a new tree")
        if load.options.lookback is not None:
            state = replace(state, lookback=load.options.lookback)
        follower = Follower(source, load.plan.selection, state)

        def batches() -> Iterator[Batch]:
            size = load.options.batch_size or default_batch_size(load.plan.layout)
            for batch, after in follower.steps(size):
                self._steps.append((len(batch or ()), after))
                if batch:
                    yield batch

        load.reading.read(batches())
        load.report.late = follower.late_rows
        load.require_enough_values(mark.rows_done + load.reading.n_rows)

    def apply(self, *, dry_run: bool) -> None:
        load, mark = self._load, self._mark
        batches = load.reading.batches_as_read()
        with (
            closing(self._steps),
            load.commits() as begin,
            track("Adding rows", load.reading.n_rows) as advance,
        ):
            for count, state in self._steps:
                if dry_run:
                    if count:
                        load.append(None, next(batches))
                    continue
                with begin() as writer:
                    if marks.find_mark(writer.tx, writer.tree_id, mark.source) != mark:
                        raise MarkMovedError
                    if count:
                        load.append(writer, next(batches))
                    mark = replace(mark, rows_done=mark.rows_done + count, cursor=state.to_json())
                    marks.save_mark(writer.tx, writer.tree_id, mark)
                advance(count)
        if load.report.late:
            load.job.message = report_late_rows(load.report.late, load.input.name)
