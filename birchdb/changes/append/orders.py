"""Rows that are rounded, or put in other units, keep their order in every column."""

from typing import Any

import numpy as np
import xxhash

from birchdb.arrays import Floats
from birchdb.changes.append.traits import cell_hashes, packed, unpacked
from birchdb.changes.digests import Hashes

# By column, the first rows' ranks. A sorted column has the same in any source, so its digest too.
Orders = dict[str, list[Any]]

ORDERED_ROWS = 40
_FEWEST_RANKS = 8  # In some column, which then has far too many orders for chance.


def orders_of(values: Floats, features: dict[str, int]) -> Orders:
    """Of the columns at these positions."""
    orders: Orders = {}
    for name, at in features.items() if len(values) >= ORDERED_ROWS else ():
        column = values[:ORDERED_ROWS, at].astype(np.float64)
        known = column[np.isfinite(column)]
        ranks = (np.searchsorted(np.sort(known), column) + 1) * np.isfinite(column)
        is_sorted = (known[1:] >= known[:-1]).all() or (known[1:] <= known[:-1]).all()
        digest = int(cell_hashes(column).sum()) if is_sorted else None
        orders[name] = [packed(ranks.astype(np.uint8)), digest]
    return orders


def are_alike(ours: Orders, theirs: Orders) -> bool:
    """Whether no column has two rows the other way round, beyond chance."""
    is_telling = False
    for name in ours.keys() & theirs.keys():
        (one, our_digest), (other, their_digest) = ours[name], theirs[name]
        ranks = np.array([unpacked(one), unpacked(other)], np.int64)
        ranks = ranks[:, ranks.all(axis=0)]
        if None not in (our_digest, their_digest):
            if our_digest != their_digest:
                return False
        elif ((ranks[:, :, None] - ranks[:, None]).prod(axis=0) < 0).any():
            return False
        elif our_digest is their_digest:
            is_telling |= min(len({*each}) for each in ranks.tolist()) >= _FEWEST_RANKS
    return is_telling


def outlines(traits: dict[str, Any]) -> Hashes:
    """Words by which the index finds a changed copy of a source, however old that is.

    One for where each column has its extremes, and one for its first cells, if those are kept.
    """
    columns = {name: ranks for name, (ranks, _) in traits.get("orders", {}).items()}
    words = list(map(repr, (traits.get("cells") or {}).items()))
    for name, ranks in (columns | (traits.get("ranks") or {})).items():
        order = np.argsort(unpacked(ranks)[:ORDERED_ROWS], kind="stable").tolist()
        words += [repr((name, order[:2], order[-1])), repr((name, order[0], order[-2:]))]
    return np.array([xxhash.xxh3_64_intdigest(word.encode()) for word in words], np.uint64)
