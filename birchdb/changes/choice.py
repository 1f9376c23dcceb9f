"""Which tracker follows a source."""

from contextlib import ExitStack
from dataclasses import replace

from birchdb.changes.inputs import Input, require
from birchdb.changes.keyed.files import KeyedFilesTracker
from birchdb.changes.keyed.tracker import KeyedTracker
from birchdb.changes.keyed.watched import WatchTracker
from birchdb.changes.keyed.watching import is_watched
from birchdb.changes.load import Load
from birchdb.changes.tracker import Tracker
from birchdb.handle.open_tree import OpenTree


def choose_tracker(
    tree: OpenTree,
    cleanup: ExitStack,
    found: Input | None,
    scheduler: str | None,
    load: Load | None,
) -> Tracker:
    """`load` is the ingest that it is for, if any. That may be a tree's first."""
    layout = tree.record.layout
    if found and (scheduler or found.is_collection):
        from birchdb.changes.append.tracker import AppendTracker
        from birchdb.changes.dask.reader import PartitionReader  # It loads numba.

        return AppendTracker(tree, found, PartitionReader(tree, cleanup, found, scheduler))
    # A snapshot is all its files together.
    by_file = found and found.files and load and load.options.mode != "snapshot"
    keyed = KeyedFilesTracker if by_file else KeyedTracker
    if load and is_watched(load):
        return WatchTracker(tree, cleanup, found)
    if load and load.options.cursor:
        from birchdb.changes.cursor.tracker import by_cursor

        return by_cursor(tree, cleanup, load)
    if layout and layout.tracks_rows:
        return keyed(tree, cleanup, found)
    found = require(found, tree)
    if load and not layout and (found.table or load.columns.key):
        with load.opened(found):
            if load.plan.layout.tracks_rows:
                return keyed(tree, cleanup, found)
    return _keyless(tree, cleanup, found, load)


def _keyless(tree: OpenTree, cleanup: ExitStack, found: Input, load: Load | None) -> Tracker:
    from birchdb.changes.append.reader import LocalReader
    from birchdb.changes.append.tracker import AppendTracker

    if found.table and tree.record.layout:
        from birchdb.changes.cursor.tracker import CursorTracker, followed_by

        if cursor := followed_by(tree, found, load.options if load else None):
            if load:
                load.options = replace(load.options, cursor=cursor)
            return CursorTracker(tree, cleanup, found)
    return AppendTracker(tree, found, LocalReader(tree, cleanup))
