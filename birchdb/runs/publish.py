"""Making a run and its labels visible in one commit, and clearing away what they replace."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from birchdb.errors import ConflictError
from birchdb.handle.open_tree import Access, OpenTree, Writer
from birchdb.results import Run, describe_finding
from birchdb.store.schema import tables

if TYPE_CHECKING:
    from birchdb.runs.draft import Draft


@dataclass(frozen=True)
class Staged:
    """A generation of labels that is written and not yet seen."""

    generation: int
    run_id: int
    mark: dict[str, Any]
    replacing: bool
    may_overlap: bool


def publish(tree: OpenTree, draft: Draft | None, staged: Sequence[Staged] | None) -> None:
    if not (draft or staged):
        return
    with tree.writing() as writer:
        expected = draft.follows if draft else staged and staged[0].run_id
        if writer.record.run_id != expected:
            raise ConflictError("another job published a run in the meantime; run again")
        if draft:
            _store_run(writer, draft)
        for each in staged or ():
            writer.labels.show(
                each.generation,
                each.run_id,
                each.mark,
                replacing=each.replacing,
                may_overlap=each.may_overlap,
            )
        writer.labels.recount(writer.record.run_id)
    if staged:
        erase_unseen_labels(tree)


def erase_unseen_labels(tree: OpenTree) -> int:
    """Replaced and abandoned generations. Only the job with the duty to publish may call this."""
    with tree.reading() as access:
        unseen = access.labels.generations(visible=False)
    for generation in unseen:
        with tree.writing() as writer:
            writer.labels.erase(generation)
    return len(unseen)


def _store_run(writer: Writer, draft: Draft) -> None:
    runs, run_id = writer.runs, draft.record.run_id
    runs.add(draft.record)
    runs.add_rows(tables.clusters, run_id, [{**row, "n_labelled": 0} for row in draft.clusters])
    links = [{"position": position, **link._asdict()} for position, link in enumerate(draft.links)]
    runs.add_rows(tables.lineage, run_id, links)
    scores = [{"k": int(k), "score": float(score)} for k, score in draft.k_scores.items()]
    runs.add_rows(tables.k_scores, run_id, scores)
    prototypes = draft.model.to_rows()._asdict()
    prototypes["position"] = range(len(prototypes["vector"]))
    if tables.assignments.name not in draft.columns and draft.follows:
        runs.carry_assignments(draft.follows, run_id)
    runs.delete_before(run_id, tables.MODEL_TABLES)
    for name, columns in {**draft.columns, tables.prototypes.name: prototypes}.items():
        runs.add_columns(tables.metadata.tables[name], run_id, columns)
    highest = max(row["cluster_id"] for row in draft.clusters)
    next_id = max(writer.record.next_cluster_id, highest + 1)
    writer.amend(run_id=run_id, next_cluster_id=next_id)


def latest(tree: OpenTree) -> Run:
    with tree.reading() as access:
        return describe_run(access)


def describe_run(access: Access) -> Run:
    run = access.published_run()

    def rows(table: Any) -> list[dict[str, Any]]:
        found = access.runs.rows(table, run.run_id)
        return [
            {name: row[name] for name in row if name not in ("run_id", "position")} for row in found
        ]

    shown = {name: value for name, value in vars(run).items() if name in Run.__dataclass_fields__}
    return Run(
        **shown,
        finding=describe_finding(run.structure, run.clarity, run.k),
        columns=access.record.shape.feature_names,
        clusters=rows(tables.clusters),
        lineage=rows(tables.lineage),
        k_scores={row["k"]: row["score"] for row in rows(tables.k_scores)},
    )
