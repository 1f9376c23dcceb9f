"""Verifying a tree: its pages, and that its rows, run and labels agree with them."""

import logging

from birchdb.errors import CorruptionError
from birchdb.jobs.open_tree import Access, OpenTree
from birchdb.store import schema
from birchdb.store.page_check import check_pages, repair_pages

_MOST_OF_A_KIND = 20


def check(tree: OpenTree) -> list[str]:
    with tree.reading() as access:
        layout, settings = access.record.layout, access.record.settings
        if layout is None or settings is None:
            return []
        faults = check_pages(access.tx, access.tree_id, settings) if layout.is_numeric else []
        for more in (_sample_faults, _row_faults, _run_faults):
            try:
                faults += more(access)
            except CorruptionError as error:
                faults.append(str(error))
        return faults


def repair(tree: OpenTree) -> None:
    """Rebuild all that follows from the leaf entries."""
    with tree.writing() as writer:
        record = writer.record
        if record.shape.is_numeric and record.settings:
            for loss in repair_pages(writer.tx, writer.tree_id, record.settings):
                logging.getLogger("birchdb").warning(loss)
            tree.discard_cache()


def _sample_faults(access: Access) -> list[str]:
    if access.record.shape.is_numeric:
        return []
    from birchdb.store.samples import read_sample

    found = len(read_sample(access.tx, access.tree_id, access.record.shape.width)[0])
    recorded = access.size().n_entries
    return [f"the sample has {found:,} rows, not the {recorded:,} recorded"] * (found != recorded)


def _row_faults(access: Access) -> list[str]:
    layout = access.record.shape
    if not (layout.tracks_rows and layout.is_numeric):
        return []
    return [
        f"entry {entry_id} has weight {held:g}, and its keyed rows have {wanted:g}"
        for entry_id, held, wanted in access.rows.disagreeing_entries(_MOST_OF_A_KIND)
    ]


def _run_faults(access: Access) -> list[str]:
    faults = []
    if access.labels.stored_counts() != access.labels.totals():
        faults.append(
            "the labels differ from their recorded counts; label again with --relabel all"
        )
    if access.record.run_id:
        run = access.published_run()
        ids = {row["cluster_id"] for row in access.runs.rows(schema.clusters, run.run_id)}
        (modelled,) = access.runs.columns(schema.prototypes, run.run_id, ["cluster_id"])
        if len(ids) != run.k or not modelled or not ids.issuperset(modelled):
            faults.append(f"run {run.run_id}'s clusters and model do not agree; cluster again")
    return faults
