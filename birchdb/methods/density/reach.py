"""How far one must go from an entry to gather some weight of rows."""

import numpy as np
from numba import uint64

from birchdb.arrays import Floats, Ints
from birchdb.compiled.jit import kernel
from birchdb.compiled.threads import map_ranges
from birchdb.methods.interface import Entries
from birchdb.methods.shared.nearest import kernel_input
from birchdb.methods.shared.pairwise import as_columns, squared_distances

_ROWS_PER_TASK = 512
_ROUNDING = 1e-9  # Ten weights of 0.1 must add up to 1.


def dimensions(entries: Entries) -> int:
    """How many columns vary."""
    return max(int((entries.mean != entries.mean[0]).any(axis=0).sum()), 1)


def spreads_in_a_plane(entries: Entries) -> Floats:
    """Squared. In many dimensions the whole spread would drown the gaps between clusters."""
    return entries.ssd / entries.n * min(2 / dimensions(entries), 1)


def core_distances(entries: Entries, weight: float) -> Floats:
    """The radius that holds `weight` around a row of each entry, that row included.

    The spread of two entries adds to the distance between them. Of the last entry only a part is
    needed, which lies that much nearer, unless its rows are all equal.
    """
    count = len(entries)
    weight = min(weight, entries.n.sum()) * (1 - _ROUNDING)
    points, columns = kernel_input(entries.mean, float), as_columns(entries.mean)
    weights, spreads = kernel_input(entries.n, float), spreads_in_a_plane(entries)
    last, found = np.empty(count, np.int64), np.empty((2, count))

    def work(start: int, stop: int) -> None:
        scratch = np.empty(count), np.empty(count + 1, np.int64)
        _gather(points, columns, weights, spreads, weight, start, stop, *scratch, last, found)

    map_ranges(work, count, _ROWS_PER_TASK)
    needed = np.where(spreads[last] > 0, weight / found[1], 1)
    return np.sqrt(found[0] + spreads) * needed ** (1 / dimensions(entries))


@kernel(_nrt=False)
def _gather(
    points: Floats,
    columns: Floats,
    weights: Floats,
    spreads: Floats,
    wanted: float,
    start: int,
    stop: int,
    row: Floats,
    heap: Ints,
    last: Ints,
    found: Floats,
) -> None:
    """The heap has the nearest entries that are just enough, the farthest of them on top."""
    count = len(points)
    for i in range(start, stop):
        squared_distances(columns, points[i], 0, count, row)
        for j in range(uint64(count)):
            row[j] += spreads[j]
        size, held, bound = 0, 0.0, np.inf
        # Entries that are stored close together lie close together, and tighten the bound early.
        first = max(i - 32, 0)
        for lap in range(2):
            for j in range(uint64(0 if lap else first), uint64(first if lap else count)):
                if row[j] >= bound:
                    continue
                place, size, held = size, size + 1, held + weights[j]
                while place and row[heap[(place - 1) >> 1]] < row[j]:
                    heap[place], place = heap[(place - 1) >> 1], (place - 1) >> 1
                heap[place] = j
                while held - weights[heap[0]] >= wanted:
                    held, size = held - weights[heap[0]], size - 1
                    moved, place, child = heap[size], 0, 1
                    while child < size:
                        child += child + 1 < size and row[heap[child + 1]] > row[heap[child]]
                        if row[heap[child]] <= row[moved]:
                            break
                        heap[place], place, child = heap[child], child, 2 * child + 1
                    heap[place] = moved
                if held >= wanted:
                    bound = row[heap[0]]
        last[i], found[0, i], found[1, i] = heap[0], row[heap[0]], held
