"""Regions that a valley in the density sets apart, whatever their shape.

The density is flooded from the top, as in ToMATo (Chazal, Guibas, Oudot and Skraba). Two islands
that meet stay apart if both lie, on average, further above the pass than chance explains.
"""

import numpy as np

from birchdb.arrays import Flags, Floats, Ints
from birchdb.compiled.jit import kernel
from birchdb.methods.graph.network import inverse_dimensions
from birchdb.methods.shared.disjoint_sets import find_root
from birchdb.methods.shared.neighbours import Neighbours
from birchdb.methods.shared.overlap import without_gaps

_LISTED = 10
# How many neighbours give a density, and how many of its standard errors make a valley. The
# second pair is for thin curves that lie close together.
_SCALES = ((10, 1.58), (3, 3.0))
_LEAST_ERROR = 0.1  # On a lattice, neighbourhoods do not differ at all.
_MOST_DIMENSIONS = 3  # In more, a neighbourhood's size says little about the density.
_STRIDE = 1.2  # Of an entry's spacing. A longer edge crosses a gap.
_REMOTE = 5  # Spacings.
_GROWTH_IN_A_PLANE = 3
_TINY = 1e-100


def basins(weights: Floats, wide: Neighbours, width: int, least: float, caution: float = 1) -> Ints:
    """Each entry's region. A region weighs more than `least`."""
    found = [
        _at_scale(weights, wide, width, least, local, caution * depth) for local, depth in _SCALES
    ]
    return max(found, key=lambda labels: labels.max())


def _at_scale(
    weights: Floats, wide: Neighbours, width: int, least: float, used: int, depth: float
) -> Ints:
    near, local = wide.first(_LISTED), wide.first(used)
    count, listed = local.entry.shape
    power = min(1 / np.median(inverse_dimensions(local)), width, _MOST_DIMENSIONS)
    spacing = np.sqrt((local.distance**2).mean(axis=1)) + _TINY
    gathered = weights + weights[local.entry].sum(axis=1)
    height = np.log(gathered) - power * np.log(spacing)
    # Counting gives one estimate of the error, and the scatter between neighbourhoods that barely
    # overlap gives another.
    scatter = 1.2 * np.median(np.abs(height - height[wide.entry[:, : 3 * used][:, -1]]))
    counting = np.sqrt(0.8 * weights.min() / np.median(gathered) + 0.2 / (listed + 1))
    error = max(np.sqrt(scatter * counting), _LEAST_ERROR)
    # A thin shape has more places where chance can break it.
    error *= np.sqrt(max(2 / power, 1)) * np.clip(_GROWTH_IN_A_PLANE / _growth(wide), 1, 1.5)

    strides = near.distance / np.minimum(spacing[:, None], spacing[near.entry])
    passes = np.minimum(height[:, None], height[near.entry])
    passes -= power * np.log(np.maximum(strides / _STRIDE, 1))
    passes[strides > _REMOTE * _LISTED / used] = -np.inf
    order = np.argsort(-passes, axis=None, kind="stable")
    sums = np.column_stack([np.ones(count), weights, weights * height])
    parent, apart = np.arange(count), np.zeros(count, bool)
    _flood(near.entry, passes, order, depth * error, least, sums, apart, parent)
    return without_gaps(parent)


def _growth(wide: Neighbours) -> float:
    """How many times more entries two steps reach than one: about 2 along a thin shape."""
    near = wide.entry[:: -(-len(wide.entry) // 200)]
    reached = np.sort(wide.entry[near].reshape(len(near), -1), axis=1)
    return float(np.median((np.diff(reached) > 0).sum(axis=1) + 1)) / (near.shape[1] + 1)


@kernel(_nrt=False)
def _flood(
    entry: Ints,
    passes: Floats,
    order: Ints,
    depth: float,
    least: float,
    sums: Floats,
    apart: Flags,
    parent: Ints,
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
            # A remote group needs weight only: in a large tree it may be a single entry.
            stands = above == np.inf or (size > 0.7 and above > depth * (1 + 2 / np.sqrt(size)))
            islands += apart[side] or (stands and sums[side, 1] > least)
        if islands == 2:
            apart[a] = apart[b] = True
        else:
            parent[b] = a
            apart[a] |= apart[b]
            for column in range(3):
                sums[a, column] += sums[b, column]
    for i in range(len(parent)):
        parent[i] = find_root(parent, i)
