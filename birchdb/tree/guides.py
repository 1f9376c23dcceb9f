"""A guide is a throwaway float32 copy of a page's centres, laid out for a vectorised search.

It is centred and scaled for its own page, so data far from the origin keeps its digits. A guide
only proposes an entry: the absorption test and every stored value stay float64.
"""

import numpy as np
from numpy.typing import NDArray

from birchdb.arrays import Floats
from birchdb.cf.algebra import D1, D2, D3, Rule, distance_from_parts, gap_squared, scatter
from birchdb.cf.cells import MEAN, WEIGHT
from birchdb.compiled.jit import subroutine
from birchdb.compiled.lanes import (
    DOUBLES,
    SINGLES,
    Pointer,
    least_key,
    load,
    load_singles,
    magnitude,
    multiply_add,
    past,
    row_at,
    store_rounded,
    zero_singles,
)

Singles = NDArray[np.float32]
_CACHE_LINE = 64
_SPAN = 1e6  # A page's size in its guide: squares 1e50 times smaller still fit in a float32.


def blank_guides(count: int, stride: int, width: int) -> tuple[Singles, Floats]:
    """The guides, and for each a frame of reference: an origin, then a gain per column.

    A guide has a panel for every SINGLES slots. A panel has a row for each column (and one of zeros
    if they are odd), then a factor and a bias that turn the squared gap into the tree's distance.
    """
    size = -(-(stride - 1) // SINGLES) * (width + width % 2 + 2) * SINGLES
    memory = np.empty(count * size + _CACHE_LINE, np.float32)
    start = -memory.ctypes.data % _CACHE_LINE // memory.itemsize
    return memory[start : start + count * size].reshape(count, size), np.empty((count, 2 * width))


@subroutine(_nrt=False)
def draw_guide(
    guide: Pointer, reference: Pointer, page: Pointer, count: int, rule: Rule, weight: float
) -> None:
    """For routing points of about this weight."""
    width = rule.metric.shape[1]
    metric, length, rows = row_at(rule.metric, 0), MEAN + 2 * width, width + width % 2
    heaviest = page
    for slot in range(1, count):
        if page[slot * length + WEIGHT] > heaviest[WEIGHT]:
            heaviest = past(page, slot * length)
    origin, span_squared = past(heaviest, MEAN), 1e-290
    for slot in range(count):
        gap = gap_squared(past(page, slot * length + MEAN), origin, metric, width)
        span_squared = gap if gap > span_squared else span_squared
    gain = _SPAN / np.sqrt(span_squared)
    for j in range(width):
        reference[j], reference[width + j] = origin[j], metric[width + j] * gain
    unit = distance_from_parts(rule.distance, 1.0, heaviest[WEIGHT], 0.0, weight, 0.0)
    for slot in range((count + SINGLES - 1) // SINGLES * SINGLES):
        lane = past(guide, slot // SINGLES * (rows + 2) * SINGLES + slot % SINGLES)
        # A spare lane repeats slot 0, which wins the tie.
        cell = past(page, slot * length) if slot < count else page
        lane[(rows - 1) * SINGLES] = 0.0
        for j in range(width):
            lane[j * SINGLES] = (cell[MEAN + j] - reference[j]) * reference[width + j]
        n = cell[WEIGHT]
        spread = scatter(cell, metric, width) if D2 <= rule.distance <= D3 else 0.0
        factor = distance_from_parts(rule.distance, 1.0, n, 0.0, weight, 0.0)
        bias = distance_from_parts(rule.distance, 0.0, n, spread, weight, 0.0)
        lane[rows * SINGLES] = factor / unit
        lane[(rows + 1) * SINGLES] = bias / unit * gain * gain


@subroutine(_nrt=False, forceinline=True)
def closest_slot(
    guide: Pointer, reference: Pointer, count: int, point: Pointer, local: Pointer, rule: Rule
) -> int:
    """`local` is float32 room for the point, and DOUBLES more."""
    width = rule.metric.shape[1]
    rows = width + width % 2
    for j in range(0, width, DOUBLES):
        shifted = load(point, j, width) - load(reference, j, width)
        store_rounded(local, j, shifted * load(past(reference, width), j, width))
    closest, least = 0, 2**32
    for first in range(0, count, SINGLES):
        panel = past(guide, first * (rows + 2))
        even, odd = zero_singles(), zero_singles()
        for j in range(0, rows, 2):
            a = load_singles(panel, j * SINGLES) - local[j]
            b = load_singles(panel, (j + 1) * SINGLES) - local[j + 1]
            if rule.distance == D1:
                even, odd = even + magnitude(a), odd + magnitude(b)
            else:
                even, odd = multiply_add(a, a, even), multiply_add(b, b, odd)
        factor, bias = (
            load_singles(panel, rows * SINGLES),
            load_singles(panel, (rows + 1) * SINGLES),
        )
        key = least_key(multiply_add(even + odd, factor, bias))
        if key | (SINGLES - 1) < least:
            closest, least = first + (key & (SINGLES - 1)), key & -SINGLES
    return closest if closest < count else 0
