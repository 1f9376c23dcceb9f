"""Phase 1: a source's rows into the tree, each exactly once."""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from birchdb.errors import InvalidValueError
from birchdb.jobs.inputs import Input, source_to_store, with_stored
from birchdb.jobs.job import Job
from birchdb.jobs.open_tree import OpenTree
from birchdb.jobs.plan import plan_ingest, require_same_columns
from birchdb.jobs.tree_options import kind_of, require_agreement
from birchdb.options import ColumnOptions, IngestOptions
from birchdb.results import Ingested
from birchdb.store import marks
from birchdb.store.connection import Duty
from birchdb.store.layout import Layout
from birchdb.store.marks import Content, Mark
from birchdb.tree.settings import TreeSettings

if TYPE_CHECKING:
    from birchdb.jobs.reading import Reading


@dataclass
class Outcome:
    report: Ingested
    reading: Reading | None = None  # All the source's rows, where they were parsed.
    content: Content | None = None  # What a file is known to be, where it was not parsed.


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
        from birchdb.jobs.follow import MarkMovedError

        layout = self.tree.record.layout
        # One at a time, so that an older picture of a table never overwrites a newer one.
        takes_turns = layout and (layout.tracks_rows or self.input.table) and not self.dry_run
        with self.tree.exclusive(Duty.SYNC) if takes_turns else nullcontext():
            earlier: list[Ingested] = []
            while True:
                try:
                    return self._load(cleanup, earlier)
                except MarkMovedError:
                    self.tree.refresh()

    def _already_counted(self) -> Outcome | None:
        """The same bytes again need no parsing, nor any of the imports that go with it."""
        tree, record = self.tree, self.tree.record
        digest = self.input.file_print[1]
        if not (digest and record.layout and record.settings) or record.layout.tracks_rows:
            return None
        options = with_stored(tree, self.input, self.options)
        require_agreement(record, self.tree_options)
        require_same_columns(record, self.columns)
        mode = _mode(record.layout, self.input, options)
        if source_to_store(record.source, self.input, options, None) != record.source:
            return None
        with tree.reading() as access:
            for content in marks.contents_with_bytes(access.tx, access.tree_id, digest):
                if (
                    marks.find_mark(access.tx, access.tree_id, content.source).rows_done
                    >= content.n_rows
                ):
                    return Outcome(
                        self._report(record.layout, record.settings, mode), content=content
                    )
        return None

    def _load(self, cleanup: ExitStack, earlier: list[Ingested]) -> Outcome:
        from birchdb.jobs.append import Append
        from birchdb.jobs.follow import Follow
        from birchdb.jobs.loading import Load
        from birchdb.jobs.reading import Reading, RowRules
        from birchdb.jobs.sync import Sync

        tree, found = self.tree, self.input
        options, mark = with_stored(tree, found, self.options), self._mark()
        if mark.cursor and not options.cursor:
            options = replace(options, cursor=mark.cursor["column"])
        record = tree.record
        kind = record.layout.kind if record.layout else kind_of(record.options | self.tree_options)
        if kind != "numeric" and options.missing in ("mean", "zero"):
            raise InvalidValueError(f"missing={options.missing} is for numbers, not categories")
        with found.opened(baskets=kind == "baskets") as source:
            plan = plan_ingest(
                record,
                source,
                self.columns,
                self.tree_options,
                mode=options.mode,
                cursor=options.cursor,
            )
            if not earlier:
                mode = _mode(plan.layout, found, options)
                earlier.append(self._report(plan.layout, plan.settings, mode))
                earlier[0].skipped_columns = plan.skipped_columns
            rules = RowRules(
                plan.layout, source.name, options.missing or "skip", record.source.get("means")
            )
            reading = Reading(rules)
            cleanup.callback(reading.close)
            atomic = (found.is_stream or self.job.verb == "insert") and not self.dry_run
            load = Load(tree, self.job, found, options, plan, reading, earlier[0], atomic)
            way: Append | Follow | Sync = Append(load)
            if options.cursor:
                way = Follow(load, mark)
            elif plan.layout.tracks_rows:
                way = Sync(load)
            way.read(source)
        way.apply(dry_run=self.dry_run)
        return Outcome(load.report, reading if isinstance(way, Append) else None)

    def _mark(self) -> Mark:
        if not self.tree.is_stored:
            return Mark(self.input.name)
        with self.tree.reading() as access:
            return marks.find_mark(access.tx, access.tree_id, self.input.name)

    def _report(self, layout: Layout, settings: TreeSettings, mode: str) -> Ingested:
        keys = [key.name for key in layout.keys]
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
