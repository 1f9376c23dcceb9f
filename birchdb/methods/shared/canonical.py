"""The same entries in the same order, whatever order their rows arrived in."""

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.methods.interface import Entries
from birchdb.methods.shared.sums import merge_entries

_BITS = 32


def middle_of(entries: Entries) -> Floats:
    """Each column's median."""
    middle = len(entries) // 2
    return np.partition(entries.mean.T, middle, axis=1)[:, middle]


def canonical(entries: Entries) -> tuple[Entries, Ints]:
    """Distinct entries, moved to their median and shuffled; and where each old one went.

    The last bits of each value are dropped. They depend on the order of the rows, through the
    origin and the scale, and would decide between neighbours that are equally far.
    """
    mean = np.array(entries.mean - middle_of(entries), np.float64, order="C")
    bits = mean.view(np.int64)
    bits += 1 << (51 - _BITS)
    bits &= -1 << (52 - _BITS)
    mean += 0.0  # Makes -0.0 equal 0.0.
    # Bytes that compare as the numbers do, so that one rounding cannot move an entry far.
    keys = (bits ^ (bits >> 63 | -(2**63))).astype(">i8")
    distinct, place = np.unique(keys.view(f"V{keys.shape[1] * 8}")[:, 0], return_inverse=True)
    place = np.random.default_rng(0).permutation(len(distinct))[place]
    return merge_entries(Entries(entries.n, mean, entries.ssd), place, len(distinct)), place
