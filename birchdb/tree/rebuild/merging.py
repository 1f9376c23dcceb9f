"""Choosing which entries a rebuild merges.

Ward's method runs within small windows of near entries and proposes a merge for nearly every one.
The threshold rises just enough to allow a surplus of these, and the cheapest allowed are made.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from birchdb.arrays import Flags, Floats, Ints
from birchdb.cf.algebra import Rule, extent_squared, scatter
from birchdb.cf.cells import MEAN, ROWS, WEIGHT, features_of
from birchdb.compiled.jit import kernel, subroutine
from birchdb.compiled.lanes import (
    DOUBLES,
    Pointer,
    doubles_of,
    if_less,
    least_lane,
    load,
    row_at,
    store,
)
from birchdb.compiled.threads import map_ranges
from birchdb.tree.rebuild.bisection import partition

_WINDOW = 96
_WIDE_WINDOW = 48
_WIDE = 64
_WINDOWS_PER_TASK = 12
_SURPLUS = 2.5
_HUGE = 1e300
_WEIGHT, _ROWS, _SCATTER, _COST, _EXTENT, _PLACE = range(6)


class Proposals(NamedTuple):
    """For each cell: the cell that it would join, at what cost, and under what squared threshold.

    Costs and extents never fall from a merge to a later one that builds on it. A cell with nowhere
    to go joins itself, at an infinite cost.
    """

    into: Ints
    cost: Floats
    extent: Floats


@subroutine(_nrt=False)
def _measure_pairs(
    columns: Floats, metric: Pointer, weights: Pointer, count: int, costs: Floats
) -> None:
    """Ward's cost for each pair of a window, whose centres are the columns of `columns`."""
    huge = doubles_of(_HUGE)
    for a in range(count):
        from_a = row_at(costs, a)
        for b in range(0, a, DOUBLES):
            gaps = doubles_of(0)
            for j in range(len(columns)):
                values = row_at(columns, j)
                gap = load(values, b, a) - values[a]
                gaps = gaps + gap * gap * metric[j]
            others = load(weights, b, a)
            cost = gaps * (others / (others + weights[a]) * weights[a])
            store(from_a, b, a, if_less(cost, huge, cost, huge))
        from_a[a] = np.inf
    for a in range(count):
        for b in range(a):
            row_at(costs, b)[a] = row_at(costs, a)[b]


@subroutine(_nrt=False, forceinline=True)
def _cheapest(costs: Pointer, places: Pointer, count: int) -> tuple[int, float]:
    """Among the members that still have a finite place. The first wins a tie."""
    never = doubles_of(np.inf)
    least, where = never, never
    for c in range(0, count, DOUBLES):
        place = load(places, c, c + DOUBLES)
        cost = if_less(place, never, load(costs, c, count), never)
        least, where = if_less(cost, least, cost, least), if_less(cost, least, place, where)
    cheapest = least_lane(least)
    return int(least_lane(if_less(doubles_of(cheapest), least, never, where))), cheapest


@subroutine(_nrt=False, forceinline=True)
def _join_costs(costs: Floats, weights: Pointer, a: int, b: int, count: int) -> None:
    """Give `a` the costs of its union with `b`, by Lance and Williams' formula."""
    from_a, from_b, huge = row_at(costs, a), row_at(costs, b), doubles_of(_HUGE)
    n_a, n_b, between = weights[a], weights[b], from_a[b]
    for c in range(0, count, DOUBLES):
        n_c, to_a, to_b = load(weights, c, count), load(from_a, c, count), load(from_b, c, count)
        cost = ((n_c + n_a) * to_a + (n_c + n_b) * to_b - n_c * between) / (n_c + (n_a + n_b))
        # Rounding must not make a union nearer than both of its parts were.
        floor = if_less(to_a, to_b, to_a, to_b)
        store(from_a, c, count, if_less(cost, floor, floor, if_less(cost, huge, cost, huge)))
    from_a[a] = np.inf
    for c in range(count):
        row_at(costs, c)[a] = from_a[c]


