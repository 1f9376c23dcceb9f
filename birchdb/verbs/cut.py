"""`cut`: publish the last run's hierarchy, cut at another k or distance."""

from dataclasses import replace

from birchdb.errors import InvalidValueError
from birchdb.handle.open_tree import OpenTree
from birchdb.labels.renew import publish
from birchdb.options import ClusterOptions, CutOptions
from birchdb.results import Run
from birchdb.runs.clustering import draft_cut
from birchdb.runs.publish import latest
from birchdb.runs.request import ask
from birchdb.store.db.connection import Duty


def cut(tree: OpenTree, options: CutOptions) -> Run:
    if not options.given():
        raise InvalidValueError("give k or distance_threshold, to say where to cut")
    with tree.exclusive(Duty.PUBLISH):
        labelled = publish(tree, draft_cut(tree, ask(tree, ClusterOptions(**options.given()))))
        return replace(latest(tree), labelled=labelled)
