"""Publishing a run, in one commit with every label that must change for all to stay true."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

from birchdb.changes.tracked import Tracked
from birchdb.handle.open_tree import Access, OpenTree
from birchdb.results import Labelled
from birchdb.runs.names import described, warn_of_lost_names
from birchdb.runs.publish import store_run
from birchdb.store.db.connection import Duty
from birchdb.store.generations import FRESH
from birchdb.store.marks import KEYED_ROWS

if TYPE_CHECKING:
    from birchdb.runs.draft import Draft


def is_labelled(access: Access, rows: Tracked, relabel: str | None) -> bool:
    """Whether the published run's labels are known to be complete, without reading a row."""
    positions, generations = rows.positions(access), access.labels.generations
    if positions is None or (relabel != "new" and generations.stale()):
        return False
    known = generations.of(positions)
    newest = {each.source: each for each in known if each.state == FRESH or relabel == "new"}
    if _usual(access, relabel) == "all" and any(g.run_id != access.record.run_id for g in known):
        return False
    return {source: each.mark for source, each in newest.items()} == positions


def _usual(access: Access | OpenTree, relabel: str | None) -> str | None:
    """Only a `new` that is given for this job keeps labels that have gone stale."""
    return relabel or ("all" if access.record.source.get("relabel") == "all" else None)


def follow_updates(tree: OpenTree, *, restates: bool = False) -> None:
    """After a job that has changed stored rows, and will publish no run that labels them.

    If it `restates`, the last run's figures follow the labels.
    """
    with tree.reading() as access:
        if not access.labels.generations.of([KEYED_ROWS]):
            return
    with tree.exclusive(Duty.PUBLISH), ExitStack() as cleanup:
        publish(tree, None, Tracked(tree, cleanup), None if restates else "new")


def publish(
    tree: OpenTree,
    draft: Draft | None,
    rows: Tracked | None = None,
    relabel: str | None = None,
    passes: int = 0,
) -> Labelled | None:
    """Either may be None: the new run, or the rows to label. The caller has Duty.PUBLISH."""
    if not rows:
        with tree.reading() as access:
            has_labels = access.labels.generations.exist()
        if draft and not has_labels:
            draft = described(tree, draft)
            with tree.writing() as writer:
                store_run(writer, draft)
            warn_of_lost_names(tree, draft)
        if not (draft and has_labels):
            return None
    from birchdb.labels.renewal import Renewal

    with ExitStack() as cleanup:
        given, stored = (rows, None) if rows and rows.found else (None, rows)
        stored = (stored or Tracked(tree, cleanup)) if tree.record.shape.tracks_rows else None
        if draft and passes and (whole := stored or given):
            from birchdb.labels.passes import after_passes

            draft = after_passes(tree, draft, whole, passes)
        renewal = Renewal(tree, draft and described(tree, draft), _usual(tree, relabel))
        return renewal.carry_out(stored, given)
