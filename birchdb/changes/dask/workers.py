"""Sending errands to wherever the partitions are worked on, and taking the answers in order."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from birchdb.changes.dask.routing import LOCAL
from birchdb.changes.dask.tasks import Task, Visit, perform
from birchdb.changes.inputs import Input
from birchdb.errors import BirchDBError, SourceError, import_extra
from birchdb.progress import track

_CONNECT_SECONDS = 10


class Workers:
    def __init__(self, source: Input, scheduler: str | None, cleanup: ExitStack) -> None:
        self._source = source
        self._partitions = _partitions(source)
        self._client: Any = None
        if scheduler not in (None, LOCAL):
            distributed = import_extra("distributed", "dask")
            with _explained(f"cannot reach the Dask scheduler at {scheduler}"):
                client = distributed.Client(
                    scheduler, timeout=_CONNECT_SECONDS, set_as_default=False
                )
            self._client = cleanup.enter_context(client)
        elif source.is_collection and scheduler is None:
            default = import_extra("dask.base", "dask").get_scheduler()
            self._client = getattr(default, "__self__", None)  # The user's own Client, if any.

    def sample(self) -> Input:
        """Something with the source's columns, to plan a new tree by."""
        name, data = self._source.name, self._source.data
        if not self._source.is_collection:
            return self._partitions[0]
        if not hasattr(data, "columns"):
            return Input(name, np.zeros((1, data.shape[1]), data.dtype), self._source.options)
        with _explained("Dask could not compute the first rows"):
            heads = (self._compute([part.data.head(1000)])[0] for part in self._partitions)
            return Input(
                name, next((head for head in heads if len(head)), data._meta), self._source.options
            )

    def fetched(self) -> Iterator[Input]:
        """A collection's partitions, brought here one at a time."""
        for part in self._partitions:
            with _explained(f"Dask could not finish {part.name}"):
                (data,) = self._compute([part.data])
            yield replace(part, data=data)

    def visits(
        self, title: str, task: Task, inputs: list[Input]
    ) -> Iterator[tuple[Input, Visit | None]]:
        """Of these files, or of a collection's partitions, in order.

        Workers run one wave ahead, which bounds what waits here.
        """
        parts = self._partitions if self._source.is_collection else inputs
        size = 2 * max(sum(self._client.nthreads().values()), 1) if self._client else 2
        waves = [parts[at : at + size] for at in range(0, len(parts), size)] or [[]]
        with track(title, len(parts)) as advance:
            ahead = self._start(task, waves[0])
            for wave, following in zip(waves, [*waves[1:], []], strict=True):
                started, ahead = ahead, self._start(task, following)
                for partition, answer in zip(wave, started, strict=True):
                    yield partition, self._finish(partition, answer)
                    advance(1)

    def visit(self, partition: Input, task: Task) -> Visit | None:
        return self._finish(partition, self._start(task, [partition])[0])

    def _start(self, task: Task, wave: Sequence[Input]) -> list[Any]:
        """A function for each partition that waits for its answer."""
        if not wave or (self._client is None and not self._source.is_collection):
            return [partial(perform, task, part, part.data) for part in wave]
        from dask import delayed

        shared = delayed(task, traverse=False)
        named = (delayed(replace(part, data=None), traverse=False) for part in wave)
        tasks = [
            delayed(perform)(shared, found, part.data)
            for found, part in zip(named, wave, strict=True)
        ]
        if self._client is None:
            return [task.compute for task in tasks]
        with _explained("Dask could not start the work"):
            return [future.result for future in self._client.compute(tasks)]

    def _compute(self, tasks: list[Any]) -> Any:
        return import_extra("dask", "dask").compute(*tasks, scheduler=self._client)

    def _finish(self, partition: Input, answer: Any) -> Visit | None:
        with _explained(f"Dask could not finish {partition.name}"):
            visit: Visit | None = answer()
        return visit


def _partitions(source: Input) -> list[Input]:
    data = source.data
    if not source.is_collection:
        return source.files or [source]
    if getattr(data, "ndim", None) != 2:
        raise SourceError("a Dask collection must be a data frame, or an array of rows by features")
    pieces = (
        data.to_delayed() if hasattr(data, "columns") else data.rechunk({1: -1}).to_delayed()[:, 0]
    )
    return [
        Input(f"partition {number}", piece, source.options, is_one_of_many=True)
        for number, piece in enumerate(pieces)
    ]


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
