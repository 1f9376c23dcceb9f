"""Phase 4: giving rows their cluster, in a generation of labels that no reader sees yet."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from birchdb.changes.tracker import Span
from birchdb.encoding.encoder import usable
from birchdb.handle.open_tree import OpenTree, Writer
from birchdb.methods.models.interface import Labels, Model
from birchdb.progress import track
from birchdb.results import Labelled
from birchdb.runs.publish import Staged
from birchdb.sources.background import read_ahead
from birchdb.sources.interface import Batch
from birchdb.store import marks
from birchdb.store.layout import Layout
from birchdb.store.rows import Keys

_ROWS_PER_COMMIT = 125_000


def label_batch(model: Model, layout: Layout, batch: Batch) -> Labels:
    rows = usable(layout, batch)
    if rows.all():
        return model.label(batch.values)

    def among_skipped(part: Any, blank: Any) -> Any:
        whole = np.full(len(batch), blank)
        whole[rows] = part
        return whole

    parts = zip(model.label(batch.values[rows]), (-1, np.nan, False, np.nan), strict=True)
    return Labels(*(among_skipped(part, blank) for part, blank in parts if part is not None))


def label_rows(
    model: Model, layout: Layout, batches: Iterable[Batch]
) -> Iterator[tuple[Keys, Labels]]:
    """A commit's worth at a time. Labels are small, so that is many batches of wide rows."""
    batches = iter(batches)
    while True:
        keys, parts, count = [], [], 0
        for batch in batches:
            keys.append(batch.keys)
            parts.append(label_batch(model, layout, batch))
            if (count := count + len(batch)) >= _ROWS_PER_COMMIT:
                break
        if not parts:
            return
        yield _joined(keys), Labels(*_joined(parts))


def stage_labels(tree: OpenTree, span: Span, report: Labelled) -> Staged:
    """The span's results are those of `label_rows`."""
    with tree.writing() as writer:
        generation = writer.labels.begin(span.source).generation
    parts = (part for part in span.results)
    with track("Labelling rows", span.count) as advance:
        for keys, labels in read_ahead(parts) if span.is_spooled else parts:
            with tree.writing() as writer:
                writer.labels.add(generation, keys, *labels)
                if stamp := span.position.get("stamp"):
                    _drop_deleted(writer, keys, stamp)
            report.count(labels.cluster_ids, labels.is_outlier)
            advance(len(labels.cluster_ids))
    return Staged(generation, report.run_id, span.position, span.is_whole, span.may_overlap)


def _joined(parts: Sequence[Sequence[Any]]) -> list[Any]:
    return [np.concatenate(column) for column in zip(*parts, strict=True) if column[0] is not None]


def _drop_deleted(writer: Writer, keys: Keys, stamp: int) -> None:
    """A row deleted since it was read must not keep a label."""
    if marks.rows_stamp(writer.tx, writer.tree_id) != stamp:
        gone = np.ones(len(keys[0]), bool)
        gone[writer.rows.find(keys)[0]] = False
        writer.labels.delete_keys([key[gone] for key in keys])
