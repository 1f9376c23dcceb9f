"""`check --repair`: mending a tree from its leaf entries, and a keyed tree's stored rows."""

import logging

import numpy as np

from birchdb.changes.keyed.stored import insert_rows_again
from birchdb.handle.open_tree import OpenTree
from birchdb.runs.audit import mend_published
from birchdb.store.db.connection import Duty
from birchdb.summaries.kinds import summary_of
from birchdb.verbs.maintain import recluster

_log = logging.getLogger("birchdb")


def mend(tree: OpenTree) -> None:
    with tree.exclusive(Duty.PUBLISH):
        with tree.changing() as writer:
            summary = summary_of(writer)
            if summary.faults():
                tree.discard_cache()
                if entry_ids := summary.repair():
                    insert_rows_again(writer, np.array(entry_ids, np.int64))
            is_run_damaged = mend_published(writer)
        if is_run_damaged:
            _log.warning("the last run was damaged, so the tree is clustered again")
            recluster(tree)
