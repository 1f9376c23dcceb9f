"""`cluster`: group the leaf entries, and publish the clusters as a new run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from birchdb.handle.open_tree import OpenTree
from birchdb.options import ClusterOptions
from birchdb.results import Run
from birchdb.runs.publish import describe_run, publish
from birchdb.runs.request import Asked, ask
from birchdb.store.db.connection import Duty

if TYPE_CHECKING:
    from birchdb.runs.draft import Draft


def ask_of(
    tree: OpenTree, options: ClusterOptions, passes: int | None = None, *, kind: str = "numeric"
) -> Asked:
    stored = {}
    if tree.is_stored:
        with tree.reading() as access:
            stored = access.published_run().options if access.record.run_id else {}
    layout = tree.record.layout
    return ask(stored, options, kind=layout.kind if layout else kind, passes=passes)


def draft_run(tree: OpenTree, asked: Asked) -> Draft:
    if tree.record.shape.is_numeric:
        from birchdb.runs.entries import draft_clusters

        return draft_clusters(tree, asked)
    from birchdb.runs.sample import draft_categories

    return draft_categories(tree, asked)


def latest(tree: OpenTree) -> Run:
    with tree.reading() as access:
        return describe_run(access)


def cluster(tree: OpenTree, options: ClusterOptions) -> Run:
    with tree.exclusive(Duty.PUBLISH):
        publish(tree, draft_run(tree, ask_of(tree, options, passes=0)), None)
        return latest(tree)
