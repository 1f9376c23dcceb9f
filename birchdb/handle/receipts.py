"""What a tree notes of each one merged into it, so that no tree's rows count twice."""

from typing import Any

import numpy as np

from birchdb.errors import ConflictError
from birchdb.handle.open_tree import Access
from birchdb.store import marks
from birchdb.store.catalog import TreeRecord
from birchdb.store.marks import KEYED_ROWS
from birchdb.summaries.kinds import summary_of

_ROUNDING = 1e-12


def receipt_for(source: Access) -> dict[str, Any]:
    """What tells whether a tree's rows have changed. Its version would change with upkeep too."""
    record, n = source.record, source.size().n
    receipt = {"name": record.name, "n": n, "is_aged": record.aged_at is not None}
    receipt |= {"stamp": marks.find_mark(source.tx, source.tree_id, KEYED_ROWS).rows_done}
    return receipt | summary_of(source).moments()


def is_unchanged(then: dict[str, Any] | None, now: dict[str, Any]) -> bool:
    if then is None or then["stamp"] != now["stamp"] or len(then["mean"]) != len(now["mean"]):
        return False
    if now["is_aged"] and not now["n"]:
        return True
    lightest = 0 if now["is_aged"] else then["n"] * (1 - _ROUNDING)
    blur = _ROUNDING * (np.abs(then["mean"]) + then["spread"])
    is_in_place = (np.abs(np.subtract(now["mean"], then["mean"])) <= blur).all()
    return bool(is_in_place and lightest <= now["n"] <= then["n"] * (1 + _ROUNDING))


def require_strangers(source: TreeRecord, target: TreeRecord) -> None:
    if source.uid in target.merged:
        raise ConflictError(
            f"tree {source.name!r} has changed since it was merged into {target.name!r}, and what "
            "is new in it cannot be told apart; merge all the parts into a new tree"
        )
    for uid in source.merged.keys() & {target.uid, *target.merged}:
        raise ConflictError(
            f"trees {source.name!r} and {target.name!r} both hold the rows of tree "
            f"{source.merged[uid]['name']!r}, which would count twice"
        )
