"""DIANA (Kaufman and Rousseeuw): split the cluster of greatest diameter, down to single entries.

An entry of weight w stands for w equal points, so its average distance to its own cluster counts
w - 1 distances of zero. Equal points would follow each other, so the entry moves as a whole.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from birchdb.arrays import Floats, Ints
from birchdb.compiled.jit import kernel, subroutine
from birchdb.methods.hierarchy.cuts import cut, linkage_matrix
from birchdb.methods.interface import Clustering, Entries, Request
from birchdb.methods.shared.pairwise import (
    MAX_MATRIX_FREE_FEATURES,
    distance_matrix,
    greatest,
    squared_distances,
)

# Sums that subtraction has shrunk by more than this are added up afresh.
_MOST_CANCELLED = 1e-5


class _Entries(NamedTuple):
    """Each cluster is a range of places."""

    # By entry.
    points: Floats
    matrix: Floats  # Empty when distances are computed as needed.
    weights: Floats
    reach: Floats  # No less than its greatest distance within its cluster.
    # By place.
    members: Ints
    columns: Floats
    weight: Floats
    row: Floats
    to_all: Floats  # Weighted sums of distances.
    to_splinter: Floats
    gain: Floats
    moved: Ints
    spare: Ints


def cluster(entries: Entries, request: Request) -> Clustering:
    count, width = entries.mean.shape
    narrow = width <= MAX_MATRIX_FREE_FEATURES
    arrays = _Entries(
        points=np.array(entries.mean, np.float64, order="C"),
        matrix=np.empty((0, 0)) if narrow else distance_matrix(entries.mean),
        weights=entries.n / min(entries.n.min(), 1.0),  # So that each is at least one point.
        reach=np.full(count, np.inf),
        members=np.arange(count),
        columns=np.empty((width * narrow, count)),
        weight=np.empty(count),
        row=np.empty(count),
        to_all=np.zeros(count),
        to_splinter=np.empty(count),
        gain=np.empty(count),
        moved=np.empty(count, np.int64),
        spare=np.empty(count, np.int64),
    )
    pairs, diameters = np.empty((count - 1, 2), np.int64), np.empty(count - 1)
    _split_all(arrays, np.empty((count, 2), np.int64), np.empty(count), pairs, diameters)
    # No cluster is wider than its parent, which was split before it.
    order = np.argsort(-diameters, kind="stable")[::-1]
    return cut("diana", entries, linkage_matrix(pairs[order], diameters[order]), request)


@subroutine(_nrt=False)
def _fill_row(e: _Entries, place: int, start: int, stop: int) -> None:
    """The distances from one member to all of its cluster."""
    row, members = e.row, e.members
    if len(e.matrix):
        stored = e.matrix[members[place]]
        for j in range(uint64(start), uint64(stop)):
            row[j] = stored[uint64(members[j])]
    else:
        squared_distances(e.columns, e.points[members[place]], start, stop, row)
        for j in range(uint64(start), uint64(stop)):
            row[j] = np.sqrt(row[j])


@subroutine(_nrt=False)
def _sum_distances(e: _Entries, start: int, stop: int) -> None:
    row, to_all = e.row, e.to_all
    for i in range(start, stop):
        to_all[i] = 0.0
    for i in range(start, stop):
        _fill_row(e, i, start, stop)
        own = e.weight[i]
        for j in range(uint64(start), uint64(stop)):
            to_all[j] += own * row[j]


@subroutine(_nrt=False)
def _diameter(e: _Entries, start: int, stop: int) -> float:
    """Two members are no farther apart than by way of a central one, so few rows are needed."""
    central = start
    for i in range(start, stop):
        if e.to_all[i] < e.to_all[central]:
            central = i
    _fill_row(e, central, start, stop)
    radius = diameter = greatest(e.row, start, stop)
    for i in range(start, stop):
        e.reach[e.members[i]] = min(e.reach[e.members[i]], e.row[i] + radius)
    for i in range(start, stop):
        if e.reach[e.members[i]] > diameter:
            _fill_row(e, i, start, stop)
            e.reach[e.members[i]] = greatest(e.row, start, stop)
            diameter = max(diameter, e.reach[e.members[i]])
    return diameter


@subroutine(_nrt=False)
def _grow_splinter(e: _Entries, start: int, stop: int) -> None:
    """Mark the members that move, and sum each member's distances to them."""
    row, to_all, to_splinter, gain, moved = e.row, e.to_all, e.to_splinter, e.gain, e.moved
    staying = leaving = 0.0
    for j in range(start, stop):
        to_splinter[j], moved[j], gain[j] = 0.0, 0, max(to_all[j], 0.0)
        staying += e.weight[j]
    for turn in range(stop - start - 1):
        best, mover = greatest(gain, start, stop), start
        if turn and best == 0:
            return
        while mover < stop - 1 and gain[uint64(mover)] < best:
            mover += 1
        _fill_row(e, mover, start, stop)
        own, moved[mover] = e.weight[mover], 1
        leaving += own
        staying -= own
        per_staying, per_leaving = 1 / max(staying - 1, 1.0), 1 / leaving
        for j in range(uint64(start), uint64(stop)):
            to_splinter[j] += own * row[j]
            ahead = (to_all[j] - to_splinter[j]) * per_staying - to_splinter[j] * per_leaving
            gain[j] = 0.0 if moved[j] else ahead


@subroutine(_nrt=False)
def _separate(e: _Entries, start: int, stop: int) -> int:
    """Put the splinter group last, and return where it starts."""
    middle, left = start, 0
    for j in range(start, stop):
        if e.moved[j]:
            e.spare[left], e.gain[left] = e.members[j], e.to_splinter[j]
            left += 1
        else:
            e.members[middle], e.to_all[middle] = e.members[j], e.to_all[j] - e.to_splinter[j]
            middle += 1
    for j in range(left):
        e.members[middle + j], e.to_all[middle + j] = e.spare[j], e.gain[j]
    return middle


@kernel(_nrt=False)
def _split_all(e: _Entries, pending: Ints, peaks: Floats, pairs: Ints, diameters: Floats) -> None:
    """`peaks` holds the size of the sums from which a pending cluster's own were derived."""
    pending[0, 0], pending[0, 1], peaks[0], depth = 0, len(e.members), np.inf, 1
    for step in range(len(diameters)):
        depth -= 1
        start, stop, peak = pending[depth, 0], pending[depth, 1], peaks[depth]
        for j in range(start, stop):
            e.weight[j] = e.weights[e.members[j]]
            for f in range(len(e.columns)):
                e.columns[f, j] = e.points[e.members[j], f]
        if e.to_all[start] < peak * _MOST_CANCELLED:
            _sum_distances(e, start, stop)
            peak = e.to_all[start]
        diameters[step] = _diameter(e, start, stop)
        _grow_splinter(e, start, stop)
        middle = _separate(e, start, stop)
        pairs[step, 0], pairs[step, 1] = e.members[start], e.members[middle]
        for first, last in ((start, middle), (middle, stop)):
            if last - first > 1:
                pending[depth, 0], pending[depth, 1], peaks[depth] = first, last, peak
                depth += 1
