"""Whether a source is to be read by workers. Importing this loads no Dask."""

import sys
from typing import Any

from birchdb.changes.inputs import FOR_VALUES, Input, value_options
from birchdb.errors import InvalidValueError
from birchdb.handle.open_tree import OpenTree
from birchdb.options import ReadingOptions

LOCAL = "local"


def collection(tree: OpenTree, source: Any, reading: ReadingOptions) -> Input | None:
    """The source, if it is a Dask array or data frame."""
    if not ("dask" in sys.modules and hasattr(source, "__dask_graph__")):
        return None
    given = value_options(tree.record.source) | reading.given()
    if unused := given.keys() - set(FOR_VALUES):
        raise InvalidValueError(f"{min(unused)} does not apply to partitions")
    return Input("the Dask collection", source, given, is_collection=True)


def scheduler_for(tree: OpenTree, found: Input | None, given: str | None) -> str | None:
    """The one that was given, or else the one that these files were last read by."""
    if found and (found.is_collection or found.files or (found.path and found.address)):
        stored = tree.record.source
        return given or (stored.get("scheduler") if stored.get("name") == found.name else None)
    if given:
        raise InvalidValueError("a scheduler needs a Dask collection, or the path of local files")
    return None
