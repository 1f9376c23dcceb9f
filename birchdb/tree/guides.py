"""A guide is a throwaway float32 copy of a page's centres, laid out for a vectorised search.

It is centred and scaled for its own page, so data far from the origin keeps its digits. A guide
only proposes an entry: the absorption test and every stored value stay float64.
"""

from typing import Any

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
    add_square,
    least_key,
    load,
    load_singles,
    magnitude,
    past,
    prefetch,
    row_at,
    store_rounded,
    zero_singles,
)

Singles = NDArray[np.float32]
QUAD = 4
MOST_IN_FLIGHT = 16
_NARROW = 64
_CACHE_LINE = 64
_NO_KEY = 2**62
_SLOT_BITS = 2**16 - 1
_SPAN = 1e6  # A page's size in its guide: squares 1e50 times smaller still fit in a float32.


def blank_guides(count: int, stride: int, width: int) -> tuple[Singles, Floats]:
    """The guides, and for each a frame of reference: an origin, then a gain per column.

    A guide has a panel for every SINGLES slots. A panel has a row for each column, then a factor
    and a bias that turn the squared gap into the tree's distance.
    """
    size = -(-(stride - 1) // SINGLES) * (width + 2) * SINGLES
    memory = np.empty(count * size + _CACHE_LINE, np.float32)
    start = -memory.ctypes.data % _CACHE_LINE // memory.itemsize
    return memory[start : start + count * size].reshape(count, size), np.empty((count, 2 * width))


def blank_local(width: int) -> Singles:
    """Room for `find_closest` to put its points in a guide's frame of reference."""
    return np.empty(QUAD * (width + DOUBLES), np.float32)


@subroutine(_nrt=False)
def draw_guide(
    guide: Pointer, reference: Pointer, page: Pointer, count: int, rule: Rule, weight: float
) -> None:
    """For routing points of about this weight."""
    width = rule.metric.shape[1]
    metric, length = row_at(rule.metric, 0), MEAN + 2 * width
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
        lane = past(guide, slot // SINGLES * (width + 2) * SINGLES + slot % SINGLES)
        # A spare lane repeats slot 0, which wins the tie.
        cell = past(page, slot * length) if slot < count else page
        for j in range(width):
            lane[j * SINGLES] = (cell[MEAN + j] - reference[j]) * reference[width + j]
        n = cell[WEIGHT]
        spread = scatter(cell, metric, width) if D2 <= rule.distance <= D3 else 0.0
        factor = distance_from_parts(rule.distance, 1.0, n, 0.0, weight, 0.0)
        bias = distance_from_parts(rule.distance, 0.0, n, spread, weight, 0.0)
        lane[width * SINGLES] = factor / unit
        lane[(width + 1) * SINGLES] = bias / unit * gain * gain


@subroutine(_nrt=False, forceinline=True)
def rows_in_flight(width: int) -> int:
    """Enough to hide the wait for memory, and few enough to stay in the nearest cache."""
    return MOST_IN_FLIGHT if width <= _NARROW else QUAD


@subroutine(_nrt=False)
def find_closest(
    guide: Pointer,
    reference: Pointer,
    count: int,
    points: Any,
    rows: Pointer,
    row_count: int,
    known_rows: int,
    rule: Rule,
    local: Pointer,
    slots: Pointer,
) -> None:
    """The closest slot for each of `points[rows]`. Four at a time share each load of the guide.

    Up to three slots past `row_count` are written too. The rest of the `known_rows` come next.
    """
    width = rule.metric.shape[1]
    pitch, gains = width + DOUBLES, past(reference, width)
    one, two, three = past(local, pitch), past(local, 2 * pitch), past(local, 3 * pitch)
    for i in range(0, row_count, QUAD):
        last = row_count - 1
        a = row_at(points, rows[i])
        b = row_at(points, rows[i + 1 if i + 1 < last else last])
        c = row_at(points, rows[i + 2 if i + 2 < last else last])
        d = row_at(points, rows[i + 3 if i + 3 < last else last])
        soon = i + rows_in_flight(width)
        for k in range(soon, soon + QUAD if soon + QUAD < known_rows else known_rows):
            coming = row_at(points, rows[k])
            for j in range(0, width - 1, DOUBLES):
                prefetch(coming, j)
            prefetch(coming, width - 1)
        for j in range(0, width, DOUBLES):
            origin, gain = load(reference, j, width), load(gains, j, width)
            store_rounded(local, j, (load(a, j, width) - origin) * gain)
            store_rounded(one, j, (load(b, j, width) - origin) * gain)
            store_rounded(two, j, (load(c, j, width) - origin) * gain)
            store_rounded(three, j, (load(d, j, width) - origin) * gain)
        key_a = key_b = key_c = key_d = _NO_KEY
        for first in range(0, count, SINGLES):
            panel = past(guide, first * (width + 2))
            to_a = to_b = to_c = to_d = zero_singles()
            if rule.distance == D1:
                for j in range(width):
                    centres = load_singles(panel, j * SINGLES)
                    to_a = to_a + magnitude(centres - local[j])
                    to_b = to_b + magnitude(centres - one[j])
                    to_c = to_c + magnitude(centres - two[j])
                    to_d = to_d + magnitude(centres - three[j])
            else:
                for j in range(width):
                    centres = load_singles(panel, j * SINGLES)
                    to_a = add_square(to_a, centres - local[j])
                    to_b = add_square(to_b, centres - one[j])
                    to_c = add_square(to_c, centres - two[j])
                    to_d = add_square(to_d, centres - three[j])
            factor = load_singles(panel, width * SINGLES)
            bias = load_singles(panel, (width + 1) * SINGLES)
            key_a = _better(key_a, least_key(to_a * factor + bias), first)
            key_b = _better(key_b, least_key(to_b * factor + bias), first)
            key_c = _better(key_c, least_key(to_c * factor + bias), first)
            key_d = _better(key_d, least_key(to_d * factor + bias), first)
        slots[i], slots[i + 1] = key_a & _SLOT_BITS, key_b & _SLOT_BITS
        slots[i + 2], slots[i + 3] = key_c & _SLOT_BITS, key_d & _SLOT_BITS


@subroutine(_nrt=False, forceinline=True)
def _better(best: int, key: int, first: int) -> int:
    """Keys of different panels compare once the slot's whole number is in the low bits."""
    key = (key >> 5 << 16) + first + (key & 31)
    return key if key < best else best
