"""Taking rows out by their values, when nothing says which entries hold them.

Each row is charged to the closest entry that could hold it. An entry that would be left with a
negative weight or variance is pooled with its neighbour, until every pool can pay. The tree's
total weight, mean and variance come out exact; only its detail suffers.
"""

import numpy as np

from birchdb.arrays import Flags, Floats, Ints
from birchdb.cf.algebra import FARTHEST_IN_THRESHOLDS, Rule, gap_squared, summed
from birchdb.cf.cells import ERROR, MEAN, ROWS, WEIGHT, features_of
from birchdb.compiled.jit import kernel, subroutine
from birchdb.compiled.lanes import Pointer, past, row_at
from birchdb.compiled.threads import map_ranges
from birchdb.errors import InvalidValueError

_TOLERANCE = 1e-9
_ROUNDING = 64 * np.finfo(np.float64).eps
_STRAY = 2 * FARTHEST_IN_THRESHOLDS  # In thresholds: no row of the tree is that far from an entry.
_PAIRS_PER_TASK = 2**18


@subroutine(_nrt=False)
def _could_hold(entry: Pointer, row: Pointer, width: int) -> bool:
    for j in range(MEAN, MEAN + width):
        gap = abs(row[j] - entry[j]) - _ROUNDING * abs(entry[j])
        if gap > 0.0 and row[WEIGHT] * gap * gap > entry[j + width] * (1.0 + _TOLERANCE):
            return False
    return True


@kernel(_nrt=False)
def _find_holders(entries: Floats, rule: Rule, stray: float, rows: Floats, holders: Ints) -> None:
    """Replace each guess that cannot be right. -1 stands for no guess, and then for no holder."""
    metric, width = row_at(rule.metric, 0), rule.metric.shape[1]
    for i in range(len(rows)):
        row = row_at(rows, i)
        if holders[i] >= 0 and _could_hold(row_at(entries, holders[i]), row, width):
            continue
        holder, least, closest = -1, np.inf, -1
        reach = stray * stray
        for candidate in range(len(entries)):
            entry = row_at(entries, candidate)
            gap = gap_squared(past(entry, MEAN), past(row, MEAN), metric, width)
            if gap <= reach:
                closest, reach = candidate, gap
            if gap < least and _could_hold(entry, row, width):
                holder, least = candidate, gap
        holders[i] = holder if holder >= 0 else closest


@kernel(_nrt=False)
def _find_neighbours(pools: Floats, rule: Rule, needy: Ints, neighbours: Ints) -> None:
    metric, width = row_at(rule.metric, 0), rule.metric.shape[1]
    for i in range(len(needy)):
        centre, least = past(row_at(pools, needy[i]), MEAN), np.inf
        for pool in range(len(pools)):
            gap = gap_squared(past(row_at(pools, pool), MEAN), centre, metric, width)
            if pool != needy[i] and gap <= least:
                neighbours[i], least = pool, gap


def remainders(entries: Floats, rule: Rule, rows: Floats, guesses: Ints) -> tuple[Ints, Floats]:
    """Each entry's pool, and what each pool has left. An emptied pool has no rows."""
    holders, step = guesses.copy(), _PAIRS_PER_TASK // (len(entries) + 1) + 1
    # Entries that were charged by guesswork have moved, and may be far from their own rows.
    stray = np.inf if entries[:, ERROR].max() >= 1 else _STRAY * np.sqrt(rule.threshold_squared)
    map_ranges(
        lambda a, b: _find_holders(entries, rule, stray, rows[a:b], holders[a:b]), len(rows), step
    )
    if (holders < 0).any():
        raise InvalidValueError(
            f"row {np.argmax(holders < 0)} is not in the tree, so nothing was forgotten"
        )
    pool_of = np.arange(len(entries))
    held, taken = entries, summed(rows, holders, len(entries))
    while True:
        left, is_possible = _left_over(held, taken)
        if is_possible.all():
            return pool_of, left
        if len(held) == 1:
            raise InvalidValueError(
                "forgetting these rows would leave a negative weight or variance, so they "
                "cannot all be in the tree; nothing was forgotten"
            )
        groups = _joined_with_neighbours(held, rule, np.flatnonzero(~is_possible))
        count, charged = int(groups.max()) + 1, np.flatnonzero(taken[:, WEIGHT])
        held, taken = summed(held, groups, count), summed(taken, groups[charged], count, charged)
        pool_of = groups[pool_of]


def _left_over(held: Floats, taken: Floats) -> tuple[Floats, Flags]:
    before, leaving = features_of(held), features_of(taken)
    blur = _ROUNDING * np.abs(before.mean)
    slack = _TOLERANCE * before.ssd + before.n[:, None] * blur * (blur + np.sqrt(before.variance))
    is_used_up = np.abs(before.n - leaving.n) <= _TOLERANCE * before.n
    with np.errstate(all="ignore"):
        after = before.minus(leaving)
    is_same = (np.abs(before.ssd - leaving.ssd) <= slack) & (
        np.abs(before.mean - leaving.mean) <= blur + _TOLERANCE * np.sqrt(before.variance)
    )
    is_sound = (after.n > 0) & (after.ssd >= -slack).all(axis=1)
    left = held.copy()
    view = features_of(left)
    view.n[:], view.mean[:], view.ssd[:] = after.n, after.mean, np.maximum(after.ssd, 0)
    left[:, ROWS] = np.where(is_used_up, 0, np.maximum(held[:, ROWS] - taken[:, ROWS], 1))
    left[(leaving.n > 0) & before.ssd.any(axis=1), ERROR] = 1
    return left, np.where(is_used_up, is_same.all(axis=1), is_sound)


def _joined_with_neighbours(pools: Floats, rule: Rule, needy: Ints) -> Ints:
    """New pool numbers. A pool joins once a round, so that none grows more than it must."""
    neighbours, step = np.zeros_like(needy), _PAIRS_PER_TASK // len(pools) + 1
    map_ranges(
        lambda a, b: _find_neighbours(pools, rule, needy[a:b], neighbours[a:b]), len(needy), step
    )
    leader = np.arange(len(pools))
    joined: set[int] = set()
    for pool, neighbour in zip(needy.tolist(), neighbours.tolist(), strict=True):
        if pool not in joined:
            leader[pool] = leader[neighbour]
            joined.update((pool, neighbour))
    return np.unique(leader, return_inverse=True)[1]
