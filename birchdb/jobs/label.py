"""Phase 4: giving rows their cluster, in a generation of labels that no reader sees yet."""

import numpy as np

from birchdb.jobs.label_sources import Coverage
from birchdb.jobs.labellers import Labeller, Labels
from birchdb.jobs.open_tree import OpenTree
from birchdb.jobs.publish import Staged
from birchdb.jobs.reading import usable
from birchdb.progress import track
from birchdb.results import Labelled
from birchdb.sources.interface import Batch
from birchdb.store import marks
from birchdb.store.layout import Layout
from birchdb.store.marks import KEYED_ROWS


def label_batch(labeller: Labeller, layout: Layout, batch: Batch) -> Labels:
    rows = usable(layout, batch)
    if rows.all():
        return labeller.label(batch.values)
    count = len(batch)
    labels = Labels(np.full(count, -1), np.full(count, np.nan), np.zeros(count, bool))
    for whole, part in zip(labels, labeller.label(batch.values[rows]), strict=True):
        whole[rows] = part
    return labels


def stage_labels(
    tree: OpenTree, labeller: Labeller, run_id: int, coverage: Coverage
) -> tuple[Staged, Labelled]:
    layout = tree.record.shape
    report = Labelled(coverage.source, run_id)
    with tree.writing() as writer:
        generation = writer.labels.begin(coverage.source).generation
    position = coverage.first_row
    stamp = coverage.mark.get("stamp")
    with track("Labelling rows", coverage.count) as advance:
        for batch in coverage.batches():
            labels = label_batch(labeller, layout, batch)
            keys = batch.keys or [position + 1 + np.arange(len(batch))]
            position += len(batch)
            with tree.writing() as writer:
                writer.labels.add(generation, keys, *labels)
                # A row deleted since it was read must not keep a label.
                if (
                    stamp
                    and marks.find_mark(writer.tx, writer.tree_id, KEYED_ROWS).rows_done != stamp
                ):
                    gone = np.ones(len(batch), bool)
                    gone[writer.rows.find(keys)[0]] = False
                    writer.labels.delete_keys([key[gone] for key in keys])
            report.count(labels.cluster_ids, labels.is_outlier)
            advance(len(batch))
    return Staged(
        generation, run_id, coverage.mark, coverage.replacing, coverage.may_overlap
    ), report
