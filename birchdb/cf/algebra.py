"""Compiled arithmetic on cells. Every distance is squared and measured in the metric."""

from typing import NamedTuple

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.cf.cells import CHANGED, ERROR, ID, MEAN, ROWS, WEIGHT
from birchdb.compiled.jit import kernel, subroutine
from birchdb.compiled.lanes import (
    DOUBLES,
    Pointer,
    doubles_of,
    load,
    magnitude,
    past,
    row_at,
    store,
    total,
)
from birchdb.compiled.threads import map_ranges, thread_count

D0, D1, D2, D3, D4 = range(5)
RADIUS, DIAMETER, CENTROID = range(3)

# By its radius alone, an entry of n points would swallow one that is T * sqrt(n) away.
FARTHEST_IN_THRESHOLDS = 3.0
_WELL_KNOWN = 256  # Rows enough to trust an entry's radius.
_WORTH_LANES = 4
_WORTH_THREADS = 2**18


class Rule(NamedTuple):
    """How a tree measures."""

    metric: Floats  # Two rows: the weight of each squared column, and its square root.
    distance: int
    absorb: int
    threshold_squared: float
    most_radii_squared: float  # How far an entry of many rows reaches, in its own radii.


@subroutine(_nrt=False, forceinline=True)
def gap_squared(a: Pointer, b: Pointer, metric: Pointer, width: int) -> float:
    """Between two centres."""
    if width < _WORTH_LANES:
        squares = 0.0
        for j in range(width):
            squares += (a[j] - b[j]) * (a[j] - b[j]) * metric[j]
        return squares
    sums = doubles_of(0)
    for j in range(0, width, DOUBLES):
        gap = load(a, j, width) - load(b, j, width)
        sums = sums + gap * gap * load(metric, j, width)
    return total(sums)


@subroutine(_nrt=False, forceinline=True)
def scatter(cell: Pointer, metric: Pointer, width: int) -> float:
    """The squared deviations, summed over the columns."""
    sums = doubles_of(0)
    for j in range(0, width, DOUBLES):
        sums = sums + load(past(cell, MEAN + width), j, width) * load(metric, j, width)
    return total(sums)


@subroutine(_nrt=False, forceinline=True)
def diameter_squared(weight: float, scatter: float) -> float:
    """Below a weight of 2, as ageing leaves it, a CF is measured as a pair."""
    return 2.0 * scatter / (weight - 1.0) if weight > 2.0 else 4.0 * scatter / weight


@subroutine(_nrt=False, forceinline=True)
def distance_from_parts(
    kind: int, gap: float, n_a: float, scatter_a: float, n_b: float, scatter_b: float
) -> float:
    if kind == D2:
        return gap + scatter_a / n_a + scatter_b / n_b
    if kind < D2:
        return gap
    increase = n_a * (n_b / (n_a + n_b)) * gap
    return increase if kind == D4 else diameter_squared(n_a + n_b, scatter_a + scatter_b + increase)


@subroutine(_nrt=False, forceinline=True)
def distance(a: Pointer, b: Pointer, kind: int, metric: Pointer, width: int) -> float:
    if kind == D1:
        sums = doubles_of(0)
        for j in range(0, width, DOUBLES):
            step = load(past(a, MEAN), j, width) - load(past(b, MEAN), j, width)
            sums = sums + magnitude(step) * load(past(metric, width), j, width)
        return total(sums) * total(sums)
    scatter_a = scatter_b = 0.0
    if D2 <= kind <= D3:
        scatter_a, scatter_b = scatter(a, metric, width), scatter(b, metric, width)
    gap = gap_squared(past(a, MEAN), past(b, MEAN), metric, width)
    return distance_from_parts(kind, gap, a[WEIGHT], scatter_a, b[WEIGHT], scatter_b)


