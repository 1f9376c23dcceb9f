"""Labelling and refining on the workers. The driver alone writes the labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from birchdb.cf.features import Features
from birchdb.changes.dask.ledger import Ledger
from birchdb.changes.dask.tasks import Task, label_rows
from birchdb.changes.dask.workers import Workers
from birchdb.encoding.encoder import Encoder
from birchdb.handle.open_tree import Access, OpenTree
from birchdb.labels.renew import Renewal
from birchdb.methods.models.interface import Labels, Model
from birchdb.methods.models.prototypes import NearestPrototype
from birchdb.results import Labelled
from birchdb.runs.publish import Staged
from birchdb.runs.refine import add_sums, sums_near_centres
from birchdb.store.layout import LABEL_FIELDS


@dataclass(frozen=True)
class PartitionRows:
    tree: OpenTree
    workers: Workers

    def is_labelled(self, access: Access, renewal: Renewal) -> bool:
        return False  # Only the workers can tell.

    def sums(self, model: NearestPrototype) -> Features:
        visits = self.workers.visits(
            "Refining the centres", self._task(partial(sums_near_centres, model))
        )
        return add_sums(model, (visit.result for _, visit in visits if visit.result is not None))

    def predictions(self, model: Model, run_id: int) -> Iterator[dict[str, Any]]:
        """The columns of TREE_labels, for each partition."""
        task = self._task(partial(label_rows, model))
        none = Labels(np.empty(0, np.int64), np.empty(0), np.empty(0, bool))
        for partition, visit in self.workers.visits("Labelling partitions", task):
            answers = [
                np.concatenate(parts) for parts in zip(none, *(visit.result or ()), strict=True)
            ]
            identity = {"source": partition.name, "row_number": 1 + np.arange(len(answers[0]))}
            yield identity | dict(zip(LABEL_FIELDS, [*answers, run_id], strict=True))

    def stage(self, model: Model, run_id: int, renewal: Renewal) -> tuple[list[Staged], Labelled]:
        tree, name = self.tree, self.workers.source.input.name
        with tree.reading() as access:
            ledger = Ledger.read(access)
            kept = (each for each in access.labels.generations() if renewal.only_new(each.source))
            last = {each.source: each.mark for each in kept}
        done = [
            each
            for each in ledger.contents
            if last.get(each.source, {}).get("digest") == each.rows_digest
        ]
        task = ledger.task(
            tree.record, Encoder.stored(tree.record, name), partial(label_rows, model), done
        )
        staged, report = {}, Labelled(name, run_id)
        for partition, visit in self.workers.visits("Labelling partitions", task):
            content = ledger.meet(partition, visit)[1]
            mark = last.get(content.source, {})
            start = (
                mark.get("rows", 0)
                if visit.digests.get(mark.get("rows", 0)) == mark.get("digest")
                else 0
            )
            if start == content.n_rows or content.source in staged:
                continue
            if visit.start != start:
                visit = self.workers.visit_from(task, partition, start)
            generation = self._write(content.source, start, visit.result, report)
            mark = {"rows": content.n_rows, "digest": content.rows_digest}
            staged[content.source] = Staged(generation, run_id, mark, not start, may_overlap=False)
        return list(staged.values()), report

    def _write(self, source: str, position: int, parts: list[Labels], report: Labelled) -> int:
        with self.tree.writing() as writer:
            generation = writer.labels.begin(source).generation
        for labels in parts:
            row_numbers = position + 1 + np.arange(len(labels.cluster_ids))
            position += len(row_numbers)
            with self.tree.writing() as writer:
                writer.labels.add(generation, [row_numbers], *labels)
            report.count(labels.cluster_ids, labels.is_outlier)
        return generation

    def _task(self, work: Any) -> Task:
        record = self.tree.record
        return Task(record, Encoder.stored(record, self.workers.source.input.name), work)
