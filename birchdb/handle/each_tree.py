"""Doing one job to every tree of a database."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from birchdb.errors import BirchDBError
from birchdb.handle.open_tree import OpenTree, tree_names
from birchdb.store.db.connection import Store

Result = TypeVar("Result")


def for_each_tree(
    store: Store, cache_mb: float, work: Callable[[OpenTree], Result]
) -> Iterator[tuple[str, Result | str]]:
    """Each tree's name, with its result or with why the work failed."""
    for name in tree_names(store):
        try:
            outcome: Result | str = work(OpenTree.existing(store, name, cache_mb))
        except Exception as error:  # Whatever is wrong with one tree, the others are still due.
            if name not in tree_names(store):  # It was dropped in the meantime.
                continue
            outcome = str(error) if isinstance(error, BirchDBError) else repr(error)
        yield name, outcome
