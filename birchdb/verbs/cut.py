"""`cut`: publish the last run's hierarchy, cut at another k or distance."""

from __future__ import annotations

from birchdb.errors import InvalidValueError
from birchdb.handle.open_tree import OpenTree
from birchdb.options import ClusterOptions, CutOptions
from birchdb.results import Run
from birchdb.runs.publish import publish
from birchdb.store.db.connection import Duty
from birchdb.verbs.cluster import ask_of, latest


def cut(tree: OpenTree, options: CutOptions) -> Run:
    from birchdb.runs.entries import draft_cut

    if not options.given():
        raise InvalidValueError("give k or distance_threshold, to say where to cut")
    with tree.exclusive(Duty.PUBLISH):
        publish(tree, draft_cut(tree, ask_of(tree, ClusterOptions(**options.given()))), None)
        return latest(tree)
