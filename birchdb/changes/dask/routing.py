"""Whether a source is to be taken by partitions. Importing this loads no Dask."""

import os
import sys
from dataclasses import dataclass
from typing import Any

from birchdb.changes.inputs import Input
from birchdb.errors import InvalidValueError, SourceError
from birchdb.handle.open_tree import OpenTree
from birchdb.options import ReadingOptions, WorkerOptions
from birchdb.store import marks

LOCAL = "local"


@dataclass(frozen=True)
class Partitioned:
    data: Any  # A Dask array or data frame, or the absolute path of Parquet files.
    scheduler: str | None

    @property
    def is_files(self) -> bool:
        return isinstance(self.data, str)

    @property
    def input(self) -> Input:
        if self.is_files:
            return Input(self.data, self.data, address={"path": self.data})
        return Input("the Dask collection")


def partitioned(
    tree: OpenTree, source: Any, reading: ReadingOptions, workers: WorkerOptions
) -> Partitioned | None:
    """A Dask collection, Parquet with a scheduler, or a folder that was taken that way before."""
    scheduler, stored = workers.scheduler, tree.record.source
    if source is None and not (reading.table or reading.query):
        source = stored.get("address", {}).get("path")
    if "dask" in sys.modules and hasattr(source, "__dask_graph__"):
        found = Partitioned(source, scheduler)
    elif isinstance(source, str | os.PathLike) and source != "-" and "://" not in str(source):
        path = os.path.abspath(os.path.expanduser(source))
        if scheduler is None and not _has_partitions(tree, path):
            return None
        if not os.path.exists(path):
            raise SourceError(f"there is no file {source}")
        found = Partitioned(
            path, scheduler or (stored.get("scheduler") if stored.get("name") == path else None)
        )
    elif scheduler is None:
        return None
    else:
        raise InvalidValueError(
            "a scheduler needs a Dask collection, or a local path of Parquet files"
        )
    if reading.given():
        raise InvalidValueError(f"{min(reading.given())} does not apply to partitions")
    return found


def _has_partitions(tree: OpenTree, path: str) -> bool:
    if not (tree.is_stored and os.path.isdir(path)):
        return False
    with tree.reading() as access:
        known = marks.all_marks(access.tx, access.tree_id)
    return any((mark.path or "").startswith(path + os.sep) for mark in known)
