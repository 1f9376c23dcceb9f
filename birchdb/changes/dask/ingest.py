"""Merging the workers' summaries into the stored tree: in order, and each partition once."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from birchdb.changes.dask.ledger import Ledger
from birchdb.changes.dask.tasks import Task, Visit, summarise
from birchdb.changes.dask.workers import Workers
from birchdb.changes.inputs import source_to_store, with_stored
from birchdb.encoding.encoder import Encoder
from birchdb.encoding.plan import Plan, plan_ingest
from birchdb.errors import ConflictError, InvalidValueError, SourceError
from birchdb.handle.job import Job
from birchdb.handle.open_tree import OpenTree, Writer
from birchdb.options import ColumnOptions, IngestOptions
from birchdb.results import Ingested
from birchdb.sources.open import open_source
from birchdb.store import marks
from birchdb.store.marks import Content, Mark
from birchdb.store.pages import page_reads

_OPTIONS = {"missing", "max_missing", "as_new", "mode"}


@dataclass
class PartitionIngest:
    tree: OpenTree
    job: Job
    workers: Workers
    columns: ColumnOptions
    options: IngestOptions
    tree_options: dict[str, Any]
    dry_run: bool = False

    def perform(self) -> Ingested:
        found = self.workers.source.input
        if unused := self.options.given().keys() - _OPTIONS:
            raise InvalidValueError(f"{min(unused)} does not apply to partitions")
        self.options = with_stored(self.tree, found, self.options)
        plan = self._plan()
        ledger, task = self._task(plan)
        report = Ingested(found.name, "append", plan.settings.scale, plan.layout.columns, [])
        report.skipped_columns, report.dry_run = plan.skipped_columns, self.dry_run
        rows_met = 0
        for partition, visit in self.workers.visits("Summarising partitions", task):
            if not visit.content.n_rows:
                continue
            is_rewritten = partition.path in ledger.paths and not ledger.known_as(partition, visit)
            if is_rewritten and not self.options.as_new:
                raise SourceError(
                    f"{partition.name} was rewritten: it no longer begins with the rows already "
                    "counted. If all its rows are new, pass --as-new; else load a new tree"
                )
            mark, content = ledger.meet(partition, visit)
            rows_met += content.n_rows
            if mark.rows_done >= content.n_rows:
                continue
            if visit.start != mark.rows_done:
                visit = self.workers.visit_from(task, partition, mark.rows_done)
                if visit.content.rows_digest != content.rows_digest:
                    raise SourceError(f"{partition.name} changes each time it is read")
            twin = ledger.openings.get(visit.opening or "")
            if twin and not (self.options.as_new or ledger.is_repeat(mark, content)):
                raise SourceError(
                    f"the new rows of {partition.name} begin as those of {twin} did, so counted "
                    "rows seem to have been changed or cut into other partitions. If they are "
                    "new, pass --as-new; else load a new tree"
                )
            self._tally(report, visit, rows_met)
            opening = mark.opening if visit.start else visit.opening
            advanced = replace(mark, path=partition.path, rows_done=content.n_rows, opening=opening)
            if not self.dry_run:
                with self.tree.writing() as writer:
                    self._merge(writer, plan, visit, mark, advanced, content)
            ledger.note(advanced, content)
        if self.tree.record.layout and not self.dry_run:
            with self.tree.writing() as writer:
                self._remember_source(writer)
        return report

    def _plan(self) -> Plan:
        record, options = self.tree.refresh(), self.options
        source = open_source(self.workers.sample())
        plan = plan_ingest(record, source, self.columns, self.tree_options)
        if options.mode not in (None, "append"):
            raise InvalidValueError(
                f"partitions are only appended, so mode cannot be {options.mode}"
            )
        if options.missing == "mean" and not record.source.get("means"):
            raise InvalidValueError(
                "missing=mean needs the whole source; fill the partitions first"
            )
        return plan

    def _task(self, plan: Plan) -> tuple[Ledger, Task]:
        record, name = self.tree.record, self.workers.source.input.name
        ledger, metric = Ledger([], []), None
        if record.layout and record.layout.is_numeric:
            with self.tree.reading() as access:
                ledger = Ledger.read(access)
                head = page_reads.read_head(access.tx, access.tree_id)
                metric = head.metric if head.scale_frozen else None
        if name in ledger.paths and name != self.workers.partitions[0].path:
            raise SourceError(
                f"{name} has been read as one source; keep to that, without a scheduler"
            )
        done = [
            each for each in ledger.contents if ledger.marks[each.source].rows_done >= each.n_rows
        ]
        encoder = Encoder(
            plan.layout, name, self.options.missing or "skip", record.source.get("means")
        )
        shaped = replace(record, layout=plan.layout)
        return ledger, ledger.task(shaped, encoder, partial(summarise, plan.settings, metric), done)

    def _tally(self, report: Ingested, visit: Visit, rows_met: int) -> None:
        added = visit.result[1]
        report.added += added
        report.skipped += visit.content.n_rows - visit.start - added
        for name, count in visit.missing.items():
            report.missing[name] = report.missing.get(name, 0) + count
        limit = self.options.missing_limit
        if visit.missing and report.skipped > limit * rows_met:
            raise SourceError(
                f"{report.skipped:,} of the first {rows_met:,} rows of {report.source} miss a "
                f"value, more than --max-missing {limit:g}; exclude those columns, or raise it"
            )

    def _merge(
        self, writer: Writer, plan: Plan, visit: Visit, mark: Mark, advanced: Mark, content: Content
    ) -> None:
        plan.adopt(writer)
        stored = marks.find_mark(writer.tx, writer.tree_id, mark.source)
        if stored.rows_done != mark.rows_done:
            raise ConflictError(
                "another job is counting the same partitions; run again once it ends"
            )
        self._remember_source(writer)
        features, added = visit.result
        if added:
            with writer.summary() as engine:
                engine.insert_features(features)
        marks.save_mark(writer.tx, writer.tree_id, advanced)
        marks.save_content(writer.tx, writer.tree_id, content)
        self.job.count(writer, added=added, skipped=content.n_rows - visit.start - added)

    def _remember_source(self, writer: Writer) -> None:
        source = self.workers.source
        stored = source_to_store(writer.record.source, source.input, self.options, None)
        writer.amend(
            source={**stored, "scheduler": source.scheduler} if source.is_files else stored
        )