@kernel(_nrt=False)
def _ward(
    cells: Floats,
    rule: Rule,
    order: Ints,
    bounds: Ints,
    looks_ahead: bool,
    proposals: Proposals,
    columns: Floats,
    costs: Floats,
    state: Floats,
    chain: Ints,
) -> None:
    metric, width = row_at(rule.metric, 0), rule.metric.shape[1]
    weights, places, links = row_at(state, _WEIGHT), row_at(state, _PLACE), row_at(chain, 0)
    rows, scatters = row_at(state, _ROWS), row_at(state, _SCATTER)
    last_cost, last_extent = row_at(state, _COST), row_at(state, _EXTENT)
    for window in range(len(bounds) - 1):
        members, count = row_at(order, bounds[window]), bounds[window + 1] - bounds[window]
        store(places, count, count + DOUBLES, doubles_of(np.inf))
        for a in range(count):
            cell = row_at(cells, members[a])
            weights[a], rows[a], places[a] = cell[WEIGHT], cell[ROWS], a
            scatters[a] = scatter(cell, metric, width)
            last_cost[a] = last_extent[a] = 0.0
            for j in range(width):
                row_at(columns, j)[a] = cell[MEAN + j]
        _measure_pairs(columns, metric, weights, count, costs)

        # Follow nearest neighbours until two are each other's. Member 0 is never the one to go.
        top, left = 0, count
        links[0] = 0
        while left > 1:
            a = links[top]
            b, least = _cheapest(row_at(costs, a), places, count)
            if top == 0 or least < row_at(costs, a)[links[top - 1]]:
                top += 1
                links[top] = b
                continue
            b = links[top - 1]
            top = top - 2 if top > 1 else 0
            if b < a:
                a, b = b, a
            n_a, n_b = weights[a], weights[b]
            _join_costs(costs, weights, a, b, count)
            places[b] = np.inf
            weights[a] += n_b
            rows[a] += rows[b]
            scatters[a] += scatters[b] + least
            spread = scatters[a]
            if looks_ahead:  # A few rows lie closer to their mean than the next row will.
                spread *= (rows[a] + 1.0) / (rows[a] - 1.0)
            gap = least / (n_a * (n_b / weights[a]))
            extent = extent_squared(rule.absorb, gap, weights[a], spread)
            extent = extent if extent < _HUGE else _HUGE
            for c in (a, b):
                least = last_cost[c] if last_cost[c] > least else least
                extent = last_extent[c] if last_extent[c] > extent else extent
            proposals.into[members[b]] = members[a]
            proposals.cost[members[b]] = last_cost[a] = least
            proposals.extent[members[b]] = last_extent[a] = extent
            left -= 1


def _no_proposals(count: int) -> Proposals:
    return Proposals(np.arange(count), np.full(count, np.inf), np.full(count, np.inf))


def propose_nearest(cells: Floats, rule: Rule, *, looks_ahead: bool) -> Proposals:
    size = _WINDOW if rule.metric.shape[1] <= _WIDE else _WIDE_WINDOW
    order, counts = partition(cells, rule.metric, size)
    bounds = np.concatenate([[0], np.cumsum(counts)])
    proposals = _no_proposals(len(cells))

    def work(start: int, stop: int) -> None:
        heights = rule.metric.shape[1], size, _PLACE + 1
        columns, costs, state = (np.empty((height, size + DOUBLES)) for height in heights)
        scratch = columns, costs, state, np.empty(size + 1, np.int64)
        _ward(cells, rule, order, bounds[start : stop + 1], looks_ahead, proposals, *scratch)

    map_ranges(work, len(counts), _WINDOWS_PER_TASK)
    return proposals


def propose_equal(cells: Floats) -> Proposals:
    """Merge cells with the very same centre, wherever they are."""
    proposals = _no_proposals(len(cells))
    means, suspects = features_of(cells).mean, np.arange(len(cells))
    for columns in (slice(0, None, -(-means.shape[1] // 4)), slice(None)):  # A few rule out most.
        bits = (means[:, columns][suspects] + 0.0).view(np.uint64)
        salt = np.random.default_rng(0).integers(0, 2**63, bits.shape[1], np.uint64) * 2 + 1
        prints = ((bits ^ (bits >> 32)) * salt).sum(axis=1)
        if np.diff(np.sort(prints)).all():
            return proposals
        _, first, kind, counts = np.unique(prints, True, True, True)
        is_repeated = counts[kind] > 1
        suspects, twins = suspects[is_repeated], suspects[first[kind[is_repeated]]]
    is_copy = (suspects != twins) & (means[suspects] == means[twins]).all(axis=1)
    copies = suspects[is_copy]
    proposals.into[copies] = twins[is_copy]
    proposals.cost[copies] = proposals.extent[copies] = 0
    return proposals


def choose(
    proposals: Sequence[Proposals], count: int, threshold_squared: float
) -> tuple[list[Flags], float]:
    """Up to `count` of the merges, and the squared threshold that they need."""
    cost = np.concatenate([part.cost for part in proposals])
    extent = np.concatenate([part.extent for part in proposals])
    possible = int(np.isfinite(cost).sum())
    count = min(count, possible)
    surplus = min(int(count * _SURPLUS), (count + possible) // 2)
    limit = max(np.partition(extent, surplus - 1)[surplus - 1], threshold_squared)
    cost[extent > limit] = np.inf
    dearest = np.partition(cost, count - 1)[count - 1]
    is_chosen = cost < dearest
    is_chosen[np.flatnonzero(cost == dearest)[: count - is_chosen.sum()]] = True
    ends = np.cumsum([len(part.cost) for part in proposals])
    return np.split(is_chosen, ends[:-1]), float(extent[is_chosen].max(initial=threshold_squared))


def groups_after(proposals: Proposals, is_chosen: Flags) -> tuple[Ints, int]:
    """Each cell's group once the chosen merges are made, and the number of groups."""
    leader = np.where(is_chosen, proposals.into, np.arange(len(is_chosen)))
    while ((higher := leader[leader]) != leader).any():
        leader = higher
    return (np.cumsum(~is_chosen) - 1)[leader], int((~is_chosen).sum())
