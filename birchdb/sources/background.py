"""Threads that reading relies on: our own, which work ahead, and those of Polars."""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_BLOCKS_AT_ONCE = 3

_is_polars_stranded = False


def _note_fork() -> None:
    global _is_polars_stranded
    _is_polars_stranded = "polars" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def is_polars_usable() -> bool:
    """Not in a process forked after Polars was loaded: it would wait for its threads for ever."""
    return not _is_polars_stranded


def read_ahead(items: Generator[Item, None, None]) -> Iterator[Item]:
    """Prepare one item, and no more, while the caller works on the one before."""
    with closing(items), ThreadPoolExecutor(1, "birchdb-reader") as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item


def map_ahead(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    may_pass: Callable[[Item], bool] = lambda item: True,
) -> Generator[tuple[Item, Result], None, None]:
    """Each item with its result, in order. Polars leaves cores idle on one block at a time.

    Nothing is taken from behind an item that fails `may_pass` until the caller is done with it.
    """
    started: deque[tuple[Item, Future[Result]]] = deque()

    def finished(left: int) -> Iterator[tuple[Item, Result]]:
        while len(started) > left:
            item, result = started.popleft()
            yield item, result.result()

    with ThreadPoolExecutor(_BLOCKS_AT_ONCE, "birchdb-parser") as workers:
        for item in items:
            started.append((item, workers.submit(work, item)))
            yield from finished(_BLOCKS_AT_ONCE - 1 if may_pass(item) else 0)
        yield from finished(0)
