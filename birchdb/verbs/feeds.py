"""A verb's source, behind one face whether this process reads it or workers do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from birchdb.changes.dask.routing import Partitioned, partitioned
from birchdb.changes.ingest import Ingest, Outcome
from birchdb.changes.inputs import Input, require, resolved
from birchdb.handle.job import Job
from birchdb.handle.open_tree import OpenTree
from birchdb.labels.renew import LocalRows, Rows
from birchdb.options import ReadingOptions, WorkerOptions
from birchdb.results import Ingested

if TYPE_CHECKING:
    from birchdb.verbs.predict import Predictor


class LocalFeed:
    def __init__(self, tree: OpenTree, found: Input | None, cleanup: ExitStack) -> None:
        self.exists = found is not None
        self._tree = tree
        self._found = found
        self._cleanup = cleanup
        self._outcome: Outcome | None = None

    def ingest(self, job: Job, *options: Any) -> Ingested:
        ingest = Ingest(self._tree, job, require(self._found, self._tree), *options)
        self._outcome = ingest.perform(self._cleanup)
        return self._outcome.report

    def rows(self) -> Rows:
        # What a keyed tree has just ingested, it has stored.
        is_stored = self._outcome and self._tree.record.shape.tracks_rows
        return LocalRows(
            self._tree, self._cleanup, None if is_stored else self._found, self._outcome
        )

    def predictions(self, predictor: Predictor, *, keys: bool) -> Iterator[dict[str, Any]]:
        return predictor.columns(require(self._found, self._tree), keys=keys)


class PartitionFeed:
    exists = True

    def __init__(self, tree: OpenTree, source: Partitioned, cleanup: ExitStack) -> None:
        from birchdb.changes.dask.workers import Workers
        from birchdb.labels.partitions import PartitionRows

        self._tree = tree
        self._rows = PartitionRows(tree, Workers(source, cleanup))

    def ingest(self, job: Job, *options: Any) -> Ingested:
        from birchdb.changes.dask.ingest import PartitionIngest

        return PartitionIngest(self._tree, job, self._rows.workers, *options).perform()

    def rows(self) -> Rows:
        return self._rows

    def predictions(self, predictor: Predictor, *, keys: bool) -> Iterator[dict[str, Any]]:
        run_id, model = predictor.model()
        return self._rows.predictions(model, run_id)


@contextmanager
def feeding(
    tree: OpenTree, source: Any, reading: ReadingOptions, workers: WorkerOptions
) -> Iterator[LocalFeed | PartitionFeed]:
    """The source that was given, or else the stored one."""
    tree.refresh()
    with ExitStack() as cleanup:
        if parts := partitioned(tree, source, reading, workers):
            yield PartitionFeed(tree, parts, cleanup)
        else:
            yield LocalFeed(tree, cleanup.enter_context(resolved(tree, source, reading)), cleanup)
