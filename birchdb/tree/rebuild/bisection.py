"""Grouping cells that lie near each other, by cutting them in two again and again."""

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.cf.algebra import gap_squared, summed
from birchdb.cf.cells import MEAN
from birchdb.compiled.jit import kernel, subroutine
from birchdb.compiled.lanes import (
    DOUBLES,
    Pointer,
    doubles_of,
    load,
    past,
    prefetch_row,
    row_at,
    store,
    total,
)
from birchdb.compiled.threads import map_in_threads, map_ranges

_SAMPLE = 24  # The cells that choose the direction of a cut.
_ROUNDS = 3
_DEEPEST_NATURAL_CUT = 48  # Deeper cuts halve, so that skewed data cannot take quadratic time.
_LOPSIDED = 4
_APART = 6.0  # In mean squared distances from the centre.
_STACK = 128
_TASKS = 3
_VALUES_PER_TASK = 2**20


@subroutine(_nrt=False, forceinline=True)
def _along(point: Pointer, origin: Pointer, direction: Pointer, width: int) -> float:
    sums = doubles_of(0)
    for j in range(0, width, DOUBLES):
        sums = sums + (load(point, j, width) - load(origin, j, width)) * load(direction, j, width)
    return total(sums)


@subroutine(_nrt=False, forceinline=True)
def _add_offset(sums: Pointer, point: Pointer, origin: Pointer, factor: float, width: int) -> None:
    for j in range(0, width, DOUBLES):
        offset = load(point, j, width) - load(origin, j, width)
        store(sums, j, width, load(sums, j, width) + offset * factor)


