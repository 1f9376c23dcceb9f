"""DIANA (Kaufman and Rousseeuw): split the cluster of greatest diameter, down to single entries.

An entry of weight w stands for w equal points, so its average distance to its own cluster counts
w - 1 distances of zero. Equal points would follow each other, so the entry moves as a whole.
"""

import numpy as np
from numba import uint64

from birchdb.arrays import Floats, Ints
from birchdb.compiled.jit import kernel, subroutine
from birchdb.methods.hierarchy import cut, linkage_matrix
from birchdb.methods.interface import Partition, Request, Summary
from birchdb.methods.pairwise import distance_matrix

# Sums that subtraction has shrunk by more than this are added up afresh.
_MOST_CANCELLED = 1e-5


def cluster(summary: Summary, request: Request) -> Partition:
    count = len(summary)
    pairs, diameters = np.empty((count - 1, 2), np.int64), np.empty(count - 1)
    # Weights that ageing has taken below 1 are counted in units of the least.
    weight = summary.n / min(summary.n.min(), 1.0)
    slots, values = np.empty((5, count), np.int64), np.empty((6, count))
    _split_all(distance_matrix(summary.mean), weight, slots, values, pairs, diameters)
    # No cluster is wider than its parent, which was split before it.
    order = np.argsort(-diameters, kind="stable")[::-1]
    return cut("diana", summary, linkage_matrix(pairs[order], diameters[order]), request)


@subroutine(_nrt=False, fastmath={"reassoc"})
def _weighted_sum(row: Floats, members: Ints, weight: Floats) -> float:
    total = 0.0
    for j in range(len(members)):
        total += row[uint64(members[j])] * weight[j]
    return total


@subroutine(_nrt=False)
def _diameter(matrix: Floats, members: Ints, reach: Floats) -> float:
    """`reach` bounds each entry's greatest distance within its cluster, and is made tighter."""
    diameter = 0.0
    for i in members:
        if reach[i] > diameter:
            row, farthest = matrix[i], 0
            for j in range(len(members)):
                farthest = max(farthest, np.float64(row[uint64(members[j])]).view(np.int64))
            reach[i] = np.int64(farthest).view(np.float64)
            diameter = max(diameter, reach[i])
    return diameter


@subroutine(_nrt=False)
def _grow_splinter(
    matrix: Floats,
    members: Ints,
    weight: Floats,
    to_all: Floats,
    to_splinter: Floats,
    gain: Floats,
    moved: Ints,
) -> None:
    """Mark the members that move, and sum each member's distances to them."""
    size, mover = len(members), 0
    staying = leaving = 0.0
    for j in range(size):
        to_splinter[j], moved[j] = 0.0, 0
        staying += weight[j]
        if to_all[j] > to_all[mover]:
            mover = j
    for _ in range(size - 1):
        row, own = matrix[members[mover]], weight[mover]
        moved[mover] = 1
        leaving += own
        staying -= own
        per_staying, per_leaving = 1 / max(staying - 1, 1.0), 1 / leaving
        best = 0
        for j in range(size):
            near = to_splinter[j] + own * row[uint64(members[j])]
            to_splinter[j] = near
            ahead = (to_all[j] - near) * per_staying - near * per_leaving
            gain[j] = 0.0 if moved[j] else ahead
            best = max(best, np.float64(gain[j]).view(np.int64))  # Negative doubles stay negative.
        if best == 0:
            return
        mover = 0
        while np.float64(gain[mover]).view(np.int64) != best:
            mover += 1


@kernel(_nrt=False)
def _split_all(
    matrix: Floats, weights: Floats, slots: Ints, values: Floats, pairs: Ints, diameters: Floats
) -> None:
    """Each cluster is a range of `members`, which `weight` and `to_all` follow."""
    members, starts, stops, moved, spare = slots[0], slots[1], slots[2], slots[3], slots[4]
    weight, to_all, to_splinter, gain, reach = values[0], values[1], values[2], values[3], values[4]
    peak = values[5]  # The greatest sum that a cluster's sums were subtracted from.
    count = len(weights)
    for i in range(count):
        members[i], weight[i], reach[i] = i, weights[i], np.inf
        to_all[i] = 0.0
    starts[0], stops[0], peak[0], pending = 0, count, np.inf, 1
    for step in range(count - 1):
        pending -= 1
        start, stop = starts[pending], stops[pending]
        group, sums = members[start:stop], to_all[start:stop]
        diameters[step] = _diameter(matrix, group, reach)
        scale = peak[pending]
        if sums[0] < scale * _MOST_CANCELLED and diameters[step] > 0:
            for j in range(len(group)):
                sums[j] = _weighted_sum(matrix[group[j]], group, weight[start:stop])
            scale = sums[0]
        _grow_splinter(matrix, group, weight[start:stop], sums, to_splinter, gain, moved)
        stayed = left = 0
        for j in range(len(group)):
            if moved[j]:
                spare[left], gain[left] = group[j], to_splinter[j]
                left += 1
            else:
                group[stayed], sums[stayed] = group[j], sums[j] - to_splinter[j]
                stayed += 1
        for j in range(left):
            group[stayed + j], sums[stayed + j] = spare[j], gain[j]
        for j in range(start, stop):
            weight[j] = weights[members[j]]
        pairs[step, 0], pairs[step, 1] = group[0], group[stayed]
        if stayed > 1:
            starts[pending], stops[pending], peak[pending] = start, start + stayed, scale
            pending += 1
        if left > 1:
            starts[pending], stops[pending], peak[pending] = start + stayed, stop, scale
            pending += 1
