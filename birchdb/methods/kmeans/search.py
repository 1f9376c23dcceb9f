"""The search for the best k-means solution: a good start, then split and merge while it pays.

The local search follows Fritzke's breathing k-means, but it takes centres away by merging the
neighbours that cost least by Ward's measure, which also suits high dimensions.
"""

import numpy as np
from numpy.random import Generator

from birchdb.arrays import Floats, Ints
from birchdb.methods.interface import Entries
from birchdb.methods.kmeans.lloyd import Solution
from birchdb.methods.shared.nearest import search
from birchdb.methods.shared.sums import merge_entries

# Tolerances are shares of a mean cluster's error.
_ROUGH = 0.02
_FINE = 0.002

_CANDIDATES_PER_CENTER = 4
_SEEDING_ROUNDS = 3
_GROWTH_STEPS = 8
_GROWTH_TRIALS = 6

# The local search stops after this many fruitless trials, or about this many multiplications.
_PATIENCE = 6
_WORK = 2**30
_MIN_PASSES = 10
_RESTARTS = 4
_RESTART_WORK = 2**24
_TRANSFER_WORK = 2**22

# Moving a tenth of the rows must save 6% of the error. Any change that saves 10% is taken.
_PRICE = 0.6
_CLEAR_GAIN = 0.1


def start(entries: Entries, k: int, random: Generator) -> Solution:
    """A solution that is usually close to the best: too many small cells, merged down to k."""
    wanted = _CANDIDATES_PER_CENTER * k + 16
    rows = draw(entries.n, -(-wanted // _SEEDING_ROUNDS), random)
    cells, squared, _ = search(entries.mean, entries.mean[rows], runner_up=False)
    count = len(rows)
    while count < wanted and squared.any():
        rows = draw(entries.n * squared, len(rows), random)
        found = search(entries.mean, entries.mean[rows], runner_up=False)
        closer = found.squared < squared
        cells[closer], squared[closer] = count + found.prototype[closer], found.squared[closer]
        count += len(rows)
    merged = merge_entries(entries, cells, count)
    merged = merged[merged.n > 0]
    centers = _merge_cheapest(merged.n, merged.mean, k)[1]
    # Entries too close to tell apart leave too few cells; the spare centres are then rehomed.
    return Solution.around(entries, centers[np.arange(k) % len(centers)]).settle(_ROUGH, 8)


def best_from(first: Solution, random: Generator) -> Solution:
    """The best solution that a local search finds, from this start and, where cheap, others."""
    entries, k = first.entries, first.k
    best = _polish(improve(first, random))
    # Among many clusters, good and bad luck average out.
    for _ in range(min(_RESTARTS, 40 // k, _RESTART_WORK // _pass_cost(first))):
        other = _polish(improve(start(entries, k, random), random))
        agreed = abs(other.error - best.error) <= 1e-5 * best.error
        best = min(best, other, key=lambda solution: solution.error)
        if agreed:
            break
    return best


def _polish(solution: Solution) -> Solution:
    return solution.settle(_FINE, 30).transfer(_TRANSFER_WORK)


def _pass_cost(solution: Solution) -> int:
    """About how many multiplications it takes to give every entry its nearest centre."""
    return len(solution.entries) * (solution.k + 48) * (solution.centers.shape[1] + 8)


def resume(entries: Entries, centers: Floats, k: int, random: Generator) -> Solution:
    """The solution nearest to earlier centres, with some added or merged to make k."""
    owners, squared, _ = search(entries.mean, centers, runner_up=False)
    centers = centers[np.unique(owners)]
    while len(centers) < k:
        count = -(-(k - len(centers)) // _GROWTH_STEPS)
        best_rows, best_squared = np.zeros(count, np.int64), squared
        for _ in range(_GROWTH_TRIALS if squared.any() else 0):
            rows = draw(entries.n * squared, count, random)
            trial = np.minimum(squared, search(entries.mean, entries.mean[rows]).squared)
            if (entries.n * (best_squared - trial)).sum() > 0:
                best_rows, best_squared = rows, trial
        centers, squared = np.concatenate([centers, entries.mean[best_rows]]), best_squared
    solution = Solution.around(entries, centers)
    if solution.k > k:
        _shrink(solution, k)
    settled = solution.copy().settle(_FINE, 30)
    return settled if is_worth_changing(solution, settled) else solution


def improve(solution: Solution, random: Generator, reluctant: bool = False) -> Solution:
    """Split and merge clusters while that lowers the error; if `reluctant`, only clearly."""
    k, count = solution.k, len(solution.entries)
    depth = min(max(k // 3, 4), k, count - k) if k > 1 else 0
    passes = _WORK // _pass_cost(solution)
    budget, failures = max(passes, _MIN_PASSES) * count, 0
    while depth and budget > 0 and failures < _PATIENCE:
        trial = solution.copy()
        _split(trial, depth, random)
        _shrink(trial.settle(_FINE, 8), k)
        trial.settle(_FINE, 16)
        budget -= trial.rows_searched + count
        before = solution.error
        if is_worth_changing(solution, trial) if reluctant else trial.error < before:
            solution = trial
        if solution.error >= before * (1 - _ROUGH / k):
            depth, failures = -(-depth * 2 // 3), failures + 1
    return solution


def is_worth_changing(holder: Solution, challenger: Solution) -> bool:
    """Whether the error falls enough to pay for the rows that would change cluster."""
    if challenger.error >= holder.error:
        return False
    pairs, pair_of = np.unique(
        holder.labels * challenger.k + challenger.labels, return_inverse=True
    )
    shared = np.bincount(pair_of, holder.entries.n)
    staying = []
    for clusters in np.divmod(pairs, challenger.k):
        greatest = np.zeros(clusters.max() + 1)
        np.maximum.at(greatest, clusters, shared)
        staying.append(greatest.sum())
    moving = 1 - min(staying) / shared.sum()
    return bool(challenger.error < holder.error * (1 - min(_PRICE * moving, _CLEAR_GAIN)))


def _shrink(solution: Solution, k: int) -> None:
    """Merge clusters until k are left."""
    groups = _merge_cheapest(solution.sizes, solution.centers, k)[0]
    solution.centers = solution.centers[np.unique(groups, return_index=True)[1]]
    solution.labels = groups[solution.labels]
    changed = np.bincount(groups) > 1
    solution.clearance[changed[solution.labels]] = 0
    solution.recenter(changed)


def _split(solution: Solution, count: int, random: Generator) -> None:
    """Cut up to `count` clusters of great error in two, each across a far member's direction."""
    means, labels, k = solution.entries.mean, solution.labels, solution.k
    costs = solution.entries.n * solution.squared
    errors = np.bincount(labels, costs, k)
    chosen = np.argsort(-errors * random.random(k))[:count]
    parents: list[int] = []
    for cluster in chosen[errors[chosen] > 0]:
        members = np.flatnonzero(labels == cluster)
        offsets = means[members] - solution.centers[cluster]
        leaving = members[
            np.einsum("ij,j", offsets, offsets[draw(costs[members], 1, random)[0]]) > 0
        ]
        if len(leaving) < len(members):
            labels[leaving] = k + len(parents)
            solution.clearance[members] = 0
            parents.append(cluster)
    solution.centers = np.concatenate([solution.centers, solution.centers[parents]])
    changed = np.arange(solution.k) >= k
    changed[parents] = True
    solution.recenter(changed)


def draw(odds: Floats, count: int, random: Generator) -> Ints:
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
