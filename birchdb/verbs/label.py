"""`label`: give a source's rows their clusters, by the published run."""

from contextlib import ExitStack
from typing import Any

from birchdb.changes.inputs import require
from birchdb.changes.tracked import Tracked, tracking
from birchdb.handle.job import Job
from birchdb.handle.open_tree import OpenTree
from birchdb.labels.renew import publish
from birchdb.options import LabelOptions, ReadingOptions, WorkerOptions, split_options
from birchdb.results import Labelled
from birchdb.runs.refine import successor
from birchdb.store.db.connection import Duty


def label(tree: OpenTree, source: Any, options: dict[str, Any]) -> Labelled:
    reading, workers, given = split_options(options, ReadingOptions, WorkerOptions, LabelOptions)
    is_given = source is not None or reading.given() or workers.given()
    with Job(tree, "label"), ExitStack() as cleanup:
        rows = Tracked(tree, cleanup)
        if not tree.refresh().shape.tracks_rows or is_given:
            rows = cleanup.enter_context(tracking(tree, source, reading, workers))
        if not tree.record.shape.tracks_rows:
            require(rows.found, tree)
        with tree.exclusive(Duty.PUBLISH):
            with tree.reading() as access:
                access.published_run()
                draft = successor(access) if given.passes else None
            relabel = given.relabel or (None if rows.found else "all")
            labelled = publish(tree, draft, rows, relabel, given.passes or 0)
    assert labelled
    return labelled