@subroutine(_nrt=False, forceinline=True)
def extent_squared(absorb: int, gap: float, weight: float, scatter: float) -> float:
    """What the threshold bounds, for the union of two CFs whose centres are `gap` apart."""
    if absorb == CENTROID:
        return gap
    size = scatter / weight if absorb == RADIUS else diameter_squared(weight, scatter)
    floor = gap * (1.0 / (FARTHEST_IN_THRESHOLDS * FARTHEST_IN_THRESHOLDS))
    return size if size > floor else floor


@subroutine(_nrt=False, forceinline=True)
def try_union(
    cell: Pointer, weight: float, mean: Pointer, scatters: float, rule: Rule
) -> tuple[bool, float]:
    """Whether the entry may absorb this CF, and the scatter that it would then have.

    `scatters` is the sum of the two that they have now.
    """
    gap = gap_squared(past(cell, MEAN), mean, row_at(rule.metric, 0), rule.metric.shape[1])
    union = cell[WEIGHT] + weight
    spread = scatters + cell[WEIGHT] * (weight / union) * gap
    is_within = extent_squared(rule.absorb, gap, union, spread) <= rule.threshold_squared
    is_far = gap * cell[WEIGHT] > rule.most_radii_squared * scatters
    return is_within & ~(is_far & (cell[ROWS] >= _WELL_KNOWN)), spread


@subroutine(_nrt=False, forceinline=True)
def absorb(cell: Pointer, weight: float, rows: float, mean: Pointer, width: int) -> None:
    """Add weight that lies all at one place."""
    union = cell[WEIGHT] + weight
    share = weight / union
    harmonic = cell[WEIGHT] * share
    means, deviations = past(cell, MEAN), past(cell, MEAN + width)
    for j in range(0, width, DOUBLES):
        old, ssd = load(means, j, width), load(deviations, j, width)
        gap = load(mean, j, width) - old
        store(means, j, width, old + gap * share)
        store(deviations, j, width, ssd + gap * gap * harmonic)
    cell[WEIGHT] = union
    cell[ROWS] += rows
    cell[CHANGED] = 1.0


@subroutine(_nrt=False)
def add(cell: Pointer, other: Pointer, width: int) -> None:
    deviations, others = past(cell, MEAN + width), past(other, MEAN + width)
    for j in range(0, width, DOUBLES):
        store(deviations, j, width, load(deviations, j, width) + load(others, j, width))
    absorb(cell, other[WEIGHT], other[ROWS], past(other, MEAN), width)
    if other[ERROR] > cell[ERROR]:
        cell[ERROR] = other[ERROR]


@subroutine(_nrt=False)
def copy(cell: Pointer, other: Pointer, width: int) -> None:
    length = MEAN + 2 * width
    for j in range(0, length, DOUBLES):
        store(cell, j, length, load(other, j, length))
    cell[CHANGED] = 1.0


@kernel(_nrt=False)
def _add_into(cells: Floats, members: Ints, groups: Ints, first: int, sums: Floats) -> None:
    """`sums` are those of the groups from `first` on."""
    width = (cells.shape[1] - MEAN) // 2
    for group in range(len(sums)):  # Fresh memory that is read first is mapped twice, and slowly.
        row_at(sums, group)[WEIGHT] = 0.0
    for i in range(len(members)):
        if not 0 <= groups[i] - first < len(sums):
            continue
        member, into = row_at(cells, members[i]), row_at(sums, groups[i] - first)
        if into[WEIGHT] == 0.0:
            copy(into, member, width)
        else:
            add(into, member, width)
            if member[ID] < into[ID]:
                into[ID] = member[ID]


def summed(cells: Floats, groups: Ints, count: int, members: Ints | None = None) -> Floats:
    """The sum of each group of the cells, or of those that `members` picks.

    A sum keeps its oldest member's id.
    """
    sums = np.zeros((count, cells.shape[1]))
    picked = np.arange(len(cells)) if members is None else members
    step = count // (thread_count() if len(picked) * cells.shape[1] > _WORTH_THREADS else 1) + 1
    map_ranges(lambda a, b: _add_into(cells, picked, groups, a, sums[a:b]), count, step)
    return sums


def total_of(cells: Floats) -> Floats:
    return summed(cells, np.zeros(len(cells), np.int64), 1)
