"""Labelling a source and publishing the labels, together with a new run if there is one."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from birchdb.jobs.ingest import Outcome
from birchdb.jobs.inputs import Input, require
from birchdb.jobs.open_tree import Access, OpenTree
from birchdb.jobs.publish import Staged, publish
from birchdb.results import Labelled
from birchdb.store import marks, schema
from birchdb.store.marks import KEYED_ROWS

if TYPE_CHECKING:
    from birchdb.cf.features import Features
    from birchdb.jobs.drafts import Draft
    from birchdb.jobs.label_sources import Coverage
    from birchdb.jobs.labellers import Labeller, NearestPrototype

# A run with other values for these answers another question, so earlier labels do not carry over.
_QUESTION = ("method", "k", "distance_threshold", "clusterer", "theta", "assign", "neighbors")


class Rows(Protocol):
    """The rows to label."""

    def is_labelled(self, access: Access, only_new: bool) -> bool:
        """Whether the labels are known to be complete, without reading a row."""

    def sums(self, model: NearestPrototype) -> Features:
        """One pass of refinement over all the rows."""

    def stage(
        self, labeller: Labeller, run_id: int, only_new: bool
    ) -> tuple[list[Staged], Labelled]: ...


@dataclass
class LocalRows:
    """A source that this process reads. Without one, the rows that a keyed tree stores."""

    tree: OpenTree
    cleanup: ExitStack
    found: Input | None = None
    ingested: Outcome | None = None
    _coverages: dict[bool, Coverage] = field(default_factory=dict)

    def is_labelled(self, access: Access, only_new: bool) -> bool:
        content = self.ingested and self.ingested.content
        if self.found is None:
            source = KEYED_ROWS
            stamp = marks.find_mark(access.tx, access.tree_id, KEYED_ROWS).rows_done
            mark: dict[str, Any] = {"stamp": stamp}
        elif content:
            source, mark = content.source, {"rows": content.n_rows, "digest": content.rows_digest}
        else:
            return False
        generations = access.labels.generations(source=source)
        by_this_run = [each.run_id == access.record.run_id for each in generations]
        is_by_this_run = any(by_this_run) if only_new else all(by_this_run)
        return bool(generations) and generations[-1].mark == mark and is_by_this_run

    def sums(self, model: NearestPrototype) -> Features:
        from birchdb.jobs.refine import sums_near_centres

        return sums_near_centres(model, self.tree.record.shape, self._coverage(False).batches())

    def stage(
        self, labeller: Labeller, run_id: int, only_new: bool
    ) -> tuple[list[Staged], Labelled]:
        from birchdb.jobs.label import stage_labels

        staged, report = stage_labels(self.tree, labeller, run_id, self._coverage(only_new))
        return [staged], report

    def _coverage(self, only_new: bool) -> Coverage:
        from birchdb.jobs.label_sources import source_rows, stored_rows

        tree = self.tree
        if self.found is None and tree.record.shape.tracks_rows:
            return stored_rows(tree, only_new)
        if only_new not in self._coverages:
            found = require(self.found, tree)
            reading = self.ingested.reading if self.ingested else None
            self._coverages[only_new] = source_rows(tree, found, reading, only_new, self.cleanup)
        return self._coverages[only_new]


def labels_only_new(tree: OpenTree, relabel: str | None) -> bool:
    return (relabel or ("all" if tree.record.shape.tracks_rows else "new")) == "new"


def label_and_publish(
    tree: OpenTree, rows: Rows, draft: Draft | None, relabel: str | None, passes: int
) -> Labelled:
    """The caller has the duty to publish."""
    from birchdb.jobs.labellers import load_labeller

    if draft and passes:
        from birchdb.jobs.refine import refined

        draft = refined(draft, rows.sums, passes)
    with tree.reading() as access:
        run = draft.record if draft else access.published_run()
        labeller = draft.labeller if draft else load_labeller(access, run)
        last = max((each.run_id or 0 for each in access.labels.generations()), default=0)
        is_superseded = any(
            earlier["options"].get(name) != run.options.get(name)
            for earlier in access.runs.rows(schema.runs, last)
            for name in _QUESTION
        )
    if relabel is None and (is_superseded or passes):
        relabel = "all"
    staged, report = rows.stage(labeller, run.run_id, labels_only_new(tree, relabel))
    publish(tree, draft, staged)
    return report
