"""Labelling a source and publishing the labels, together with a new run if there is one."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from birchdb.changes.ingest import Outcome
from birchdb.changes.inputs import Input, require
from birchdb.handle.open_tree import Access, OpenTree
from birchdb.results import Labelled
from birchdb.runs.publish import Staged, publish
from birchdb.store import marks
from birchdb.store.labels import Generation
from birchdb.store.marks import KEYED_ROWS
from birchdb.store.schema import tables

if TYPE_CHECKING:
    from birchdb.cf.features import Features
    from birchdb.labels.coverage import Coverage
    from birchdb.methods.models.interface import Model
    from birchdb.methods.models.prototypes import NearestPrototype
    from birchdb.runs.draft import Draft

# A run with other values for these answers another question, so earlier labels do not carry over.
_QUESTION = (
    "method",
    "k",
    "distance_threshold",
    "seed",
    "clusterer",
    "theta",
    "assign",
    "neighbors",
)


class Rows(Protocol):
    """The rows to label."""

    def is_labelled(self, access: Access, renewal: Renewal) -> bool:
        """Whether the labels are known to be complete, without reading a row."""

    def sums(self, model: NearestPrototype) -> Features:
        """One pass of refinement over all the rows."""

    def stage(
        self, model: Model, run_id: int, renewal: Renewal
    ) -> tuple[list[Staged], Labelled]: ...


@dataclass
class LocalRows:
    """A source that this process reads. Without one, the rows that a keyed tree stores."""

    tree: OpenTree
    cleanup: ExitStack
    found: Input | None = None
    ingested: Outcome | None = None
    _coverages: dict[bool, Coverage] = field(default_factory=dict)

    def is_labelled(self, access: Access, renewal: Renewal) -> bool:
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
        if source in renewal.superseded:
            return False
        is_by_this_run = any(by_this_run) if renewal.keeps else all(by_this_run)
        return bool(generations) and generations[-1].mark == mark and is_by_this_run

    def sums(self, model: NearestPrototype) -> Features:
        from birchdb.runs.refine import sums_near_centres

        return sums_near_centres(model, self.tree.record.shape, self._coverage(False).batches())

    def stage(self, model: Model, run_id: int, renewal: Renewal) -> tuple[list[Staged], Labelled]:
        from birchdb.labels.stage import stage_labels

        coverage = self._coverage(renewal.keeps)
        if not (coverage.replacing or renewal.only_new(coverage.source)):
            coverage = self._coverage(False)
        staged, report = stage_labels(self.tree, model, run_id, coverage)
        return [staged], report

    def _coverage(self, only_new: bool) -> Coverage:
        from birchdb.labels.coverage import source_rows, stored_rows

        tree = self.tree
        if self.found is None and tree.record.shape.tracks_rows:
            return stored_rows(tree, only_new)
        if only_new not in self._coverages:
            found = require(self.found, tree)
            reading = self.ingested.reading if self.ingested else None
            self._coverages[only_new] = source_rows(tree, found, reading, only_new, self.cleanup)
        return self._coverages[only_new]


@dataclass(frozen=True)
class Renewal:
    """Which sources keep the labels that they have, so that only their new rows are labelled."""

    keeps: bool
    superseded: frozenset[str] = frozenset()

    @classmethod
    def of(cls, access: Access, draft: Draft | None, relabel: str | None) -> Renewal:
        """Only a `relabel` given for this job keeps labels that the run has made meaningless."""
        record = access.record
        usual = record.source.get("relabel") or ("all" if record.shape.tracks_rows else "new")
        if relabel or usual == "all":
            return cls(relabel == "new")
        run = draft.record if draft else access.published_run()
        clusters = draft.clusters if draft else access.runs.rows(tables.clusters, run.run_id)
        generations = access.labels.generations()
        others = {
            earlier["run_id"]
            for run_id in {each.run_id for each in generations} - {run.run_id}
            for earlier in access.runs.rows(tables.runs, run_id)
            if earlier["factors"] != run.factors
            or any(earlier["options"].get(name) != run.options.get(name) for name in _QUESTION)
        }
        outdated = {each.source for each in generations if each.run_id in others}
        return cls(True, frozenset(outdated | _with_retired_ids(generations, clusters)))

    def only_new(self, source: str) -> bool:
        return self.keeps and source not in self.superseded


def _with_retired_ids(generations: list[Generation], clusters: list[dict[str, Any]]) -> set[str]:
    live = {"None", *(str(cluster["cluster_id"]) for cluster in clusters)}
    return {each.source for each in generations if not live.issuperset(each.counts)}


def label_and_publish(
    tree: OpenTree, rows: Rows, draft: Draft | None, relabel: str | None, passes: int
) -> Labelled:
    """The caller has the duty to publish."""
    from birchdb.runs.models import load_model

    if draft and passes:
        from birchdb.runs.refine import refined

        if better := refined(tree, draft, rows.sums, passes):
            draft, relabel = better, relabel or "all"
        elif not draft.columns:  # Unrefined, it would only repeat the published run.
            draft = None
    with tree.reading() as access:
        run = draft.record if draft else access.published_run()
        model = draft.model if draft else load_model(access, run)
        renewal = Renewal.of(access, draft, relabel)
    staged, report = rows.stage(model, run.run_id, renewal)
    publish(tree, draft, staged)
    _name_other_sources(tree)
    return report


def _name_other_sources(tree: OpenTree) -> None:
    """A job labels one source, so say which others need it."""
    with tree.reading() as access:
        generations = access.labels.generations()
        clusters = access.runs.rows(tables.clusters, access.record.run_id)
        read = {mark.source for mark in marks.all_marks(access.tx, access.tree_id) if mark.path}
    logger = logging.getLogger("birchdb")
    if stale := sorted(_with_retired_ids(generations, clusters)):
        logger.warning(f"labels of {_few(stale)} name retired clusters; label them again")
    unlabelled = sorted(read - {KEYED_ROWS, *(each.source for each in generations)})
    if unlabelled and not tree.record.policy.get("half_life"):
        logger.info(f"no labels yet for {_few(unlabelled)}; `birchdb label` gives them")


def _few(sources: list[str]) -> str:
    return ", ".join(map(repr, sources[:3])) + f" and {len(sources) - 3} more" * (len(sources) > 3)
