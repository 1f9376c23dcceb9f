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
    Vector,
    add_product,
    aligned_singles,
    if_less,
    load,
    load_singles,
    magnitude,
    past,
    prefetch,
    prefetch_row,
    row_at,
    singles_of,
    store,
    store_rounded,
    store_singles,
    transpose,
)

Singles = NDArray[np.float32]
_SPAN = 1e6  # A page's size in its guide: squares 1e50 times smaller still fit in a float32.
_SPARE = DOUBLES + 2
_STRETCH = 32


def blank_guides(count: int, stride: int, width: int) -> tuple[Singles, Floats]:
    """The guides, and for each a frame of reference: an origin, then a gain per column.

    A guide has a row for each slot: its centre, and then a factor and a bias that turn the squared
    gap into the tree's distance.
    """
    return np.empty((count, stride * (width + _SPARE)), np.float32), np.empty((count, 2 * width))


def blank_tile(width: int) -> Singles:
    """Room for SINGLES points in a guide's frame of reference, a column at a time."""
    return aligned_singles(SINGLES * (width + DOUBLES))


@subroutine(_nrt=False)
def draw_guide(
    guide: Pointer, reference: Pointer, page: Pointer, count: int, rule: Rule, weight: float
) -> None:
    """For routing points of about this weight."""
    width = rule.metric.shape[1]
    metric, length, gains = row_at(rule.metric, 0), MEAN + 2 * width, past(reference, width)
    heaviest = page
    for slot in range(1, count):
        if page[slot * length + WEIGHT] > heaviest[WEIGHT]:
            heaviest = past(page, slot * length)
    origin, span_squared = past(heaviest, MEAN), 1e-290
    for slot in range(count):
        gap = gap_squared(past(page, slot * length + MEAN), origin, metric, width)
        span_squared = gap if gap > span_squared else span_squared
    gain = _SPAN / np.sqrt(span_squared)
    for j in range(0, width, DOUBLES):
        store(reference, j, width, load(origin, j, width))
        store(gains, j, width, load(past(metric, width), j, width) * gain)
    unit = distance_from_parts(rule.distance, 1.0, heaviest[WEIGHT], 0.0, weight, 0.0)
    for slot in range(count):
        cell, centre = past(page, slot * length), past(guide, slot * (width + _SPARE))
        for j in range(0, width, DOUBLES):
            offset = load(past(cell, MEAN), j, width) - load(origin, j, width)
            store_rounded(centre, j, offset * load(gains, j, width))
        n = cell[WEIGHT]
        spread = scatter(cell, metric, width) if D2 <= rule.distance <= D3 else 0.0
        factor = distance_from_parts(rule.distance, 1.0, n, 0.0, weight, 0.0)
        bias = distance_from_parts(rule.distance, 0.0, n, spread, weight, 0.0)
        centre[width], centre[width + 1] = factor / unit, bias / unit * gain * gain


@subroutine(_nrt=False, forceinline=True)
def fill_tile(
    tile: Pointer, points: Any, rows: Pointer, count: int, origins: Pointer, gains: Pointer
) -> None:
    width = points.shape[1]
    for j in range(0, width, DOUBLES):
        origin, gain = load(origins, j, width), load(gains, j, width)
        columns = past(tile, j * SINGLES)
        for i in range(count):
            point = row_at(points, rows[i])
            prefetch(point, j + 32)
            store_rounded(columns, i * DOUBLES, (load(point, j, width) - origin) * gain)
        transpose(columns)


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
    tile: Pointer,
) -> None:
    """The closest slot for each of up to SINGLES `points[rows]`, left at the start of `tile`.

    A row takes a lane, and four centres share each load. The rest of the `known_rows` come next.
    """
    width = rule.metric.shape[1]
    pitch = width + _SPARE
    fill_tile(tile, points, rows, row_count, reference, past(reference, width))
    least, closest = singles_of(np.inf), singles_of(0)
    fetched, credit = row_count, 0
    next_end = row_count + SINGLES if row_count + SINGLES < known_rows else known_rows
    for first in range(0, count, 4):
        a = past(guide, first * pitch)
        # A spare place repeats the one before, which wins the tie.
        b = past(a, pitch if first + 1 < count else 0)
        c = past(b, pitch if first + 2 < count else 0)
        d = past(c, pitch if first + 3 < count else 0)
        to_a = to_b = to_c = to_d = singles_of(0)
        for start in range(0, width, _STRETCH):
            stop = start + _STRETCH if start + _STRETCH < width else width
            # Ask for the next rows at an even pace, since the processor drops a long burst.
            credit += (stop - start) * 4 * SINGLES
            while credit > 0 and fetched < next_end:
                prefetch_row(row_at(points, rows[fetched]), width)
                fetched, credit = fetched + 1, credit - width * count
            if rule.distance == D1:
                for j in range(start, stop):
                    values = load_singles(tile, j * SINGLES)
                    to_a, to_b = to_a + magnitude(values - a[j]), to_b + magnitude(values - b[j])
                    to_c, to_d = to_c + magnitude(values - c[j]), to_d + magnitude(values - d[j])
            else:
                for j in range(start, stop):
                    values = load_singles(tile, j * SINGLES)
                    to_a, to_b = _add_square(to_a, values - a[j]), _add_square(to_b, values - b[j])
                    to_c, to_d = _add_square(to_c, values - c[j]), _add_square(to_d, values - d[j])
        least, closest = _closer(least, closest, to_a, past(a, width), first)
        least, closest = _closer(least, closest, to_b, past(b, width), first + 1)
        least, closest = _closer(least, closest, to_c, past(c, width), first + 2)
        least, closest = _closer(least, closest, to_d, past(d, width), first + 3)
    store_singles(tile, 0, closest)


@subroutine(_nrt=False, forceinline=True)
def _add_square(sums: Vector, values: Vector) -> Vector:
    return add_product(sums, values, values)


@subroutine(_nrt=False, forceinline=True)
def _closer(
    least: Vector, closest: Vector, gaps: Vector, terms: Pointer, slot: int
) -> tuple[Vector, Vector]:
    apart = add_product(singles_of(terms[1]), gaps, singles_of(terms[0]))
    return if_less(apart, least, apart, least), if_less(apart, least, singles_of(slot), closest)
