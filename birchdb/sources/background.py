"""Threads that reading relies on: our own, which reads ahead, and those of Polars."""

import os
import sys
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

Item = TypeVar("Item")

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
