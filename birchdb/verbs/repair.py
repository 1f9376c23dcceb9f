"""`check --repair`: mending a tree from its leaf entries, and a keyed tree's stored rows."""

import logging
from contextlib import closing

import numpy as np

from birchdb.arrays import Ints
from birchdb.changes.keyed.edits import upsert_rows
from birchdb.changes.spool import Spool
from birchdb.handle.open_tree import OpenTree, Writer
from birchdb.runs.audit import mend_published
from birchdb.sources.interface import Batch
from birchdb.store.db.connection import Duty
from birchdb.summaries.kinds import summary_of
from birchdb.verbs.maintain import recluster

_log = logging.getLogger("birchdb")


def mend(tree: OpenTree) -> None:
    with tree.exclusive(Duty.PUBLISH):
        with tree.writing() as writer:
            summary = summary_of(writer)
            if summary.faults():
                tree.discard_cache()
                if entry_ids := summary.repair():
                    _insert_rows_again(writer, np.array(entry_ids, np.int64))
            is_run_damaged = mend_published(writer)
        if is_run_damaged:
            _log.warning("the last run was damaged, so the tree is clustered again")
            recluster(tree)


def _insert_rows_again(writer: Writer, entry_ids: Ints) -> None:
    with closing(Spool[Batch]()) as batches:
        for rows in writer.rows.in_entries(entry_ids):
            batches.append(Batch(rows.values, rows.keys, rows.weights))
        for batch in batches:
            writer.rows.delete(batch.keys)
        summary_of(writer).drop_entries(entry_ids)
        added = upsert_rows(writer, batches)["added"]
    _log.info(f"{len(entry_ids):,} entries were made again from {added:,} stored rows")
