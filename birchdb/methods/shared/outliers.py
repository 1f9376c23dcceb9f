"""Which entries are outliers: a few far rows and thin noise, but never a small dense group.

A quick k-means shows where the data lies. Clusters that look like noise are taken out and the
rest is clustered again. What then lies beyond every cluster's fence is an outlier.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.random import Generator

from birchdb.arrays import Flags, Floats, Ints
from birchdb.compiled.jit import kernel
from birchdb.methods.interface import Clustering, Entries, Prototypes
from birchdb.methods.kmeans.lloyd import Solution
from birchdb.methods.kmeans.search import draw, improve, start
from birchdb.methods.shared.choose_k import count_distinct
from birchdb.methods.shared.nearest import kernel_input, nearest, squared_distance
from birchdb.methods.shared.row_limits import quantiles, row_limits
from birchdb.methods.shared.sizes import few_rows
from birchdb.methods.shared.sums import merge_entries

_MAX_SHARE = 0.15  # Of the weight. More than this is data, however it lies.
_FAR_OUT = 3.5  # Mean distances from the middle of the data.
_ROUNDS = 6
_LOW = [0.1, 0.5]  # The quantiles that draw a fence.
_DENSITY_PROBES = 1024


def find_outliers(entries: Entries, k: int | None, min_size: float | None = None) -> Flags:
    """The entries to leave out of a search for k clusters. At least k distinct ones remain.

    Data with nothing far out has none, which is quick to see.
    """
    offsets = entries.mean - np.einsum("i,ij->j", entries.n / entries.n.sum(), entries.mean)
    distances = np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
    if distances.max() * entries.n.sum() <= _FAR_OUT * (entries.n * distances).sum():
        return np.zeros(len(entries), bool)
    k = count_distinct(entries, k or min(10, 1 + len(entries) // 20))
    return trim(entries, k, np.random.default_rng(0), min_size)[0]


def trim(
    entries: Entries, k: int, random: Generator, min_size: float | None = None
) -> tuple[Flags, Solution]:
    """The outliers, also those between clusters, and a rough k-means solution for the rest."""
    whole = start(entries, k, random)
    few = min(few_rows(entries, k), 0.999 * (min_size or math.inf))
    removed, core = np.zeros(len(entries), bool), whole
    for peel in (_peel_strays, _peel_noise):
        leaving, core = peel(core, few, random)
        removed[~removed] = leaving

    # Noise widens the first fences, so after much of it they are drawn a second time.
    for _ in range(2):
        far = _beyond_fences(entries, core, few)
        if not far.any() or not _can_spare(entries, far, k):
            return np.zeros(len(entries), bool), whole
        newly_far = entries.n[far & ~removed].sum()
        if (removed & ~far).any():
            core = start(entries[~far], k, random)
        elif newly_far:
            core = Solution.around(entries[~far], core.centers)
        if newly_far < entries.n.sum() / 100:
            break
        removed, core = far, improve(core, random)
    return far, core


def build_clustering(
    entries: Entries, is_outlier: Flags, labels: Ints, prototypes: Floats, prototype_labels: Ints
) -> Clustering:
    """Complete a clustering of the inliers, whose clusters are `labels`."""
    inliers, every_label = entries, labels
    if is_outlier.any():
        inliers, every_label = entries[~is_outlier], np.empty(len(entries), np.int64)
        every_label[~is_outlier] = labels
        every_label[is_outlier] = prototype_labels[nearest(entries.mean[is_outlier], prototypes)[0]]
    limits = row_limits(inliers, labels, prototypes, prototype_labels)
    return Clustering(every_label, is_outlier, Prototypes(prototypes, prototype_labels, limits))


class _Scales:
    """How far members lie from their centres, by quantiles, which outliers cannot inflate."""

    def __init__(self, solution: Solution) -> None:
        entries = solution.entries
        distances = np.sqrt(solution.squared + entries.ssd / entries.n)
        # A value that most rows repeat, as zero often is, says nothing of the others' spread.
        weights = np.where(entries.ssd > 0, entries.n, np.minimum(entries.n, np.median(entries.n)))
        order = np.argsort(distances)
        distances, weights, labels = distances[order], weights[order], solution.labels[order]
        low, self.typical = quantiles(
            distances, weights * (distances > 0), np.array([len(order)]), _LOW
        )
        order = np.argsort(labels.astype(np.int16 if solution.k < 2**15 else int), kind="stable")
        lows, self.medians = quantiles(distances[order], weights[order], np.bincount(labels), _LOW)
        self.fences = np.maximum(_fence(lows, self.medians), _fence(low, self.typical))


def _fence(low: Floats, median: Floats) -> Floats:
    """About 4.5 standard deviations on a line, 6 in a plane, and 3 radii in high dimensions."""
    return np.maximum(median + 7 * (median - low), 3 * median)


def _beyond_fences(entries: Entries, core: Solution, few: float) -> Flags:
    if len(core.entries) == len(entries):
        owners, distances = core.labels, np.sqrt(core.squared)
    else:
        owners, distances = nearest(entries.mean, core.centers)
    fences = _Scales(core).fences[owners]
    far = distances > fences
    if far.any():
        far[far] = ~_in_dense_group(entries[far], fences[far], few)
    return far


def _peel_strays(whole: Solution, few: float, random: Generator) -> tuple[Flags, Solution]:
    """Take out a few very far rows that hold centres: those entries, and the rest's solution."""
    entries, core = whole.entries, whole
    removed = np.zeros(len(entries), bool)
    for _ in range(_ROUNDS):
        if core.sizes.min() > few:
            break
        proposed = removed.copy()
        proposed[~removed] = _are_strays(core, _Scales(core), few, fences=4)[core.labels]
        if not entries.n[removed].sum() < entries.n[proposed].sum() <= 2 * few:
            break
        if not _can_spare(entries, proposed, whole.k):
            break
        removed, core = proposed, start(entries[~proposed], whole.k, random)
    return removed, core