@subroutine(_nrt=False)
def _cut(
    cells: Floats, metric: Floats, members: Pointer, count: int, places: Pointer, scratch: Floats
) -> int:
    """Move the members on one side of a cut across their longest axis to the front."""
    width, scale = metric.shape[1], row_at(metric, 0)
    centre, direction, pull = row_at(scratch, 0), row_at(scratch, 1), row_at(scratch, 2)
    step = (count + _SAMPLE - 1) // _SAMPLE
    share = 1.0 / ((count + step - 1) // step)
    first = past(row_at(cells, members[0]), MEAN)
    for j in range(0, width, DOUBLES):
        store(centre, j, width, load(first, j, width))
        store(pull, j, width, doubles_of(0))
    farthest, most = first, 0.0
    for i in range(0, count, step):
        point = past(row_at(cells, members[i]), MEAN)
        _add_offset(centre, point, first, share, width)
        gap = gap_squared(point, first, scale, width)
        if gap > most:
            farthest, most = point, gap
    _add_offset(pull, farthest, first, 1.0, width)
    for turn in range(_ROUNDS):
        for j in range(0, width, DOUBLES):
            store(direction, j, width, load(pull, j, width) * load(scale, j, width))
            store(pull, j, width, doubles_of(0))
        for i in range(0, count if turn < _ROUNDS - 1 else 0, step):
            point = past(row_at(cells, members[i]), MEAN)
            side = 1.0 if _along(point, centre, direction, width) > 0.0 else -1.0
            _add_offset(pull, point, centre, side, width)

    everything = 0.0
    for i in range(count):
        if i + 2 < count:
            prefetch_row(past(row_at(cells, members[i + 2]), MEAN), width)
        places[i] = _along(past(row_at(cells, members[i]), MEAN), centre, direction, width)
        everything += places[i]
    border, low_sum, low_count = everything / count, 0.0, 0
    for _ in range(_ROUNDS):  # 2-means on the line.
        low_sum, low_count = 0.0, 0
        for i in range(count):
            is_low = places[i] < border
            low_sum += places[i] * is_low
            low_count += is_low
        border = 0.5 * (low_sum / low_count + (everything - low_sum) / (count - low_count))
    # In many dimensions the sampled cells stand out along a direction made from themselves. Cutting
    # off so few would leave pages nearly empty, so unless they truly lie apart, halve the others.
    is_low_few = 2 * low_count < count
    few = low_count if is_low_few else count - low_count
    if few <= _SAMPLE and few * _LOPSIDED < count:
        usual, extreme = 0.0, 0
        for i in range(0, count, step):
            usual += share * gap_squared(
                past(row_at(cells, members[i]), MEAN), centre, scale, width
            )
        for i in range(count):
            if (places[i] < places[extreme]) == is_low_few:
                extreme = i
        point = past(row_at(cells, members[extreme]), MEAN)
        if gap_squared(point, centre, scale, width) < _APART * usual:
            border = (everything - low_sum if is_low_few else low_sum) / (count - few)
    front = 0
    for i in range(count):
        members[i], members[front] = members[front], members[i]
        front += places[i] < border
    return front


@kernel(_nrt=False)
def _bisect(
    cells: Floats,
    metric: Floats,
    size: int,
    order: Ints,
    ends: Ints,
    places: Floats,
    scratch: Floats,
    stack: Ints,
) -> int:
    """Reorder `order` into runs of at most `size`. Returns how many, and writes their ends."""
    start, top, groups = 0, 0, 0
    stack[0, 0], stack[0, 1] = len(order), 0
    while top >= 0:
        stop, depth = stack[top, 0], stack[top, 1]
        count = stop - start
        if count <= size:
            ends[groups] = start = stop
            groups += 1
            top -= 1
            continue
        front = 0
        if depth < _DEEPEST_NATURAL_CUT:
            front = _cut(cells, metric, row_at(order, start), count, row_at(places, 0), scratch)
        stack[top, 1] = stack[top + 1, 1] = depth + 1
        top += 1
        stack[top, 0] = start + (front if 0 < front < count else count // 2)
    return groups


def partition(cells: Floats, metric: Floats, size: int) -> tuple[Ints, Ints]:
    """An order of the cells, and the counts of its runs: near cells, at most `size` of them."""

    def runs(order: Ints, size: int) -> Ints:
        ends, places = np.empty(len(order), np.int64), np.empty(len(order))
        scratch, stack = np.empty((3, metric.shape[1])), np.empty((_STACK, 2), np.int64)
        return ends[: _bisect(cells, metric, size, order, ends, places, scratch, stack)]

    order = np.arange(len(cells))
    ends = runs(order, max(size, len(cells) // _TASKS, _VALUES_PER_TASK // 16 // cells.shape[1]))
    parts = map_in_threads(lambda part: runs(part, size), np.split(order, ends[:-1]))
    return order, np.concatenate([np.diff(part, prepend=0) for part in parts])


@kernel(_nrt=False)
def _prefer(
    cells: Floats, metric: Floats, centres: Floats, reach: int, groups: Ints, wishes: Ints
) -> None:
    width, scale = metric.shape[1], row_at(metric, 0)
    for i in range(len(cells)):
        point, least = past(row_at(cells, i), MEAN), np.inf
        wishes[i] = groups[i]
        for group in range(groups[i] - reach, groups[i] + reach + 1):
            if 0 <= group < len(centres):
                gap = gap_squared(point, past(row_at(centres, group), MEAN), scale, width)
                if gap < least:
                    wishes[i], least = group, gap


@kernel(_nrt=False)
def _grant(wishes: Ints, size: int, groups: Ints, counts: Ints) -> None:
    for i in range(len(wishes)):
        if counts[wishes[i]] < size and counts[groups[i]] > 1:
            counts[groups[i]] -= 1
            counts[wishes[i]] += 1
            groups[i] = wishes[i]


def regroup(
    cells: Floats, metric: Floats, size: int, groups: Ints, counts: Ints, reach: int
) -> None:
    """Move cells to the group with the nearest centre, where a descent will look for them.

    Only groups up to `reach` places away are tried. None is emptied, or filled past `size`.
    """
    centres, wishes = summed(cells, groups, len(counts)), np.empty_like(groups)

    def work(start: int, stop: int) -> None:
        part = slice(start, stop)
        _prefer(cells[part], metric, centres, reach, groups[part], wishes[part])

    map_ranges(work, len(cells), max(_VALUES_PER_TASK // (reach * (metric.shape[1] + 16)), 1))
    _grant(wishes, size, groups, counts)
