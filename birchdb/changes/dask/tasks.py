"""What a worker does with one partition. It has the rows and the task, and no database."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from birchdb.changes.change import Summarised
from birchdb.changes.digests import Opening
from birchdb.changes.inputs import Input
from birchdb.changes.parsed import ParsedRows, numbered
from birchdb.changes.tracker import Work
from birchdb.encoding.encoder import Encoder, counted
from birchdb.encoding.plan import selection_for
from birchdb.errors import InvalidValueError
from birchdb.sources.interface import Batch
from birchdb.store.catalog import TreeRecord
from birchdb.store.layout import Layout
from birchdb.store.marks import Content
from birchdb.tree.engine import CFTree
from birchdb.tree.settings import TreeSettings


@dataclass(frozen=True)
class Task:
    record: TreeRecord
    encoder: Encoder
    work: Work
    lengths: frozenset[int] = frozenset()  # Of the contents that the tree knows.
    done: frozenset[str] = frozenset()  # Digests of rows that are likely to need no work.
    done_files: dict[str, Content] = field(default_factory=dict)  # By the digest of their bytes.
    start: int | None = None  # Where the work must begin, whatever is likely.

    def __post_init__(self) -> None:
        if self.encoder.layout.keys or not self.encoder.layout.is_numeric:
            raise InvalidValueError(
                "workers send summaries, not rows, so partitions need a numeric tree without a key"
            )


@dataclass(frozen=True)
class Visit:
    content: Content  # What the partition holds; the driver names its source and edition.
    digests: dict[int, str]  # Of its first rows, at each known length.
    start: int
    results: Sequence[Any] = ()  # Of the work on the rows from `start` on.
    missing: dict[str, int] = field(default_factory=dict)
    opening: str | None = None  # The digest of the first few different rows from `start` on.


def perform(task: Task, name: str, data: Any) -> Visit:
    found = Input(name, data)
    known = task.done_files.get(found.file_print[1] or "")
    if known and task.start is None:
        return Visit(known, {known.n_rows: known.rows_digest}, known.n_rows)
    with ParsedRows(replace(task.encoder, source=name)) as rows:
        if isinstance(data, str) or len(data):
            with found.opened(task.encoder.layout.kind) as source:
                rows.read(source.batches(selection_for(task.record, source)))
        digests = rows.digests_at(task.lengths)
        start = task.start
        if start is None:
            start = max((n for n, digest in digests.items() if digest in task.done), default=0)
        results, opening = [], Opening(None)
        if start < rows.n_rows:
            opening.update(next(iter(rows.batches(start=start))))
            results = list(task.work(numbered(rows.batches(start=start), start)))
        n_bytes, bytes_digest = found.settled_print()
        content = Content(
            "", 1, rows.n_rows, rows.digest, rows.is_distinctive, n_bytes, bytes_digest
        )
        return Visit(content, digests, start, results, rows.missing_counts, opening.digest)


def summarise(
    settings: TreeSettings, metric: list[float] | None, layout: Layout, batches: Iterable[Batch]
) -> Iterator[Summarised]:
    """`metric` is the tree's, once frozen."""
    tree = CFTree(settings if metric is None else replace(settings, scale="none"))
    if metric is not None:
        tree.state.measure_by(np.array(metric), settings.threshold)
    added = skipped = 0
    for batch in batches:
        rows = counted(layout, batch)
        tree.insert(rows.values, rows.weights)
        added, skipped = added + len(rows), skipped + len(batch) - len(rows)
    yield Summarised(tree.entries()[1], added, skipped)
