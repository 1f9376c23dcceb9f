"""Which summary a tree has. Telling its size loads neither NumPy nor numba."""

from birchdb.store.pages.page_head import Head, read_head
from birchdb.summaries.interface import Size, Summary, TreeAccess


def _is_cf_tree(access: TreeAccess) -> bool:
    return bool(access.record.layout and access.record.layout.is_numeric)


def summary_of(access: TreeAccess) -> Summary:
    if _is_cf_tree(access):
        from birchdb.summaries.cf_tree import CFSummary

        return CFSummary(access)
    from birchdb.summaries.sample import SampleSummary

    return SampleSummary(access)


def head_of(access: TreeAccess) -> Head | None:
    """None for a summary that has no pages."""
    return read_head(access.tx, access.tree_id) if _is_cf_tree(access) else None


def size_of(access: TreeAccess) -> Size:
    if head := head_of(access):
        return Size(head.version, head.n, head.n_entries + head.n_set_aside)
    return Size(*(access.record.sample.get(name, 0) for name in Size._fields))
