"""Leader clustering: in one pass, join the nearest centre within the threshold, or start a cluster.

Asked for k clusters instead, it searches for a threshold that gives them.
"""

import logging
from dataclasses import replace
from functools import cache

import numpy as np

from birchdb.arrays import Floats, Ints, kernel_input
from birchdb.compiled.jit import kernel
from birchdb.limits import MAX_CLUSTERS
from birchdb.methods.interface import Clustering, Entries, Request
from birchdb.methods.registry import check_cluster_count
from birchdb.methods.shared.choose_k import choose_k
from birchdb.methods.shared.inliers import outliers_for
from birchdb.methods.shared.nearest import nearest
from birchdb.methods.shared.outliers import build_clustering
from birchdb.methods.shared.pairwise import position_of_least, squared_distances

_HALVINGS = 12


def cluster(entries: Entries, request: Request) -> Clustering:
    scores: dict[int, float] = {}
    if request.distance_threshold is not None:
        is_outlier, inliers = np.zeros(len(entries), bool), entries
        centres, labels = one_pass(entries, request.distance_threshold, MAX_CLUSTERS + 1)
        check_cluster_count(len(centres), request.distance_threshold)
    else:
        is_outlier = outliers_for(entries, request)
        inliers = entries[~is_outlier]
        threshold_for = cache(lambda k: _find_threshold(inliers, k))

        def solve(k: int) -> tuple[Floats, Ints]:
            return one_pass(inliers, threshold_for(k), k, absorb_rest=True)

        k = request.k
        if k is None:
            k, scores = choose_k(inliers, lambda k: solve(k)[1], request.k_range)
        logging.getLogger("birchdb").info("leader chose the threshold %g", threshold_for(k))
        centres, labels = solve(k)
    # Rows are labelled by the centres as they end up, so entries are too, unless one goes empty.
    closest = nearest(inliers.mean, centres)[0]
    if np.bincount(closest, minlength=len(centres)).all():
        labels = closest
    clustering = build_clustering(entries, is_outlier, labels, centres, np.arange(len(centres)))
    return replace(clustering, k_scores=scores)


def _find_threshold(entries: Entries, k: int) -> float:
    """A threshold that gives k clusters or, where the count jumps past k, a few more."""

    def count_at(threshold: float) -> int:
        return len(one_pass(entries, threshold, k + 1)[0])

    low = high = float(np.linalg.norm(np.ptp(entries.mean, axis=0)))
    while low > 0 and count_at(low) < k:
        low, high = low / 2, low
    for _ in range(_HALVINGS):
        if count_at(low) == k:
            break
        middle = (low + high) / 2
        low, high = (middle, high) if count_at(middle) >= k else (low, middle)
    return low


def one_pass(
    entries: Entries, threshold: float, most: int, absorb_rest: bool = False
) -> tuple[Floats, Ints]:
    """The centres and labels. At `most` clusters the pass stops, or the rest join the nearest."""
    most = min(most, len(entries))
    columns, labels = np.empty((entries.mean.shape[1], most)), np.zeros(len(entries), np.int64)
    means, weights = kernel_input(entries.mean, float), kernel_input(entries.n, float)
    values = np.empty((2, most))
    k = _lead(means, weights, float(threshold), absorb_rest, columns, values, labels)
    return columns[:, :k].T.copy(), labels


@kernel(_nrt=False)
def _lead(
    means: Floats,
    weights: Floats,
    threshold: float,
    absorb_rest: bool,
    columns: Floats,
    values: Floats,
    labels: Ints,
) -> int:
    size, row, k = values[0], values[1], 0
    for i in range(len(means)):
        squared_distances(columns, means[i], 0, k, row)
        label = position_of_least(row, k)
        if k and (k == len(size) or np.sqrt(row[label]) <= threshold):
            size[label] += weights[i]
            share = weights[i] / size[label]
            for f in range(len(columns)):
                columns[f, label] += (means[i, f] - columns[f, label]) * share
        else:
            label, size[k] = k, weights[i]
            for f in range(len(columns)):
                columns[f, k] = means[i, f]
            k += 1
        labels[i] = label
        if k == len(size) and not absorb_rest:
            break
    return k
