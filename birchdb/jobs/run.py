"""`cluster`, `label` and `run`: drafting what is out of date, and publishing it together."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from birchdb.errors import InvalidValueError
from birchdb.jobs.ingest import Outcome
from birchdb.jobs.inputs import Input, require
from birchdb.jobs.open_tree import Access, OpenTree
from birchdb.jobs.publish import describe_run, publish
from birchdb.jobs.requests import Asked, ask
from birchdb.options import ClusterOptions, CutOptions, LabelOptions
from birchdb.results import Labelled, Run
from birchdb.store import marks, schema
from birchdb.store.connection import Duty
from birchdb.store.marks import KEYED_ROWS

if TYPE_CHECKING:
    from birchdb.jobs.drafts import Draft
    from birchdb.jobs.label_sources import Coverage


def ask_of(
    tree: OpenTree, options: ClusterOptions, passes: int | None = None, *, numeric: bool = True
) -> Asked:
    stored = {}
    if tree.is_stored:
        with tree.reading() as access:
            stored = access.published_run().options if access.record.run_id else {}
    layout = tree.record.layout
    return ask(stored, options, numeric=layout.is_numeric if layout else numeric, passes=passes)


def draft_run(tree: OpenTree, asked: Asked) -> Draft:
    if tree.record.shape.is_numeric:
        from birchdb.jobs.cluster import draft_clusters

        return draft_clusters(tree, asked)
    from birchdb.jobs.categories import draft_categories

    return draft_categories(tree, asked)


def latest(tree: OpenTree) -> Run:
    with tree.reading() as access:
        return describe_run(access)


def cluster(tree: OpenTree, options: ClusterOptions) -> Run:
    with tree.exclusive(Duty.PUBLISH):
        publish(tree, draft_run(tree, ask_of(tree, options, passes=0)), None)
        return latest(tree)


def cut(tree: OpenTree, options: CutOptions) -> Run:
    from birchdb.jobs.cluster import draft_cut

    if not options.given():
        raise InvalidValueError("give k or distance_threshold, to say where to cut")
    with tree.exclusive(Duty.PUBLISH):
        publish(tree, draft_cut(tree, ask_of(tree, ClusterOptions(**options.given()))), None)
        return latest(tree)


def label(tree: OpenTree, found: Input | None, options: LabelOptions) -> Labelled:
    """Without a source, a keyed tree labels the rows that it stores."""
    with tree.exclusive(Duty.PUBLISH), ExitStack() as cleanup:
        with tree.reading() as access:
            access.published_run()
            draft = None
            if options.passes:
                from birchdb.jobs.refine import successor

                draft = successor(access)
        labelling = Labelling(tree, found, None, options.relabel, cleanup)
        return labelling.publish(draft, options.passes or 0)


def cluster_and_label(
    tree: OpenTree,
    found: Input | None,
    ingested: Outcome | None,
    clustering: ClusterOptions,
    options: LabelOptions,
    cleanup: ExitStack,
) -> Run:
    """The rest of `run`, after the ingest."""
    with tree.exclusive(Duty.PUBLISH):
        asked = ask_of(tree, clustering, options.passes)
        tracks_rows = tree.record.shape.tracks_rows
        relabel = options.relabel or tree.record.source.get("relabel")
        labelling = Labelling(tree, None if tracks_rows else found, ingested, relabel, cleanup)
        has_rows = tracks_rows or found is not None
        with tree.reading() as access:
            is_current = _is_current(access, asked)
            is_labelled = is_current and has_rows and labelling.is_done(access)
        draft = None if is_current else draft_run(tree, asked)
        labelled = None
        if has_rows and not is_labelled:
            labelled = labelling.publish(draft, asked.options.get("passes", 0) if draft else 0)
        elif draft and asked.options.get("passes"):
            require(found, tree)
        elif draft:
            publish(tree, draft, None)
        if options.relabel and options.relabel != tree.record.source.get("relabel"):
            with tree.writing() as writer:
                writer.amend(source={**writer.record.source, "relabel": options.relabel})
        report = ingested.report if ingested else None
        return replace(latest(tree), is_new=not is_current, ingested=report, labelled=labelled)


def _is_current(access: Access, asked: Asked) -> bool:
    if access.record.run_id is None:
        return False
    run = access.published_run()
    was_asked = (
        run.options
        if "fresh" in asked.options
        else {n: v for n, v in run.options.items() if n != "fresh"}
    )
    return run.tree_version == access.size().version and was_asked == asked.options


@dataclass(frozen=True)
class Labelling:
    tree: OpenTree
    found: Input | None
    ingested: Outcome | None
    relabel: str | None
    cleanup: ExitStack

    @property
    def only_new(self) -> bool:
        default = "all" if self.tree.record.shape.tracks_rows else "new"
        return (self.relabel or default) == "new"

    def is_done(self, access: Access) -> bool:
        """Whether the labels are known to be complete without reading a row."""
        content = self.ingested and self.ingested.content
        if self.found is None:
            source = KEYED_ROWS
            mark: dict[str, Any] = {
                "stamp": marks.find_mark(access.tx, access.tree_id, KEYED_ROWS).rows_done
            }
        elif content:
            source, mark = content.source, {"rows": content.n_rows, "digest": content.rows_digest}
        else:
            return False
        generations = access.labels.generations(source=source)
        by_this_run = [each.run_id == access.record.run_id for each in generations]
        is_by_this_run = any(by_this_run) if self.only_new else all(by_this_run)
        return bool(generations) and generations[-1].mark == mark and is_by_this_run

    def publish(self, draft: Draft | None, passes: int) -> Labelled:
        from birchdb.jobs.label import stage_labels
        from birchdb.jobs.labellers import load_labeller

        tree = self.tree
        coverage = self._coverage(self.only_new and not self._supersedes(draft, passes))
        if draft and passes:
            from birchdb.jobs.refine import refined

            rows = coverage if coverage.replacing else self._coverage(only_new=False)
            draft = refined(draft, tree.record.shape, rows.batches, passes)
        if draft:
            run_id, labeller = draft.record.run_id, draft.labeller
        else:
            with tree.reading() as access:
                run = access.published_run()
                run_id, labeller = run.run_id, load_labeller(access, run)
        staged, report = stage_labels(tree, labeller, run_id, coverage)
        publish(tree, draft, staged)
        return report

    def _supersedes(self, draft: Draft | None, passes: int) -> bool:
        """Labels from a run that was asked for with other options answer another question."""
        if self.relabel or passes:
            return not self.relabel
        with self.tree.reading() as access:
            now = vars(draft.record if draft else access.published_run())
            last = max((each.run_id or 0 for each in access.labels.generations()), default=0)
            return any(
                _question(run) != _question(now) for run in access.runs.rows(schema.runs, last)
            )

    def _coverage(self, only_new: bool) -> Coverage:
        from birchdb.jobs.label_sources import source_rows, stored_rows

        if self.found is None and self.tree.record.shape.tracks_rows:
            return stored_rows(self.tree, only_new)
        reading = self.ingested.reading if self.ingested else None
        return source_rows(
            self.tree, require(self.found, self.tree), reading, only_new, self.cleanup
        )


def _question(run: dict[str, Any]) -> tuple[Any, ...]:
    names = ("k", "distance_threshold", "clusterer", "theta", "assign", "neighbors")
    return run["method"], *(run["options"].get(name) for name in names)
