"""`cluster`, `label` and `run`: drafting what is out of date, and publishing it together."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from birchdb.changes.inputs import require
from birchdb.errors import InvalidValueError
from birchdb.handle.open_tree import Access, OpenTree
from birchdb.labels.renew import Renewal, Rows, label_and_publish
from birchdb.options import ClusterOptions, CutOptions, LabelOptions
from birchdb.results import Labelled, Run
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


def cut(tree: OpenTree, options: CutOptions) -> Run:
    from birchdb.runs.entries import draft_cut

    if not options.given():
        raise InvalidValueError("give k or distance_threshold, to say where to cut")
    with tree.exclusive(Duty.PUBLISH):
        publish(tree, draft_cut(tree, ask_of(tree, ClusterOptions(**options.given()))), None)
        return latest(tree)


def label(tree: OpenTree, rows: Rows, options: LabelOptions) -> Labelled:
    with tree.exclusive(Duty.PUBLISH):
        with tree.reading() as access:
            access.published_run()
            draft = None
            if options.passes:
                from birchdb.runs.refine import successor

                draft = successor(access)
        return label_and_publish(tree, rows, draft, options.relabel, options.passes or 0)


def cluster_and_label(
    tree: OpenTree, rows: Rows | None, clustering: ClusterOptions, options: LabelOptions
) -> Run:
    """The rest of `run`, after the ingest. A tree that only `insert` has fed has no rows."""
    with tree.exclusive(Duty.PUBLISH):
        asked = ask_of(tree, clustering, options.passes)
        passes = asked.options.get("passes", 0)
        if passes and rows is None:
            require(None, tree)
        relabel = options.relabel
        with tree.reading() as access:
            is_current = _is_current(access, asked)
            if is_current and rows and rows.is_labelled(access, Renewal.of(access, None, relabel)):
                rows = None
        draft = None if is_current else draft_run(tree, asked)
        labelled = None
        if rows:
            labelled = label_and_publish(tree, rows, draft, relabel, passes if draft else 0)
        else:
            publish(tree, draft, None)
        if relabel and relabel != tree.record.source.get("relabel"):
            with tree.writing() as writer:
                writer.amend(source={**writer.record.source, "relabel": relabel})
        return replace(latest(tree), is_new=not is_current, labelled=labelled)


def _is_current(access: Access, asked: Asked) -> bool:
    if access.record.run_id is None:
        return False
    run = access.published_run()
    # A fresh start is asked for once, so a later run need not repeat it to match.
    fresh = {"fresh": run.options["fresh"]} if "fresh" in run.options else {}
    return run.tree_version == access.size().version and run.options == asked.options | fresh
