"""Labelling a source and publishing the labels, together with a new run if there is one."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from birchdb.changes.tracked import Tracked
from birchdb.handle.open_tree import Access, OpenTree
from birchdb.methods.registry import OWN_OPTIONS
from birchdb.results import Labelled
from birchdb.runs.publish import publish
from birchdb.sources.interface import Batch
from birchdb.store import marks
from birchdb.store.labels import Generation
from birchdb.store.layout import Layout
from birchdb.store.marks import KEYED_ROWS
from birchdb.store.schema import tables

if TYPE_CHECKING:
    from birchdb.cf.features import Features
    from birchdb.methods.models.prototypes import NearestPrototype
    from birchdb.runs.draft import Draft

# A run with other values for these answers another question, so earlier labels do not carry over.
_QUESTION = {"method", "k", "distance_threshold", "seed", "clusterer", *OWN_OPTIONS}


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
            if _has_another_scale(earlier["factors"], run.factors)
            or any(earlier["options"].get(name) != run.options.get(name) for name in _QUESTION)
        }
        outdated = {each.source for each in generations if each.run_id in others}
        return cls(True, frozenset(outdated | _with_retired_ids(generations, clusters)))

    def only_new(self, source: str) -> bool:
        return self.keeps and source not in self.superseded


def _has_another_scale(earlier: list[float], factors: list[float]) -> bool:
    pairs = zip(earlier, factors, strict=True)
    return len(earlier) != len(factors) or any(max(pair) > 2 * min(pair) for pair in pairs)


def is_labelled(access: Access, rows: Tracked, relabel: str | None) -> bool:
    """Whether the published run's labels are known to be complete, without reading a row."""
    positions, renewal = rows.positions(access), Renewal.of(access, None, relabel)
    for source, position in (positions or {}).items():
        generations = access.labels.generations(source=source)
        by_this_run = [each.run_id == access.record.run_id for each in generations]
        if not generations or generations[-1].mark != position or source in renewal.superseded:
            return False
        if not (any(by_this_run) if renewal.keeps else all(by_this_run)):
            return False
    return positions is not None


def _sums(rows: Tracked, model: NearestPrototype) -> Features:
    """One pass of refinement over all the rows."""
    from birchdb.runs.refine import add_sums

    spans = rows.tracker.since(lambda _: None, partial(_sums_of, model, rows.tree.record.shape))
    return add_sums(model, (sums for span in spans for sums in span.results))


def _sums_of(model: NearestPrototype, layout: Layout, batches: Iterable[Batch]) -> list[Features]:
    from birchdb.runs.refine import sums_near_centres

    return [sums_near_centres(model, layout, batches)]


def _with_retired_ids(generations: list[Generation], clusters: list[dict[str, Any]]) -> set[str]:
    live = {"None", *(str(cluster["cluster_id"]) for cluster in clusters)}
    return {each.source for each in generations if not live.issuperset(each.counts)}


def label_and_publish(
    tree: OpenTree, rows: Tracked, draft: Draft | None, relabel: str | None, passes: int
) -> Labelled:
    """The caller has the duty to publish."""
    from birchdb.labels.stage import label_rows, stage_labels
    from birchdb.runs.models import load_model

    if draft and passes:
        from birchdb.runs.refine import refined

        if better := refined(tree, draft, partial(_sums, rows), passes):
            draft, relabel = better, relabel or "all"
        elif not draft.columns:  # Unrefined, it would only repeat the published run.
            draft = None
    with tree.reading() as access:
        run = draft.record if draft else access.published_run()
        model = draft.model if draft else load_model(access, run)
        renewal = Renewal.of(access, draft, relabel)
        last = {each.source: each.mark for each in access.labels.generations()}
    spans = rows.tracker.since(
        lambda source: last.get(source, {}) if renewal.only_new(source) else None,
        partial(label_rows, model, tree.record.shape),
    )
    report, staged = Labelled(rows.found.name if rows.found else KEYED_ROWS, run.run_id), []
    for span in spans:
        staged.append(stage_labels(tree, span, report))
        report.source = report.source if rows.has_parts else span.source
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
