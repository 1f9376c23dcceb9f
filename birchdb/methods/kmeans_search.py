"""The search for the best k-means solution: a good start, then split and merge while it pays.

The local search follows Fritzke's breathing k-means, but it takes centres away by merging the
neighbours that cost least by Ward's measure, which also suits high dimensions.
"""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from birchdb.arrays import Floats, Ints
from birchdb.methods.interface import Summary
from birchdb.methods.kmeans_lloyd import Solution
from birchdb.methods.nearest import search
from birchdb.methods.sums import merge_entries

# Tolerances are shares of a mean cluster's error.
ROUGH = 0.02
FINE = 0.002

_CANDIDATES_PER_CENTER = 4
_SEEDING_ROUNDS = 3


def start(summary: Summary, k: int, random: Generator) -> Solution:
    """A solution that is usually close to the best: too many small cells, merged down to k."""
    wanted = _CANDIDATES_PER_CENTER * k + 16
    rows = _draw(summary.n, -(-wanted // _SEEDING_ROUNDS), random)
    cells, squared, _ = search(summary.mean, summary.mean[rows], runner_up=False)
    count = len(rows)
    while count < wanted and squared.any():
        rows = _draw(summary.n * squared, len(rows), random)
        found = search(summary.mean, summary.mean[rows], runner_up=False)
        closer = found.squared < squared
        cells[closer], squared[closer] = count + found.prototype[closer], found.squared[closer]
        count += len(rows)
    merged = merge_entries(summary, cells, count)
    merged = merged[merged.n > 0]
    centers = _merge_cheapest(merged.n, merged.mean, k)[1]
    # Entries too close to tell apart leave too few cells; the spare centres are then rehomed.
    return Solution.around(summary, centers[np.arange(k) % len(centers)]).settle(ROUGH, 8)


def improve(solution: Solution, random: Generator, price: float = 0.0) -> Solution:
    """Split and merge clusters while that lowers the error.

    A change must gain `price` of the error for each share of the weight that it moves.
    """
    k, entries = solution.k, len(solution.summary)
    depth = min(max(k // 8, 4), k, entries - k) if k > 1 else 0
    width = solution.centers.shape[1]
    budget = max(MIN_PASSES, WORK // (entries * (k + 48) * (width + 8))) * entries
    failures = 0
    while depth and budget > 0 and failures < PATIENCE:
        trial = solution.copy()
        _split(trial, depth, random)
        if trial.k == k:
            break
        trial.settle(ROUGH, STEPS)
        shrink(trial, k)
        trial.settle(ROUGH, 2 * STEPS)
        budget -= trial.rows_searched + entries
        worthwhile = trial.error < solution.error * (1 - ROUGH / k)
        if is_better(trial, solution, price):
            solution = trial
        else:
            worthwhile = False
        if not worthwhile:
            depth = -(-depth // 2)
            failures += 1
    return solution

MIN_PASSES=10
WORK=2**30
PATIENCE=4
STEPS=4


def is_better(challenger: Solution, holder: Solution, price: float) -> bool:
    if challenger.error >= holder.error or not price:
        return challenger.error < holder.error
    pairs, pair_of = np.unique(holder.labels * challenger.k + challenger.labels, return_inverse=True)
    shared = np.bincount(pair_of, holder.summary.n)
    staying = []
    for clusters in np.divmod(pairs, challenger.k):
        greatest = np.zeros(clusters.max() + 1)
        np.maximum.at(greatest, clusters, shared)
        staying.append(greatest.sum())
    moving = 1 - min(staying) / shared.sum()
    return bool(challenger.error < holder.error * (1 - price * moving))


def shrink(solution: Solution, k: int) -> None:
    """Merge clusters until k are left."""
    groups = _merge_cheapest(solution.sizes, solution.centers, k)[0]
    solution.centers = solution.centers[np.unique(groups, return_index=True)[1]]
    solution.labels = groups[solution.labels]
    changed = np.bincount(groups) > 1
    solution.clearance[changed[solution.labels]] = 0
    solution.recenter(changed)


def _split(solution: Solution, count: int, random: Generator) -> None:
    """Cut up to `count` clusters of great error in two, each across a far member's direction."""
    means, labels, k = solution.summary.mean, solution.labels, solution.k
    costs = solution.summary.n * solution.squared
    errors = np.bincount(labels, costs, k)
    chosen = np.argsort(-errors * random.uniform(0.5, 1, k))[:count]
    parents = []
    for cluster in chosen[errors[chosen] > 0]:
        members = np.flatnonzero(labels == cluster)
        offsets = means[members] - solution.centers[cluster]
        leaving = members[np.einsum("ij,j", offsets, offsets[_draw(costs[members], 1, random)[0]]) > 0]
        if len(leaving) < len(members):
            labels[leaving] = k + len(parents)
            solution.clearance[members] = 0
            parents.append(cluster)
    solution.centers = np.concatenate([solution.centers, solution.centers[parents]])
    changed = np.arange(solution.k) >= k
    changed[parents] = True
    solution.recenter(changed)


def _draw(odds: Floats, count: int, random: Generator) -> Ints:
    """Up to `count` different rows, drawn in proportion to their odds."""
    rows = np.flatnonzero(odds)
    if len(rows) <= count:
        return rows
    keys = odds[rows] / random.standard_exponential(len(rows))
    return rows[np.sort(np.argpartition(keys, -count)[-count:])]


def _merge_cheapest(sizes: Floats, centers: Floats, k: int) -> tuple[Ints, Floats]:
    """Merge neighbouring cells, in rounds, until k are left: each cell's group, and the centres."""
    sizes, centers = sizes.copy(), centers.copy()
    groups = np.arange(len(sizes))
    while len(sizes) > k:
        own = np.arange(len(sizes))
        partners, squared, _ = search(centers, centers, skip=own, runner_up=False)
        shares = sizes[partners] / (sizes + sizes[partners])
        # Only the cheapest cells are tried: a dear pair must not slip in for lack of rivals.
        tried = np.argsort(sizes * shares * squared, kind="stable")[: len(sizes) - k]
        busy: set[int] = set()
        leaving = []
        for cell, partner in zip(tried.tolist(), partners[tried].tolist(), strict=True):
            if cell not in busy and partner not in busy:
                busy.update((cell, partner))
                leaving.append(cell)
        targets = partners[leaving]
        centers[targets] += (1 - shares[leaving, None]) * (centers[leaving] - centers[targets])
        sizes[targets] += sizes[leaving]
        kept = np.ones(len(sizes), bool)
        kept[leaving] = False
        own[leaving] = targets
        groups = (np.cumsum(kept) - 1)[own[groups]]
        sizes, centers = sizes[kept], centers[kept]
    return groups, centers
