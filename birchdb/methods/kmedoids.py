"""Weighted k-medoids over the entries' centres, by Schubert and Rousseeuw's FasterPAM."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import uint64
from numpy.random import Generator

from birchdb.arrays import Floats, Ints
from birchdb.compiled.jit import kernel, subroutine
from birchdb.methods.interface import Clustering, Entries, Request
from birchdb.methods.shared.choose_k import choose_k
from birchdb.methods.shared.inliers import outliers_for
from birchdb.methods.shared.nearest import nearest
from birchdb.methods.shared.outliers import build_clustering
from birchdb.methods.shared.pairwise import distance_matrix

_LEAST_GAIN = 1e-12  # Of the loss. Rounding alone must not set off a swap.
_MOST_PASSES = 100


class _State(NamedTuple):
    matrix: Floats
    beyond: float  # So far that even a lone medoid can take it for the second nearest.
    # By entry.
    weight: Floats
    owner: Ints
    runner_up: Ints
    near: Floats
    second: Floats
    # By cluster.
    medoids: Ints
    ends: Ints  # Of its members.
    removal: Floats  # What losing its medoid would cost.
    reach: Floats  # An entry this far from the medoid is of no use to any member.
    # By entry, cluster after cluster.
    members: Ints
    grouped: Floats  # Weight, near and second.


def cluster(entries: Entries, request: Request) -> Clustering:
    is_outlier = outliers_for(entries, request)
    inliers = entries[~is_outlier]
    matrix = distance_matrix(inliers.mean)

    @cache
    def solve(k: int) -> tuple[Floats, Ints]:
        random = np.random.default_rng(request.seed)
        medoids = np.full(k, -1)
        if request.warm_centers is not None and len(request.warm_centers):
            warm = np.unique(nearest(request.warm_centers, inliers.mean)[0])[:k]
            warm = warm[~np.triu(matrix[np.ix_(warm, warm)] == 0, 1).any(axis=0)]
            medoids[: len(warm)] = warm
        labels = _improve(matrix, inliers.n, medoids, random)
        return inliers.mean[medoids], labels

    k, scores = (
        (request.k, {}) if request.k else choose_k(inliers, lambda k: solve(k)[1], request.k_range)
    )
    medoids, labels = solve(k)
    clustering = build_clustering(entries, is_outlier, labels, medoids, np.arange(k))
    return replace(clustering, k_scores=scores)


def _improve(matrix: Floats, weight: Floats, medoids: Ints, random: Generator) -> Ints:
    """Fill in the medoids that are -1, swap until no swap helps, and return the labels."""
    count, k = len(weight), len(medoids)
    state = _State(
        matrix=matrix,
        beyond=4 * float(matrix[0].max()),
        weight=weight.astype(np.float64),
        owner=np.zeros(count, np.int64),
        runner_up=np.zeros(count, np.int64),
        near=np.empty(count),
        second=np.empty(count),
        medoids=medoids,
        ends=np.empty(k, np.int64),
        removal=np.empty(k),
        reach=np.empty(k),
        members=np.empty(count, np.int64),
        grouped=np.empty((3, count)),
    )
    _search(state, random.random(k), random.permutation(count))
    return state.owner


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


@subroutine(_nrt=False)
def _reassign(s: _State, swapped: int) -> float:
    """Follow a change of one medoid, or of all for -1, and return the loss."""
    count, k = len(s.weight), len(s.medoids)
    for slot in range(k):
        s.ends[slot], s.removal[slot], s.reach[slot] = 0, 0.0, 0.0
    loss = 0.0
    for j in range(count):
        stale = swapped < 0 or s.owner[j] == swapped or s.runner_up[j] == swapped
        if stale:
            s.near[j] = s.second[j] = s.beyond
        for slot in range(0 if stale else swapped, k if stale else swapped + 1):
            distance = s.matrix[s.medoids[slot], j]
            if distance < s.near[j]:
                s.second[j], s.runner_up[j] = s.near[j], s.owner[j]
                s.near[j], s.owner[j] = distance, slot
            elif distance < s.second[j]:
                s.second[j], s.runner_up[j] = distance, slot
        slot = s.owner[j]
        s.ends[slot] += 1
        s.removal[slot] += s.weight[j] * (s.second[j] - s.near[j])
        s.reach[slot] = max(s.reach[slot], s.near[j] + s.second[j])
        loss += s.weight[j] * s.near[j]
    start = 0
    for slot in range(k):
        s.ends[slot], start = start, start + s.ends[slot]
    for j in range(count):
        place = s.ends[s.owner[j]]
        s.ends[s.owner[j]] += 1
        s.members[place] = j
        s.grouped[0, place], s.grouped[1, place] = s.weight[j], s.near[j]
        s.grouped[2, place] = s.second[j]
    return loss


@subroutine(_nrt=False, fastmath={"reassoc"})
def _best_swap(s: _State, row: Floats) -> tuple[int, float]:
    """Which medoid the entry of this row should replace, and how much the loss would fall."""
    members, weight, near, second = s.members, s.grouped[0], s.grouped[1], s.grouped[2]
    saving, cheapest, least, start = 0.0, 0, np.inf, 0
    for slot in range(len(s.medoids)):
        cost, stop = s.removal[slot], s.ends[slot]
        if row[s.medoids[slot]] < s.reach[slot]:
            saved = cost = 0.0
            for j in range(uint64(start), uint64(stop)):
                distance = row[uint64(members[j])]
                with_own = distance if distance < near[j] else near[j]
                without = distance if distance < second[j] else second[j]
                saved += weight[j] * (near[j] - with_own)
                cost += weight[j] * (without - with_own)
            saving += saved
        if cost < least:
            cheapest, least = slot, cost
        start = stop
    return cheapest, saving - least


@kernel(_nrt=False)
def _search(s: _State, draws: Floats, order: Ints) -> None:
    """Swap each entry in turn for the medoid missed least, if that lowers the loss."""
    _seed(s.matrix, s.weight, draws, s.medoids, s.near)
    swapped, unchanged, loss = -1, 0, 0.0
    for turn in range(_MOST_PASSES * len(order)):
        if unchanged == 0:
            loss = _reassign(s, swapped)
        if unchanged == len(order):
            return
        unchanged += 1
        candidate = order[turn % len(order)]
        if s.near[candidate] > 0:
            slot, gain = _best_swap(s, s.matrix[candidate])
            if gain > _LEAST_GAIN * loss:
                s.medoids[slot], swapped, unchanged = candidate, slot, 0
