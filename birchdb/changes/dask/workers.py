"""Sending errands to wherever the partitions are worked on, and taking the answers in order."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from birchdb.changes.dask.routing import LOCAL, Partitioned
from birchdb.changes.dask.tasks import Task, Visit, perform
from birchdb.errors import BirchDBError, SourceError, import_extra
from birchdb.progress import track

_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Partition:
    name: str
    data: Any  # A path, or a delayed array or frame.

    @property
    def path(self) -> str | None:
        return self.data if isinstance(self.data, str) else None


class Workers:
    def __init__(self, source: Partitioned, cleanup: ExitStack) -> None:
        self.source = source
        self.partitions = _partitions(source)
        self._client: Any = None
        if source.scheduler not in (None, LOCAL):
            distributed = import_extra("distributed", "dask")
            with _explained(f"cannot reach the Dask scheduler at {source.scheduler}"):
                client = distributed.Client(
                    source.scheduler, timeout=_CONNECT_SECONDS, set_as_default=False
                )
            self._client = cleanup.enter_context(client)
        elif not source.is_files and source.scheduler is None:
            scheduler = import_extra("dask.base", "dask").get_scheduler()
            self._client = getattr(scheduler, "__self__", None)  # The user's own Client, if any.

    def sample(self) -> Any:
        """Something with the source's columns, to plan a new tree by."""
        data = self.source.data
        if self.source.is_files:
            return self.partitions[0].data
        if not hasattr(data, "columns"):
            return np.zeros((1, data.shape[1]), data.dtype)
        with _explained("Dask could not compute the first rows"):
            heads = (self._compute([part.data.head(1000)])[0] for part in self.partitions)
            return next((head for head in heads if len(head)), data._meta)

    def visits(self, title: str, task: Task) -> Iterator[tuple[Partition, Visit]]:
        """In the partitions' order. Workers run one wave ahead, which bounds what waits here."""
        size = 2 * max(sum(self._client.nthreads().values()), 1) if self._client else 2
        waves = [self.partitions[at : at + size] for at in range(0, len(self.partitions), size)]
        with track(title, len(self.partitions)) as advance:
            ahead = self._start(task, waves[0])
            for wave, following in zip(waves, [*waves[1:], []], strict=True):
                started, ahead = ahead, self._start(task, following)
                for partition, answer in zip(wave, started, strict=True):
                    yield partition, self._finish(partition, answer)
                    advance(1)

    def visit_from(self, task: Task, partition: Partition, visit: Visit, start: int) -> Visit:
        """The same visit, or another if the worker guessed wrong where its work begins."""
        if visit.start == start:
            return visit
        again = self._finish(partition, self._start(replace(task, start=start), [partition])[0])
        if again.content.rows_digest != visit.content.rows_digest:
            raise SourceError(f"{partition.name} changes each time it is read")
        return again

    def _start(self, task: Task, wave: Sequence[Partition]) -> list[Any]:
        """A function for each partition that waits for its answer."""
        if not wave or (self._client is None and self.source.is_files):
            return [partial(perform, task, part.name, part.data) for part in wave]
        from dask import delayed

        shared = delayed(task, traverse=False)
        tasks = [delayed(perform)(shared, part.name, part.data) for part in wave]
        if self._client is None:
            return [task.compute for task in tasks]
        with _explained("Dask could not start the work"):
            return [future.result for future in self._client.compute(tasks)]

    def _compute(self, tasks: list[Any]) -> Any:
        return import_extra("dask", "dask").compute(*tasks, scheduler=self._client)

    def _finish(self, partition: Partition, answer: Any) -> Visit:
        with _explained(f"Dask could not finish {partition.name}"):
            visit: Visit = answer()
        return visit


def _partitions(source: Partitioned) -> list[Partition]:
    data = source.data
    if source.is_files:
        from birchdb.sources.parquet import parquet_parts

        paths = parquet_parts(Path(data), data) if Path(data).is_dir() else [data]
        return [Partition(str(path), str(path)) for path in paths]
    if getattr(data, "ndim", None) != 2:
        raise SourceError("a Dask collection must be a data frame, or an array of rows by features")
    pieces = (
        data.to_delayed() if hasattr(data, "columns") else data.rechunk({1: -1}).to_delayed()[:, 0]
    )
    return [Partition(f"partition {number}", piece) for number, piece in enumerate(pieces)]


@contextmanager
def _explained(what: str) -> Iterator[None]:
    """Workers die and connections drop in many ways, and the user's own graph may raise."""
    try:
        yield
    except BirchDBError:
        raise
    except Exception as error:
        raise SourceError(
            f"{what}: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        ) from error
