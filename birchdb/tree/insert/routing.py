"""A router is a throwaway float32 copy of a page's centres, laid out for a vectorised search.

It is centred and scaled for its own page, so data far from the origin keeps its digits. A router
only proposes an entry: the absorption test and every stored value stay float64.
"""

from typing import Any

import numpy as np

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
    if_less,
    load,
    past,
    row_at,
    singles_of,
    store,
    store_rounded,
    store_singles,
)
from birchdb.compiled.tiles import AT_ONCE, GAPS, SQUARED_GAPS, Singles, fill_tile, measure

_SPAN = 1e6  # A page's size in its router: squares 1e50 times smaller still fit in a float32.
_SPARE = DOUBLES + 2


def blank_routers(count: int, stride: int, width: int) -> tuple[Singles, Floats]:
    """The routers, and for each a frame of reference as `fill_tile` takes it.

    A router has a row for each slot: its centre, and then a factor and a bias that turn the squared
    gap into the tree's distance.
    """
    size = (stride + AT_ONCE) * (width + _SPARE)
    return np.empty((count, size), np.float32), np.zeros((count, 3 * width))


@subroutine(_nrt=False)
def draw_router(
    router: Pointer, reference: Pointer, page: Pointer, count: int, rule: Rule, weight: float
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
    for slot in range((count + AT_ONCE - 1) // AT_ONCE * AT_ONCE):
        # A spare place repeats slot 0, which wins the tie.
        cell = past(page, slot * length) if slot < count else page
        centre = past(router, slot * (width + _SPARE))
        for j in range(0, width, DOUBLES):
            offset = load(past(cell, MEAN), j, width) - load(origin, j, width)
            store_rounded(centre, j, offset * load(gains, j, width))
        n = cell[WEIGHT]
        spread = scatter(cell, metric, width) if D2 <= rule.distance <= D3 else 0.0
        factor = distance_from_parts(rule.distance, 1.0, n, 0.0, weight, 0.0)
        bias = distance_from_parts(rule.distance, 0.0, n, spread, weight, 0.0)
        centre[width], centre[width + 1] = factor / unit, bias / unit * gain * gain


@subroutine(_nrt=False)
def find_closest(
    router: Pointer,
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

    The rest of the `known_rows` will be asked for next.
    """
    width = rule.metric.shape[1]
    pitch, kind = width + _SPARE, GAPS if rule.distance == D1 else SQUARED_GAPS
    fill_tile(tile, points, rows, row_count, reference)
    best = singles_of(np.inf), singles_of(0)
    pace = row_count, row_count + SINGLES if row_count + SINGLES < known_rows else known_rows, 0
    for slot in range(0, count, AT_ONCE):
        centre = past(router, slot * pitch)
        (a, b, c, d), pace = measure(tile, kind, centre, pitch, count, points, rows, pace)
        best = _closer(best, a, past(centre, width), slot)
        best = _closer(best, b, past(centre, width + pitch), slot + 1)
        best = _closer(best, c, past(centre, width + 2 * pitch), slot + 2)
        best = _closer(best, d, past(centre, width + 3 * pitch), slot + 3)
    store_singles(tile, 0, best[1])


@subroutine(_nrt=False, forceinline=True)
def _closer(
    best: tuple[Vector, Vector], gaps: Vector, terms: Pointer, slot: int
) -> tuple[Vector, Vector]:
    """The least distance so far in each lane, and its slot."""
    least, closest = best
    apart = add_product(singles_of(terms[1]), gaps, singles_of(terms[0]))
    return if_less(apart, least, apart, least), if_less(apart, least, singles_of(slot), closest)
