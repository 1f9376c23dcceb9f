"""Mending a tree from what is left: its leaf entries, and a keyed tree's stored rows."""

import logging
from contextlib import closing

import numpy as np

from birchdb.changes.keyed.tracker import upsert_rows
from birchdb.changes.spool import Spool
from birchdb.errors import CorruptionError
from birchdb.handle.open_tree import OpenTree, Writer
from birchdb.runs.sample import draw_sample_again
from birchdb.sources.interface import Batch
from birchdb.store import audit
from birchdb.store.db.connection import Duty
from birchdb.store.pages import page_head
from birchdb.store.pages.check import repair_pages
from birchdb.verbs import check
from birchdb.verbs.maintain import recluster

_log = logging.getLogger("birchdb")


def mend(tree: OpenTree) -> None:
    with tree.exclusive(Duty.PUBLISH):
        with tree.writing() as writer:
            if check.summary_faults(writer):
                tree.discard_cache()
                (_mend_pages if writer.record.shape.is_numeric else _mend_sample)(writer)
            is_run_damaged = bool(check.found_by(writer, check.run_faults))
            if is_run_damaged or check.found_by(writer, check.label_faults):
                audit.recount_generations(writer.tx, writer.tree_id)
                writer.labels.recount(writer.record.run_id)
            if is_run_damaged:
                _fall_back_on_a_sound_run(writer)
        if is_run_damaged and tree.record.run_id:
            _log.warning("the last run was damaged, so the tree is clustered again")
            recluster(tree)


def _mend_pages(writer: Writer) -> None:
    tx, tree_id, settings = writer.tx, writer.tree_id, writer.record.settings
    assert settings
    if not writer.record.shape.tracks_rows:
        head, unsound = page_head.inspect_head(tx, tree_id)
        losses = repair_pages(tx, tree_id, settings)
        n = writer.size().n
        if head and "n" not in unsound and abs(n - head.n) > 1e-9 * n:
            losses.append(f"the leaf entries weigh {n:,.12g}, where {head.n:,.12g} was recorded")
        for loss in losses:
            _log.warning(loss)
        return
    writer.rows.settle_forwards()
    losses = repair_pages(tx, tree_id, settings)
    # An entry's rows are still stored, so only what the head held can be lost.
    for loss in losses:
        if not loss.startswith("entry"):
            _log.warning(loss)
    _insert_rows_again(writer)


def _insert_rows_again(writer: Writer) -> None:
    """Replace each entry that is not the sum of its rows."""
    entry_ids = np.array(sorted(check.entries_unlike_their_rows(writer)), np.int64)
    if not len(entry_ids):
        return
    assert writer.record.settings
    with closing(Spool[Batch]()) as batches:
        for rows in writer.rows.in_entries(entry_ids):
            batches.append(Batch(rows.values, rows.keys, rows.weights))
        for batch in batches:
            writer.rows.delete(batch.keys)
        audit.delete_entries(writer.tx, writer.tree_id, entry_ids)
        repair_pages(writer.tx, writer.tree_id, writer.record.settings)
        added = upsert_rows(writer, batches)["added"]
    _log.info(f"{len(entry_ids):,} entries were made again from {added:,} stored rows")


def _mend_sample(writer: Writer) -> None:
    if writer.record.shape.tracks_rows:
        draw_sample_again(writer)
        return
    with writer.summary() as sample:
        if dropped := sample.mend(writer.record.shape.width):
            _log.warning(f"{dropped:,} unreadable rows were dropped from the sample")


def _fall_back_on_a_sound_run(writer: Writer) -> None:
    """The newest run that can be read says how to cluster again."""
    while run_id := writer.record.run_id:
        try:
            writer.runs.record(run_id)
        except CorruptionError:
            writer.amend(run_id=writer.runs.withdraw(run_id))
        else:
            return
    _log.warning("no run was left to follow; cluster the tree again")
