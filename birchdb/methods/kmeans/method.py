"""The default phase 3: weighted k-means on the leaf entries."""

import numpy as np
from numpy.random import Generator

from birchdb.arrays import Floats, Ints
from birchdb.methods.interface import Clustering, Entries, Request
from birchdb.methods.kmeans.lloyd import Solution
from birchdb.methods.kmeans.search import best_from, improve, is_worth_changing, resume, start
from birchdb.methods.shared.choose_k import choose_k, count_distinct, require_distinct
from birchdb.methods.shared.nearest import nearest
from birchdb.methods.shared.outliers import build_clustering, few_rows, find_outliers, trim
from birchdb.methods.shared.sums import merge_entries

_MAX_ARRIVALS = 5


def cluster(entries: Entries, request: Request) -> Clustering:
    random = np.random.default_rng(request.seed)
    warm = request.warm_centers
    if warm is not None and not len(warm):
        warm = None
    k, scores = (request.k, {}) if request.k is not None else _choose(entries, request, warm)
    require_distinct(entries, k)
    is_outlier, rough = trim(entries, k, random, request.options.get("min_size"))
    solution = best_from(rough, random)
    if warm is not None:
        kept = improve(resume(solution.entries, warm, k, random), random, reluctant=True)
        if not is_worth_changing(kept, solution):
            solution = kept
    centers, labels = _heaviest_first(solution)
    clustering = build_clustering(entries, is_outlier, labels, centers, np.arange(k))
    clustering.k_scores.update(scores)
    return clustering


def _heaviest_first(solution: Solution) -> tuple[Floats, Ints]:
    """The centres and labels. An entry gets the label that `predict` would give its mean."""
    order = np.argsort(-solution.sizes, kind="stable")
    centers = solution.centers[order]
    labels = nearest(solution.entries.mean, centers)[0]
    if np.bincount(labels, minlength=solution.k).all():
        return centers, labels
    return centers, np.argsort(order)[solution.labels]


def _choose(
    entries: Entries, request: Request, warm: Floats | None
) -> tuple[int, dict[int, float]]:
    low = request.k_range[0] if request.k_range else 1
    inliers = entries[~find_outliers(entries, None, request.options.get("min_size"))]
    if count_distinct(inliers, low) < low:
        inliers = entries

    def labels_for(k: int) -> Ints:
        return start(inliers, k, np.random.default_rng([request.seed, k])).labels

    if warm is None:
        return choose_k(inliers, labels_for, request.k_range)
    warm = warm[np.unique(nearest(inliers.mean, warm)[0])]
    arrivals = _count_arrivals(inliers, warm, np.random.default_rng(request.seed))
    return choose_k(inliers, labels_for, request.k_range, len(warm), arrivals)


def _count_arrivals(entries: Entries, warm: Floats, random: Generator) -> int:
    """How many groups are new: each stands apart, and the old centres show no trace of it."""
    old = len(warm)
    for k in range(count_distinct(entries, old + _MAX_ARRIVALS), old, -1):
        solution = resume(entries, warm, k, random)
        clusters = merge_entries(entries, solution.labels, k)
        radii = np.sqrt(clusters.ssd / clusters.n)
        neighbors, gaps = nearest(clusters.mean[old:], clusters.mean, skip=np.arange(old, k))
        apart = gaps > 2 * radii[old:] + radii[neighbors] / 2
        real = clusters.n[old:] > few_rows(entries, k)
        # Had a group been there before, it would have pulled its centre a known way towards it.
        hosts = nearest(clusters.mean[old:], warm)[0]
        away = clusters.mean[old:] - clusters.mean[hosts]
        pulls = ((warm[hosts] - clusters.mean[hosts]) * away).sum(axis=1)
        shares = clusters.n[old:] / (clusters.n[old:] + clusters.n[hosts])
        absent = pulls < shares * (away * away).sum(axis=1) / 3
        if (apart & real & absent).all():
            return k - old
    return 0
