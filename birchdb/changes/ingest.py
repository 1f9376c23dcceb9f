"""Phase 1: a source's rows into the tree, each exactly once."""

from __future__ import annotations

import logging
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from birchdb.changes.inputs import Input, source_to_store, with_stored
from birchdb.encoding.plan import plan_ingest, require_same_columns
from birchdb.errors import InvalidValueError, SourceError
from birchdb.handle.job import Job
from birchdb.handle.open_tree import OpenTree
from birchdb.handle.tree_options import kind_of, require_agreement
from birchdb.options import ColumnOptions, IngestOptions
from birchdb.results import Ingested
from birchdb.store import marks
from birchdb.store.db.connection import Duty
from birchdb.store.layout import Layout
from birchdb.store.marks import KEYED_ROWS, Content, Mark
from birchdb.store.pages import page_reads
from birchdb.tree.settings import TreeSettings

if TYPE_CHECKING:
    from birchdb.changes.append.tracker import Append
    from birchdb.changes.cursor.tracker import Follow
    from birchdb.changes.keyed.tracker import Sync
    from birchdb.changes.load import Load
    from birchdb.changes.parsed import ParsedRows


@dataclass
class Outcome:
    report: Ingested
    reading: ParsedRows | None = None  # The rows that were parsed, where labels can use them.
    content: Content | None = None  # What a file is known to be, where it was not parsed.


@dataclass(frozen=True)
class _History:
    """What the tree had counted when the job began."""

    marks: dict[str, Mark]
    contents: list[Content]

    def is_counted(self, content: Content) -> bool:
        return self.marks[content.source].rows_done >= content.n_rows