def _peel_noise(whole: Solution, few: float, random: Generator) -> tuple[Flags, Solution]:
    """Take out thin clusters until none forms, and put them back unless they prove to be noise."""
    entries, core = whole.entries, whole
    removed = np.zeros(len(entries), bool)
    for _ in range(_ROUNDS):
        if core is whole and core.sizes.min() > max(few, core.sizes.max() / 4):
            break
        scales = _Scales(core)
        suspects = _are_strays(core, scales, few, fences=1.5) | _are_thin(core, scales)
        if core is not whole:  # The last of the noise has no neighbours left to run into.
            suspects |= (scales.medians > 10 * scales.typical) & (
                core.sizes < core.sizes.mean() / 10
            )
        if core is whole and not suspects.any():
            break
        beyond = core.squared > scales.fences[core.labels] ** 2
        proposed = removed.copy()
        proposed[~removed] = suspects[core.labels] | beyond
        if not _can_spare(entries, proposed, whole.k):
            break
        removed, core = proposed, start(entries[~proposed], whole.k, random)
        if not suspects.any():
            break
    if core is whole or _is_noise(whole, removed, core, random):
        return removed, core
    return np.zeros(len(entries), bool), whole


def _can_spare(entries: Entries, leaving: Flags, k: int) -> bool:
    if entries.n[leaving].sum() > _MAX_SHARE * entries.n.sum():
        return False
    return count_distinct(entries[~leaving], k) == k


def _are_strays(solution: Solution, scales: _Scales, few: float, fences: float) -> Flags:
    """Clusters of a few rows that lie that many fences away from the nearest real one."""
    light = solution.sizes <= few
    if light.any():
        neighbors, gaps = nearest(solution.centers[light], solution.centers[~light])
        light[light] = gaps > fences * scales.fences[~light][neighbors]
    return light


def _are_thin(solution: Solution, scales: _Scales) -> Flags:
    """Light, wide clusters that run into their neighbours, as cells cut out of noise do."""
    sizes = solution.sizes
    usual_size = sizes @ (sizes / sizes.sum())
    thin = (scales.medians > 2 * scales.typical) & (sizes < usual_size / 4)
    if thin.any():
        clusters = np.flatnonzero(thin)
        gaps = nearest(solution.centers[clusters], solution.centers, skip=clusters)[1]
        members = np.bincount(solution.labels)[clusters]
        # Cells of uniform noise lie about sqrt(12 / d) radii apart; a small sample adds to that.
        touching = np.sqrt(12 / solution.centers.shape[1] + 4 / members)
        thin[clusters] = gaps < 1.5 * touching * scales.medians[clusters]
    return thin


def _is_noise(whole: Solution, removed: Flags, core: Solution, random: Generator) -> bool:
    """Tell noise from a long tail, whose clusters are often the interesting ones.

    Noise lies far out on all sides of the data, or it took centres that real clusters needed.
    """
    outside, inside = whole.entries[removed], core.entries
    both = merge_entries(whole.entries, removed.astype(np.int64), 2)
    radii = np.sqrt(both.ssd / both.n)
    if np.linalg.norm(both.mean[1] - both.mean[0]) > 4 * radii[1]:
        return False  # It keeps together, as one wide cluster does.
    offsets = outside.mean - both.mean[0]
    lengths = np.maximum(np.linalg.norm(offsets, axis=1, keepdims=True), np.finfo(float).tiny)
    leaning = np.linalg.norm(np.average(offsets / lengths, axis=0, weights=outside.n))
    if leaning < 0.35 and np.median(lengths) > 4 * radii[0]:
        return True
    serving = np.bincount(whole.labels[~removed], inside.n, whole.k) > whole.sizes / 2
    finer_k = count_distinct(inside, 2 * whole.k)
    if not 0 < serving.sum() < whole.k:
        return False
    coarser = Solution.around(inside, whole.centers[serving])
    if coarser.error < 1.25 * core.error:
        return False
    finer = start(inside, finer_k, random)
    if finer.error == 0:
        return core.error == 0
    # Real clusters show as an elbow: the error falls steeply up to k, and slowly past it.
    before = math.log(coarser.error / core.error) / math.log(whole.k / coarser.k)
    return before > 2 * math.log2(core.error / finer.error)


def _in_dense_group(far: Entries, reaches: Floats, few: float) -> Flags:
    """Which far entries lie in a group that is as tight as a cluster and stands out of the rest."""
    dense = np.zeros(len(far), bool)
    if far.n.sum() > few:
        probes = draw((far.n / far.n.max()) ** 2, _DENSITY_PROBES, np.random.default_rng(0))
        means, weights = kernel_input(far.mean, float), kernel_input(far.n, float)
        squared = np.empty(len(far))
        _mark_dense(means, weights, far.ssd / far.n, reaches, probes, few, squared, dense)
    return dense


@kernel(_nrt=False)
def _mark_dense(
    means: Floats,
    weights: Floats,
    spreads: Floats,
    reaches: Floats,
    probes: Ints,
    few: float,
    squared: Floats,
    dense: Flags,
) -> None:
    for probe in probes:
        if dense[probe]:
            continue
        reach = reaches[probe] * reaches[probe]
        inner = shell = 0.0
        for row in range(len(means)):
            squared[row] = squared_distance(means, row, means, probe) + spreads[row]
            if squared[row] <= reach:
                inner += weights[row]
            elif squared[row] <= 4 * reach:
                shell += weights[row]
        if inner > few + 2 * shell:
            for row in range(len(means)):
                if squared[row] <= reach:
                    dense[row] = True
