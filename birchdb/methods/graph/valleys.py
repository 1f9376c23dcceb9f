"""Regions that a valley in the density sets apart, whatever their shape.

The density is flooded from the top, as in ToMATo (Chazal, Guibas, Oudot and Skraba). Two islands
that meet stay apart if both lie, on average, further above the pass than chance explains.
"""

import numpy as np

from birchdb.arrays import Flags, Floats, Ints
from birchdb.compiled.jit import kernel
from birchdb.methods.graph.modularity import without_gaps
from birchdb.methods.shared.disjoint_sets import find_root
from birchdb.methods.shared.neighbours import Neighbours

_DEPTH = 1.5  # In standard errors of a density.
_MOST_DIMENSIONS = 3  # In more, a neighbourhood's size says little about the density.
_STRIDE = 1.2  # Of an entry's spacing. A longer edge crosses a gap.
_TINY = 1e-100


def dimension(near: Neighbours) -> float:
    """How many dimensions the entries fill, by Levina and Bickel's estimate."""
    distance = near.distance[:, :10] + _TINY
    return float(1 / max(np.median(np.log(distance[:, -1:] / distance).mean(axis=1)) * 10 / 9, 0.01))


def basins(weights: Floats, wide: Neighbours, listed: int, width: int) -> Ints:
    near = wide.first(listed)
    power = min(dimension(near), width, _MOST_DIMENSIONS)
    spacing = np.sqrt((near.distance**2).mean(axis=1)) + _TINY
    height = np.log(weights + weights[near.entry].sum(axis=1)) - power * np.log(spacing)
    # Neighbourhoods that barely overlap differ by chance, and by the slope, which only adds caution.
    error = 1.2 * np.median(np.abs(height - height[wide.entry[:, -1]]))
    stride = _STRIDE * np.minimum(spacing[:, None], spacing[near.entry])
    passes = np.minimum(height[:, None], height[near.entry])
    passes -= power * np.log(np.maximum(near.distance / stride, 1))
    parent = np.arange(len(weights))
    sums = np.column_stack([np.ones(len(weights)), weights, weights * height])
    order = np.argsort(-passes, axis=None, kind="stable")
    _flood(near.entry, passes, order, _DEPTH * max(error,_FLOOR), sums, np.zeros(len(weights), bool), parent)
    return without_gaps(parent)

_FLOOR=0.05

@kernel(_nrt=False)
def _flood(
    entry: Ints, passes: Floats, order: Ints, depth: float, sums: Floats, apart: Flags, parent: Ints
) -> None:
    listed = entry.shape[1]
    for edge in order:
        i, rank = edge // listed, edge % listed
        a, b = find_root(parent, i), find_root(parent, entry[i, rank])
        if a == b:
            continue
        islands = 0
        for side in (a, b):
            size, above = sums[side, 0] / listed, sums[side, 2] / sums[side, 1] - passes[i, rank]
            islands += apart[side] or (size > 0.7 and above > depth * (1 + 2 / np.sqrt(size)))
        if islands == 2:
            apart[a] = apart[b] = True
        else:
            parent[b] = a
            apart[a] |= apart[b]
            for column in range(3):
                sums[a, column] += sums[b, column]
    for i in range(len(parent)):
        parent[i] = find_root(parent, i)
