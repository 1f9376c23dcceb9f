"""Phase 4: giving rows their cluster, in a generation of labels that no reader sees yet."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from birchdb.encoding.encoder import usable
from birchdb.handle.open_tree import OpenTree, Writer
from birchdb.labels.coverage import Coverage
from birchdb.methods.models.interface import Labels, Model
from birchdb.progress import track
from birchdb.results import Labelled
from birchdb.runs.publish import Staged
from birchdb.sources.background import read_ahead
from birchdb.sources.interface import Batch
from birchdb.store import marks
from birchdb.store.layout import Layout
from birchdb.store.marks import KEYED_ROWS
from birchdb.store.rows import Keys

_ROWS_PER_COMMIT = 125_000


def label_batch(model: Model, layout: Layout, batch: Batch) -> Labels:
    rows = usable(layout, batch)
    if rows.all():
        return model.label(batch.values)
    count = len(batch)
    labels = Labels(np.full(count, -1), np.full(count, np.nan), np.zeros(count, bool))
    for whole, part in zip(labels, model.label(batch.values[rows]), strict=True):
        whole[rows] = part
    return labels


def stage_labels(
    tree: OpenTree, model: Model, run_id: int, coverage: Coverage
) -> tuple[Staged, Labelled]:
    layout = tree.record.shape
    report = Labelled(coverage.source, run_id)
    with tree.writing() as writer:
        generation = writer.labels.begin(coverage.source).generation
    stamp = coverage.mark.get("stamp")
    parts = _labelled(model, layout, coverage)
    with track("Labelling rows", coverage.count) as advance:
        for keys, labels in read_ahead(parts) if coverage.is_spooled else parts:
            with tree.writing() as writer:
                writer.labels.add(generation, keys, *labels)
                if stamp:
                    _drop_deleted(writer, keys, stamp)
            report.count(labels.cluster_ids, labels.is_outlier)
            advance(len(labels.cluster_ids))
    staged = Staged(generation, run_id, coverage.mark, coverage.replacing, coverage.may_overlap)
    return staged, report


def _labelled(
    model: Model, layout: Layout, coverage: Coverage
) -> Generator[tuple[Keys, Labels], None, None]:
    """A commit's worth at a time. Labels are small, so that is many batches of wide rows."""
    batches, position = iter(coverage.batches()), coverage.first_row
    while True:
        keys, parts, start = [], [], position
        for batch in batches:
            keys.append(batch.keys or [position + 1 + np.arange(len(batch))])
            parts.append(label_batch(model, layout, batch))
            position += len(batch)
            if position - start >= _ROWS_PER_COMMIT:
                break
        if not parts:
            return
        yield _joined(keys), Labels(*_joined(parts))


def _joined(parts: Sequence[Sequence[Any]]) -> list[Any]:
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _drop_deleted(writer: Writer, keys: Keys, stamp: int) -> None:
    """A row deleted since it was read must not keep a label."""
    if marks.find_mark(writer.tx, writer.tree_id, KEYED_ROWS).rows_done != stamp:
        gone = np.ones(len(keys[0]), bool)
        gone[writer.rows.find(keys)[0]] = False
        writer.labels.delete_keys([key[gone] for key in keys])
