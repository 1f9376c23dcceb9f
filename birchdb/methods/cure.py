"""CURE (Guha, Rastogi and Shim): merge the clusters whose representatives are closest.

A cluster's representatives are a few scattered members, shrunk toward its mean. The leaf entries
stand in for the paper's sample and partitions.
"""

import numpy as np

from birchdb.methods.choose_k import choose_k, require_distinct
from birchdb.methods.cure_merges import Growth
from birchdb.methods.hierarchy import labels_at, linkage_matrix
from birchdb.methods.interface import Partition, Request, Summary
from birchdb.methods.nearest import nearest
from birchdb.methods.outliers import build_partition
from birchdb.methods.registry import check_cluster_count

# With these multiples of k clusters left, those far lighter than the rest have grown too slowly.
_WEEDING_POINTS = (27, 9, 5, 3, 2, 1.5)
_SLOW_SHARE = 0.1


def cluster(summary: Summary, request: Request) -> Partition:
    growth = Growth(summary)
    scores: dict[int, float] = {}
    if request.distance_threshold is not None:
        growth.merge_until(1, request.distance_threshold)
        check_cluster_count(growth.live, request.distance_threshold)
    else:
        k = request.k
        if k is None:
            k, scores = _choose_k(summary, request.k_range)
        require_distinct(summary, k)
        _grow_and_weed(growth, k)
    labels = growth.labels()
    kept = labels >= 0
    prototypes, prototype_labels = growth.representatives()
    model = build_partition(summary, ~kept, labels[kept], prototypes, prototype_labels).model
    # Most of what was dropped is the thin edge of a cluster, and comes back.
    owners, distances = nearest(summary.mean, prototypes)
    is_outlier = ~kept & (distances > model.limits[owners])
    closest = prototype_labels[owners]
    if not np.bincount(closest, ~is_outlier, growth.live).all():  # No cluster may go empty.
        closest[kept] = labels[kept]
    return Partition(closest, is_outlier, model, k_scores=scores)


def _grow_and_weed(growth: Growth, k: int) -> None:
    for multiple in _WEEDING_POINTS:
        target = int(multiple * k) + 1
        if growth.live > target:
            growth.merge_until(target)
            weights = growth.weights()
            growth.keep(weights >= min(_SLOW_SHARE * weights.mean(), np.sort(weights)[-k]))
    growth.merge_until(k)


def _choose_k(summary: Summary, k_range: tuple[int, int] | None) -> tuple[int, dict[int, float]]:
    growth = Growth(summary)
    growth.merge_until(1)
    linkage = linkage_matrix(growth.pairs, np.zeros(len(growth.pairs)))
    return choose_k(summary, lambda k: labels_at(linkage, k), k_range)
