"""`check`: verifying a tree's summary, and that its rows, run and labels agree with it."""

from birchdb.handle.each_tree import for_each_tree
from birchdb.handle.job import Job
from birchdb.handle.open_tree import OpenTree
from birchdb.runs.audit import faults_in
from birchdb.store.db.connection import Store


def verify(tree: OpenTree, repair: bool = False) -> list[str]:
    """Every fault. After a repair, those that remain."""
    with tree.reading() as access:
        faults = faults_in(access)
    if not (faults and repair):
        return faults
    from birchdb.verbs.repair import mend

    with Job(tree, "repair") as job:
        job.message = "; ".join(faults[:3])
        mend(tree)
        remaining = verify(tree)
        job.has_failed = bool(remaining)
    return remaining


def verify_all(store: Store, cache_mb: float, repair: bool) -> dict[str, list[str]]:
    outcomes = for_each_tree(store, cache_mb, lambda tree: verify(tree, repair))
    return {name: [found] if isinstance(found, str) else found for name, found in outcomes}
