"""What the three ways to ingest share: the plan, the tallies, and adding rows to the summary."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

from birchdb.changes.inputs import Input, source_to_store
from birchdb.changes.parsed import ParsedRows, default_batch_size
from birchdb.encoding.encoder import only, usable
from birchdb.encoding.plan import Plan
from birchdb.handle.job import Job
from birchdb.handle.open_tree import OpenTree, Writer
from birchdb.options import IngestOptions
from birchdb.results import Ingested
from birchdb.sources.interface import Batch

Begin = Callable[[], AbstractContextManager[Writer]]


class OvertakenError(Exception):
    """Another job has read the same source in the meantime, so this one must read it again."""


@dataclass
class Load:
    tree: OpenTree
    job: Job
    input: Input
    options: IngestOptions
    plan: Plan
    reading: ParsedRows
    report: Ingested
    atomic: bool

    @property
    def rows_per_commit(self) -> int:
        """A commit rewrites every entry that its rows touched, so it should bring many."""
        return self.options.batch_size or 4 * default_batch_size(self.plan.layout)

    @contextmanager
    def commits(self) -> Iterator[Begin]:
        """Each step also stores the tree's columns and the source, if they are not stored yet."""
        with self.tree.commits(atomic=self.atomic) as begin:

            @contextmanager
            def step() -> Iterator[Writer]:
                with begin() as writer:
                    self.plan.adopt(writer)
                    if self.job.verb != "insert":
                        stored, means = writer.record.source, self.reading.encoder.means
                        writer.amend(
                            source=source_to_store(stored, self.input, self.options, means)
                        )
                    yield writer

            yield step

    def tally(self, writer: Writer | None, **counts: int) -> None:
        """Count rows in the report and, unless this is a dry run, in the job's row."""
        for name, count in counts.items():
            setattr(self.report, name, getattr(self.report, name) + count)
        if writer:
            self.job.count(writer, **counts)

    def append(self, writer: Writer | None, batches: Iterable[Batch]) -> None:
        added = skipped = 0
        with ExitStack() as stack:
            summary = None
            for batch in batches:
                kept = only(batch, usable(self.plan.layout, batch))
                if writer and len(kept):
                    summary = summary or stack.enter_context(writer.summary())
                    summary.insert(kept.values, kept.weights)
                added, skipped = added + len(kept), skipped + len(batch) - len(kept)
        self.tally(writer, added=added, skipped=skipped)

    def require_enough_values(self, source_rows: int, earlier: int = 0) -> None:
        self.reading.require_enough_values(self.options.missing_limit, source_rows, earlier)
        self.report.missing = self.reading.missing_counts
