"""A row of which one feature was typed anew still has all its other cells."""

import numpy as np

from birchdb.arrays import Ints
from birchdb.changes.append.evidence import NO_PAIRS, Pairs
from birchdb.changes.append.prints import CELL_RANGE, Printer, Prints
from birchdb.changes.digests import Hashes

_UNLIKELY = 1e-3  # A rolling export is tried every night.
_SAMPLE_ROWS = 20_000


def with_one_cell_changed(
    printer: Printer, theirs: Prints, gone: Ints, ours: Prints, unknown: Ints
) -> Pairs:
    """Of the rows that are gone and unknown, those that chance would hardly bring so near."""
    tries = len(gone) * len(unknown)
    if printer.chances.all_but_one * tries > _UNLIKELY:
        return NO_PAIRS
    # Unrelated hashes may be near too, so the more pairs there are, the nearer they must be.
    reach = min(CELL_RANGE, int(2**63 * _UNLIKELY / (tries * printer.n_features)))
    rows, found = np.concatenate([theirs[gone, :2], ours[unknown, :2]]), [NO_PAIRS]
    sample = theirs[:: len(theirs) // _SAMPLE_ROWS + 1]
    for words, own in zip(*map(printer.without_each_feature, (rows, sample)), strict=True):
        old, new = _neighbours(words, reach)
        are_across = (old < len(gone)) & (new >= len(gone))
        # Real columns are not independent, so the source must have no such pair of its own.
        if are_across.any() and not len(_neighbours(own, reach)[0]):
            found.append((old[are_across], new[are_across] - len(gone)))
    old, new = map(np.concatenate, zip(*found, strict=True))
    firsts = np.intersect1d(np.unique(old, True)[1], np.unique(new, True)[1])
    return gone[old[firsts]], unknown[new[firsts]]


def _neighbours(words: Hashes, reach: int) -> Pairs:
    """The earlier and the later of each two that differ, but by less than this."""
    at = np.flatnonzero(np.diff(np.sort(words)) - np.uint64(1) < reach)
    order = np.argsort(words) if len(at) else at
    return np.minimum(order[at], order[at + 1]), np.maximum(order[at], order[at + 1])
