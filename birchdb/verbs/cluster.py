"""`cluster`: group the leaf entries, and publish the clusters as a new run."""

from dataclasses import replace

from birchdb.handle.open_tree import OpenTree
from birchdb.labels.renew import publish
from birchdb.options import ClusterOptions
from birchdb.results import Run
from birchdb.runs.clustering import draft_run
from birchdb.runs.publish import latest
from birchdb.runs.request import ask
from birchdb.store.db.connection import Duty


def cluster(tree: OpenTree, options: ClusterOptions) -> Run:
    with tree.exclusive(Duty.PUBLISH):
        labelled = publish(tree, draft_run(tree, ask(tree, options, passes=0)))
        return replace(latest(tree), labelled=labelled)
