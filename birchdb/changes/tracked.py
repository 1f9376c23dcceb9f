"""A job's source with its tracker, which is chosen, and imported, only when rows must be read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from birchdb.changes.dask.routing import Partitioned, partitioned
from birchdb.changes.inputs import (
    Input,
    blank_report,
    require,
    resolved,
    source_to_store,
    with_stored,
)
from birchdb.changes.tracker import OvertakenError, Position, Tracker
from birchdb.encoding.plan import require_same_columns
from birchdb.handle.job import Job
from birchdb.handle.open_tree import Access, OpenTree
from birchdb.handle.tree_options import require_agreement
from birchdb.options import ColumnOptions, IngestOptions, ReadingOptions, WorkerOptions
from birchdb.results import Ingested
from birchdb.store import marks
from birchdb.store.db.connection import Duty
from birchdb.store.marks import KEYED_ROWS

if TYPE_CHECKING:
    from birchdb.changes.load import Load


@contextmanager
def tracking(
    tree: OpenTree, source: Any, reading: ReadingOptions, workers: WorkerOptions
) -> Iterator[Tracked]:
    """The source that was given, or else the stored one."""
    tree.refresh()
    with ExitStack() as cleanup:
        parts = partitioned(tree, source, reading, workers)
        found = parts.input if parts else cleanup.enter_context(resolved(tree, source, reading))
        yield Tracked(tree, cleanup, found, parts)


@dataclass
class Tracked:
    """Without a source, it stands for the rows that a keyed tree stores."""

    tree: OpenTree
    cleanup: ExitStack
    found: Input | None = None
    partitions: Partitioned | None = None
    _tracker: Tracker | None = None
    _positions: dict[str, Position] | None = None

    @property
    def tracker(self) -> Tracker:
        if self._tracker is None:
            self._tracker = self._choose(None)
        return self._tracker

    def positions(self, access: Access) -> dict[str, Position] | None:
        """Where each of its sources ends, if that is known without reading a row."""
        if self.found is None:
            return {KEYED_ROWS: {"stamp": marks.rows_stamp(access.tx, access.tree_id)}}
        return self._positions

    def ingest(
        self,
        job: Job,
        columns: ColumnOptions,
        options: IngestOptions,
        tree_options: dict[str, Any],
        dry_run: bool = False,
    ) -> Ingested:
        tree, found = self.tree, require(self.found, self.tree)
        layout, options = tree.refresh().layout, with_stored(tree, found, options)
        if not (report := self._already_counted(found, columns, options, tree_options)):
            from birchdb.changes.load import Load

            # One at a time, so that an older picture of a table never overwrites a newer one.
            takes_turns = layout and (layout.tracks_rows or found.table) and not dry_run
            with tree.exclusive(Duty.SYNC) if takes_turns else nullcontext():
                report = self._load(Load(tree, job, found, columns, options, tree_options, dry_run))
        if tree.record.layout and tree.record.layout.tracks_rows:
            self.found = self._tracker = None  # What a keyed tree has ingested, it has stored.
        report.dry_run = dry_run
        return report

    def _load(self, load: Load) -> Ingested:
        while True:
            self.tree.refresh()
            self._tracker = self._choose(load)
            with suppress(OvertakenError):
                load.perform(self._tracker.changes(load))
                return load.report

    def _already_counted(
        self,
        found: Input,
        columns: ColumnOptions,
        options: IngestOptions,
        tree_options: dict[str, Any],
    ) -> Ingested | None:
        """The same bytes again need no parsing, nor any of the imports that go with it."""
        record = self.tree.record
        if self.partitions or not (record.layout and record.settings and found.file_print[1]):
            return None
        require_agreement(record, tree_options)
        require_same_columns(record, columns)
        report = blank_report(record.layout, record.settings, found, options)
        if source_to_store(record.source, found, options, None) != record.source:
            return None
        with self.tree.reading() as access:
            tx, tree_id, digest = access.tx, access.tree_id, found.file_print[1]
            if record.layout.tracks_rows:
                return report if marks.synced_file(tx, tree_id) == digest else None
            for content in marks.contents_with_bytes(tx, tree_id, digest):
                if marks.find_mark(tx, tree_id, content.source).rows_done >= content.n_rows:
                    self._positions = {content.source: content.position}
                    return report
        return None

    def _choose(self, load: Load | None) -> Tracker:
        from birchdb.changes.choice import choose_tracker

        return choose_tracker(self.tree, self.cleanup, self.found, self.partitions, load)
