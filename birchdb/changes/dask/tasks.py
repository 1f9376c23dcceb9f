"""What a worker does with one partition. It has the rows and the task, and no database."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from birchdb.cf.features import Features
from birchdb.changes.digests import Opening
from birchdb.changes.inputs import Input
from birchdb.changes.parsed import ParsedRows
from birchdb.encoding.encoder import Encoder, only, usable
from birchdb.encoding.plan import selection_for
from birchdb.errors import InvalidValueError
from birchdb.labels.stage import label_batch
from birchdb.methods.models.interface import Labels, Model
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
    work: Callable[[Layout, Iterable[Batch]], Any]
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
    result: Any = None  # Of the work on the rows from `start` on, if there are any.
    missing: dict[str, int] = field(default_factory=dict)
    opening: str | None = None  # The digest of the first few different rows from `start` on.


def perform(task: Task, name: str, data: Any) -> Visit:
    found = Input(name, data)
    known = task.done_files.get(found.file_print[1] or "")
    if known and task.start is None:
        return Visit(known, {known.n_rows: known.rows_digest}, known.n_rows)
    with closing(ParsedRows(replace(task.encoder, source=name))) as reading:
        if isinstance(data, str) or len(data):
            with found.opened(baskets=False) as source:
                reading.read(source.batches(selection_for(task.record, source)))
        digests = reading.digests_at(task.lengths)
        start = task.start
        if start is None:
            start = max((n for n, digest in digests.items() if digest in task.done), default=0)
        result, opening = None, Opening(None)
        if start < reading.n_rows:
            opening.update(next(iter(reading.batches(start=start))))
            result = task.work(task.encoder.layout, reading.batches(start=start))
        n_bytes, bytes_digest = found.settled_print()
        content = Content(
            "", 1, reading.n_rows, reading.digest, reading.is_distinctive, n_bytes, bytes_digest
        )
        return Visit(content, digests, start, result, reading.missing_counts, opening.digest)


def summarise(
    settings: TreeSettings, metric: list[float] | None, layout: Layout, batches: Iterable[Batch]
) -> tuple[Features, int]:
    """The rows' leaf entries, and how many rows they hold. `metric` is the tree's, once frozen."""
    tree = CFTree(settings if metric is None else replace(settings, scale="none"))
    if metric is not None:
        tree.state.measure_by(np.array(metric), settings.threshold)
    count = 0
    for batch in batches:
        rows = only(batch, usable(layout, batch))
        tree.insert(rows.values, rows.weights)
        count += len(rows)
    return tree.entries()[1], count


def label_rows(model: Model, layout: Layout, batches: Iterable[Batch]) -> list[Labels]:
    return [label_batch(model, layout, batch) for batch in batches]