@dataclass(frozen=True)
class Ingest:
    tree: OpenTree
    job: Job
    input: Input
    columns: ColumnOptions
    options: IngestOptions
    tree_options: dict[str, Any]
    dry_run: bool = False

    def perform(self, cleanup: ExitStack) -> Outcome:
        """`cleanup` closes the outcome's reading."""
        self.tree.refresh()
        if outcome := self._already_counted():
            return outcome
        from birchdb.changes.load import OvertakenError

        layout = self.tree.record.layout
        # One at a time, so that an older picture of a table never overwrites a newer one.
        takes_turns = layout and (layout.tracks_rows or self.input.table) and not self.dry_run
        with self.tree.exclusive(Duty.SYNC) if takes_turns else nullcontext():
            report = None
            while True:
                load, way = self._read(cleanup)
                load.report = report = report or load.report
                with suppress(OvertakenError):
                    way.apply(dry_run=self.dry_run)
                    return Outcome(report, None if load.plan.layout.tracks_rows else load.reading)

    def _already_counted(self) -> Outcome | None:
        """The same bytes again need no parsing, nor any of the imports that go with it."""
        tree, record = self.tree, self.tree.record
        if not (record.layout and record.settings and (digest := self.input.file_print[1])):
            return None
        options = with_stored(tree, self.input, self.options)
        require_agreement(record, self.tree_options)
        require_same_columns(record, self.columns)
        report = self._report(record.layout, record.settings, options)
        if source_to_store(record.source, self.input, options, None) != record.source:
            return None
        with tree.reading() as access:
            tx, tree_id = access.tx, access.tree_id
            if record.layout.tracks_rows:
                is_synced = marks.find_mark(tx, tree_id, KEYED_ROWS).path == digest
                return Outcome(report) if is_synced else None
            for content in marks.contents_with_bytes(tx, tree_id, digest):
                if marks.find_mark(tx, tree_id, content.source).rows_done >= content.n_rows:
                    return Outcome(report, content=content)
        return None

    def _read(self, cleanup: ExitStack) -> tuple[Load, Append | Follow | Sync]:
        """Of a file that has grown, only the tail; and if its last line is unfinished, not that."""
        found, history = self.input, self._history()
        found.look_again()
        latest = {content.source: content for content in history.contents}
        earlier = found.longest_beginning(latest.values())
        beginnings: list[Content | None] = [None]
        # Keys must be compared with all the others, and a half row is read again.
        is_whole = earlier and history.is_counted(earlier) and not earlier.open_end
        can_go_on = earlier and is_whole and earlier.is_distinctive and not earlier.column_order
        if can_go_on and not self.tree.record.shape.keys:
            beginnings.insert(0, earlier)
        for after in beginnings:
            try:
                return self._parse(cleanup, history, after)
            except SourceError as error:
                fault = error
            if (earlier or found.has_changed()) and found.ends_mid_line():
                with suppress(SourceError), found.without_last_line():
                    read = self._parse(cleanup, history, after)
                    logging.getLogger("birchdb").warning(
                        "the last line of %s is unfinished; the next run will read it", found.name
                    )
                    return read
        raise fault

    def _history(self) -> _History:
        if not self.tree.refresh().tree_id:
            return _History({}, [])
        with self.tree.reading() as access:
            known = {mark.source: mark for mark in marks.all_marks(access.tx, access.tree_id)}
            return _History(known, marks.all_contents(access.tx, access.tree_id))

    def _parse(
        self, cleanup: ExitStack, history: _History, after: Content | None
    ) -> tuple[Load, Append | Follow | Sync]:
        from birchdb.changes.append.tracker import Append
        from birchdb.changes.cursor.tracker import Follow, mark_by_rows
        from birchdb.changes.keyed.tracker import Sync
        from birchdb.changes.load import Load
        from birchdb.changes.parsed import ParsedRows
        from birchdb.encoding.encoder import Encoder
        from birchdb.sources.table import TableSource

        tree, found, record = self.tree, self.input, self.tree.record
        options, known = with_stored(tree, found, self.options), list(history.marks.values())
        kind = record.layout.kind if record.layout else kind_of(record.options | self.tree_options)
        if kind != "numeric" and options.missing in ("mean", "zero"):
            raise InvalidValueError(f"missing={options.missing} is for numbers, not categories")
        means = self._means() if options.missing == "mean" else None
        with found.opened(baskets=kind == "baskets", after=after) as source:
            plan = plan_ingest(
                record,
                source,
                self.columns,
                self.tree_options,
                mode=options.mode,
                cursor=options.cursor,
            )
            mark = None
            if isinstance(source, TableSource):
                mark = marks.mark_of_table(known, found.name)
                if not (mark or options.as_new):
                    mark = mark_by_rows(known, source, plan.selection)
            if mark and mark.cursor and not options.cursor:
                options = replace(options, cursor=mark.cursor["column"])
            report = self._report(plan.layout, plan.settings, options)
            report.skipped_columns = plan.skipped_columns
            encoder = Encoder(plan.layout, source.name, options.missing or "skip", means)
            reading = ParsedRows(encoder, digested=not (options.cursor or plan.layout.tracks_rows))
            cleanup.callback(reading.close)
            if after:
                reading.clear(after, history.marks[after.source].opening)
            atomic = found.is_stream or self.job.verb == "insert"
            load = Load(tree, self.job, found, options, plan, reading, report, atomic)
            way: Append | Follow | Sync = Append(load, history.contents)
            if options.cursor:
                way = Follow(load, known, mark)
            elif plan.layout.tracks_rows:
                way = Sync(load, history.marks.get(KEYED_ROWS))
            way.read(source)
        found.require_unchanged()
        return load, way

    def _means(self) -> list[float] | None:
        """What fills missing values. A tree with rows has its own, whatever the source lacks."""
        record = self.tree.record
        means: list[float] | None = record.source.get("means")
        if means is None and record.layout:
            with self.tree.reading() as access:
                if access.size().n_entries:
                    total = page_reads.read_total(access.tx, access.tree_id, record.layout.width)
                    means = total.mean[0].tolist()
        return means

    def _report(self, layout: Layout, settings: TreeSettings, options: IngestOptions) -> Ingested:
        keys, mode = [key.name for key in layout.keys], _mode(layout, self.input, options)
        return Ingested(
            self.input.name, mode, settings.scale, layout.columns, keys, dry_run=self.dry_run
        )


def _mode(layout: Layout, found: Input, options: IngestOptions) -> str:
    if options.lookback is not None and not options.cursor:
        raise InvalidValueError("lookback needs a cursor")
    if options.cursor and not found.table:
        raise InvalidValueError("a cursor is for tables; a file's new rows are found without one")
    if not layout.tracks_rows:
        if options.mode not in (None, "append"):
            why = "a cursor only appends" if options.cursor else "this tree keeps no rows by key"
            raise InvalidValueError(f"mode {options.mode} needs a tree made with a key; {why}")
        return "append"
    if options.cursor or options.mode == "append":
        raise InvalidValueError(
            "this tree keeps its rows by key, so it takes mode snapshot or upsert, and no cursor"
        )
    return options.mode or ("snapshot" if found.table else "upsert")
