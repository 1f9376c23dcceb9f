"""Weighted k-medoids over the entries' centres, by Schubert and Rousseeuw's FasterPAM."""

from dataclasses import replace
from functools import cache

import numpy as np
from numba import uint64

from birchdb.arrays import Floats, Ints
from birchdb.compiled.jit import kernel, subroutine
from birchdb.methods.choose_k import choose_k, require_distinct
from birchdb.methods.interface import Partition, Request, Summary
from birchdb.methods.nearest import nearest
from birchdb.methods.outliers import build_partition, find_outliers
from birchdb.methods.pairwise import distance_matrix

_LEAST_GAIN = 1e-12  # Of the loss. Rounding alone must not set off a swap.
_MOST_PASSES = 100


def cluster(summary: Summary, request: Request) -> Partition:
    least = request.k or (request.k_range[0] if request.k_range else None)
    require_distinct(summary, least or 1)
    is_outlier = find_outliers(summary, least)
    inliers = summary[~is_outlier]
    matrix = distance_matrix(inliers.mean)

    @cache
    def solve(k: int) -> tuple[Floats, Ints]:
        random = np.random.default_rng(request.seed)
        medoids = np.full(k, -1)
        if request.warm_centers is not None and len(request.warm_centers):
            warm = np.unique(nearest(request.warm_centers, inliers.mean)[0])[:k]
            warm = warm[~np.triu(matrix[np.ix_(warm, warm)] == 0, 1).any(axis=0)]
            medoids[: len(warm)] = warm
        count = len(inliers)
        draws, order = random.random(k), random.permutation(count)
        slots, values = np.zeros((2, count), np.int64), np.empty((4, count))
        _search(matrix, inliers.n, draws, order, medoids, slots, values)
        return inliers.mean[medoids], slots[0]

    k, scores = (
        (request.k, {}) if request.k else choose_k(inliers, lambda k: solve(k)[1], request.k_range)
    )
    medoids, labels = solve(k)
    partition = build_partition(summary, is_outlier, labels, medoids, np.arange(k))
    return replace(partition, k_scores=scores)


@subroutine(_nrt=False)
def _seed(matrix: Floats, weight: Floats, draws: Floats, medoids: Ints, near: Floats) -> None:
    """Draw each missing medoid with a chance in proportion to the loss that it would remove."""
    for j in range(len(near)):
        near[j] = 1.0
    for slot in range(len(medoids)):
        if medoids[slot] < 0:
            total = 0.0
            for j in range(len(near)):
                total += weight[j] * near[j]
            left, medoids[slot] = draws[slot] * total, slot
            for j in range(len(near)):
                if near[j] > 0 and left >= 0:
                    medoids[slot] = j
                    left -= weight[j] * near[j]
        row = matrix[medoids[slot]]
        for j in range(len(near)):
            near[j] = min(near[j], row[j]) if slot else row[j]


@subroutine(_nrt=False, fastmath={"reassoc"})
def _saving(row: Floats, near: Floats, weight: Floats) -> float:
    """How far the loss would fall if the entry of this row were one more medoid."""
    total = 0.0
    for j in range(len(row)):
        gain = near[j] - row[j]
        total += weight[j] * (gain if gain > 0 else 0.0)
    return total


@kernel(_nrt=False)
def _search(
    matrix: Floats,
    weight: Floats,
    draws: Floats,
    order: Ints,
    medoids: Ints,
    slots: Ints,
    values: Floats,
) -> None:
    """Swap each entry in turn for the medoid missed least, if that lowers the loss."""
    owner, runner_up = slots[0], slots[1]
    near, second, removal, cost = values[0], values[1], values[2], values[3]
    count, k = len(weight), len(medoids)
    _seed(matrix, weight, draws, medoids, near)
    # With a stand-in this far from everything, even a lone medoid has a second nearest.
    beyond = 0.0
    for j in range(count):
        beyond = max(beyond, 4 * matrix[0, j])
    swapped, unchanged, loss = 0, 0, 0.0
    for turn in range(_MOST_PASSES * count):
        if unchanged == 0:
            loss = 0.0
            for slot in range(k):
                removal[slot] = 0.0
            for j in range(count):
                stale = turn == 0 or owner[j] == swapped or runner_up[j] == swapped
                if stale:
                    near[j] = second[j] = beyond
                for slot in range(0 if stale else swapped, k if stale else swapped + 1):
                    distance = matrix[medoids[slot], j]
                    if distance < near[j]:
                        second[j], runner_up[j] = near[j], owner[j]
                        near[j], owner[j] = distance, slot
                    elif distance < second[j]:
                        second[j], runner_up[j] = distance, slot
                removal[owner[j]] += weight[j] * (second[j] - near[j])
                loss += weight[j] * near[j]
        if unchanged == count:
            return
        unchanged += 1
        candidate = order[turn % count]
        if near[candidate] == 0:
            continue
        row = matrix[candidate]
        for slot in range(k):
            cost[slot] = removal[slot]
        for j in range(count):
            if row[j] < second[j]:
                cost[uint64(owner[j])] -= weight[j] * (second[j] - max(row[j], near[j]))
        cheapest = 0
        for slot in range(k):
            if cost[slot] < cost[cheapest]:
                cheapest = slot
        if cost[cheapest] - _saving(row, near, weight) < -_LEAST_GAIN * loss:
            medoids[cheapest], swapped, unchanged = candidate, cheapest, 0
