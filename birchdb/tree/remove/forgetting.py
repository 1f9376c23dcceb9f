"""Taking rows out by their values, when nothing says which entries hold them.

Each row is charged to the closest entry that could hold it. An entry that would be left with a
negative weight or variance is pooled with its neighbour, until every pool can pay. The tree's
total weight, mean and variance come out exact; only its detail suffers.
"""

from collections.abc import Sequence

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
_ROWS_PER_TASK = 256
_RUN = 32  # Entries in a small box, and small boxes in a large one.


@subroutine(_nrt=False)
def _could_hold(entry: Pointer, row: Pointer, width: int) -> bool:
    for j in range(MEAN, MEAN + width):
        gap = abs(row[j] - entry[j]) - _ROUNDING * abs(entry[j])
        if gap > 0.0 and row[WEIGHT] * gap * gap > entry[j + width] * (1.0 + _TOLERANCE):
            return False
    return True


@subroutine(_nrt=False)
def _gap_to_box(box: Pointer, centre: Pointer, metric: Pointer, width: int) -> float:
    squared = 0.0
    for j in range(width):
        gap = max(box[j] - centre[j], centre[j] - box[width + j], 0.0)
        squared += gap * gap * metric[j]
    return squared


@kernel(_nrt=False)
def _search(
    entries: Floats,
    boxes: tuple[Floats, Floats],
    rule: Rule,
    must_hold: bool,
    reach: float,
    rows: Floats,
    found: Ints,
) -> None:
    metric, width = row_at(rule.metric, 0), rule.metric.shape[1]
    small, large = boxes
    for i in range(len(rows)):
        row, given = row_at(rows, i), found[i]
        if must_hold and given >= 0 and _could_hold(row_at(entries, given), row, width):
            continue
        centre, least, found[i] = past(row, MEAN), reach * reach, -1
        for group in range(len(large)):
            limit = 0.0 if must_hold else least
            if _gap_to_box(row_at(large, group), centre, metric, width) > limit:
                continue
            for run in range(group * _RUN, min((group + 1) * _RUN, len(small))):
                limit = 0.0 if must_hold else least
                if _gap_to_box(row_at(small, run), centre, metric, width) > limit:
                    continue
                for candidate in range(run * _RUN, min((run + 1) * _RUN, len(entries))):
                    entry = row_at(entries, candidate)
                    gap = gap_squared(past(entry, MEAN), centre, metric, width)
                    is_closer = gap <= least and candidate != given
                    if is_closer and (not must_hold or _could_hold(entry, row, width)):
                        found[i], least = candidate, gap


def _closest(
    entries: Floats,
    rule: Rule,
    rows: Floats,
    given: Ints,
    *,
    must_hold: bool = False,
    reach: float = np.inf,
) -> Ints:
    """Each row's closest entry but the given one, or -1. A given one that could hold it stays.

    Entries that follow each other lie close, so a box around a run of them rules most runs out.
    """
    features, found = features_of(entries), given.copy()
    low = high = features.mean
    if must_hold:
        with np.errstate(over="ignore"):
            margin = np.sqrt(features.ssd / rows[:, WEIGHT].min()) * (1 + 2 * _TOLERANCE)
        margin += 2 * _ROUNDING * np.abs(features.mean)
        low, high = low - margin, high + margin
    levels = []
    for _ in range(2):
        starts = np.arange(0, len(low), _RUN)
        low, high = np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)
        levels.append(np.hstack([low, high]))
    boxes = levels[0], levels[1]
    map_ranges(
        lambda a, b: _search(entries, boxes, rule, must_hold, reach, rows[a:b], found[a:b]),
        len(rows),
        _ROWS_PER_TASK,
    )
    return found


def remainders(
    entries: Floats, rule: Rule, rows: Floats, guesses: Ints, approximate: Sequence[int]
) -> tuple[Ints, Floats]:
    """Each entry's pool, and what each pool has left. An emptied pool has no rows.

    The entries come in the order of the leaf chain. A guess of -1 is none. The `approximate`
    coordinates need not add up.
    """
    holders = _closest(entries, rule, rows, guesses, must_hold=True)
    if len(homeless := np.flatnonzero(holders < 0)):
        # Entries that were charged by guesswork have moved, and may be far from their own rows.
        has_moved = entries[:, ERROR].max() >= 1
        reach = np.inf if has_moved else _STRAY * np.sqrt(rule.threshold_squared)
        holders[homeless] = _closest(entries, rule, rows[homeless], holders[homeless], reach=reach)
    if (holders < 0).any():
        raise InvalidValueError(
            f"row {np.argmax(holders < 0)} is not in the tree, so nothing was forgotten"
        )
    pool_of = np.arange(len(entries))
    held, taken = entries, summed(rows, holders, len(entries))
    left, is_possible = _left_over(held, taken, approximate)
    needy = np.flatnonzero(~is_possible)
    while len(needy):
        if len(held) == 1:
            raise InvalidValueError(
                "forgetting these rows would leave a negative weight or variance, so they "
                "cannot all be in the tree; nothing was forgotten"
            )
        groups = _joined_with_neighbours(held, rule, needy)
        count, charged = int(groups.max()) + 1, np.flatnonzero(taken[:, WEIGHT])
        held, taken = summed(held, groups, count), summed(taken, groups[charged], count, charged)
        pool_of, grown = groups[pool_of], np.unique(groups[needy])
        left[groups] = left.copy()
        left[grown], is_possible = _left_over(held[grown], taken[grown], approximate)
        left, needy = left[:count], grown[~is_possible]
    return pool_of, left


def _left_over(held: Floats, taken: Floats, approximate: Sequence[int]) -> tuple[Floats, Flags]:
    before, leaving = features_of(held), features_of(taken)
    blur = _ROUNDING * np.abs(before.mean)
    slack = _TOLERANCE * before.ssd + before.n[:, None] * blur * (blur + np.sqrt(before.variance))
    is_used_up = np.abs(before.n - leaving.n) <= _TOLERANCE * before.n
    with np.errstate(all="ignore"):
        after = before.minus(leaving)
    is_same = (np.abs(before.ssd - leaving.ssd) <= slack) & (
        np.abs(before.mean - leaving.mean) <= blur + _TOLERANCE * np.sqrt(before.variance)
    )
    for column in approximate:
        is_same[:, column], is_off = True, after.ssd[:, column] < -slack[:, column]
        after.mean[is_off, column], after.ssd[is_off, column] = before.mean[is_off, column], 0
    is_sound = (after.n > 0) & (after.ssd >= -slack).all(axis=1)
    left = held.copy()
    view = features_of(left)
    view.n[:], view.mean[:], view.ssd[:] = after.n, after.mean, np.maximum(after.ssd, 0)
    left[:, ROWS] = np.where(is_used_up, 0, np.maximum(held[:, ROWS] - taken[:, ROWS], 1))
    left[(leaving.n > 0) & before.ssd.any(axis=1), ERROR] = 1
    return left, np.where(is_used_up, is_same.all(axis=1), is_sound)


def _joined_with_neighbours(pools: Floats, rule: Rule, needy: Ints) -> Ints:
    """New pool numbers. A pool joins once a round, so that none grows more than it must."""
    neighbours = _closest(pools, rule, pools[needy], needy)
    leader = np.arange(len(pools))
    joined: set[int] = set()
    for pool, neighbour in zip(needy.tolist(), neighbours.tolist(), strict=True):
        if pool not in joined:
            leader[pool] = leader[neighbour]
            joined.update((pool, neighbour))
    return np.unique(leader, return_inverse=True)[1]
