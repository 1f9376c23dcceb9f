"""`cluster`: group the leaf entries, and publish the clusters as a new run."""

from birchdb.handle.open_tree import OpenTree
from birchdb.options import ClusterOptions
from birchdb.results import Run
from birchdb.runs.clustering import draft_run
from birchdb.runs.publish import latest, publish
from birchdb.runs.request import ask
from birchdb.store.db.connection import Duty


def cluster(tree: OpenTree, options: ClusterOptions) -> Run:
    with tree.exclusive(Duty.PUBLISH):
        publish(tree, draft_run(tree, ask(tree, options, passes=0)), None)
        return latest(tree)
