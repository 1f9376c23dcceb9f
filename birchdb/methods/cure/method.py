"""CURE (Guha, Rastogi and Shim): merge the clusters whose representatives are closest.

A cluster's representatives are a few scattered members, shrunk toward its mean. The leaf entries
stand in for the paper's sample and partitions.
"""

import numpy as np

from birchdb.methods.cure.merges import Growth
from birchdb.methods.hierarchy.cuts import labels_at, linkage_matrix, weighty_cuts
from birchdb.methods.interface import Clustering, Entries, Prototypes, Request
from birchdb.methods.registry import check_cluster_count
from birchdb.methods.shared.choose_k import choose_k, require_distinct
from birchdb.methods.shared.inliers import outliers_for
from birchdb.methods.shared.nearest import nearest
from birchdb.methods.shared.outliers import build_clustering

# With these multiples of k clusters left, those far lighter than the rest have grown too slowly.
_WEEDING_POINTS = (27, 9, 5, 3, 2, 1.5)
_SLOW_SHARE = 0.1
_READMISSIONS = 2


def cluster(entries: Entries, request: Request) -> Clustering:
    growth = Growth(entries)
    scores: dict[int, float] = {}
    if request.distance_threshold is not None:
        growth.merge_until(1, request.distance_threshold)
        check_cluster_count(growth.live, request.distance_threshold)
    else:
        k = request.k
        if k is None:
            k, scores = _choose_k(entries[~outliers_for(entries, request)], request.k_range)
        require_distinct(entries, k)
        _grow_and_weed(growth, k)
    labels = growth.labels()
    kept = labels >= 0
    prototypes, prototype_labels = growth.representatives()
    owners, distances = nearest(entries.mean, prototypes)
    labels = np.where(kept, labels, prototype_labels[owners])
    # Most of what was dropped is the thin edge of a cluster. It comes back, and widens the limits.
    is_outlier = ~kept
    for _ in range(_READMISSIONS):
        members = labels[~is_outlier]
        model = build_clustering(entries, is_outlier, members, prototypes, prototype_labels).model
        assert isinstance(model, Prototypes)
        is_outlier = is_outlier & (distances > model.limits[owners])
    closest = prototype_labels[owners]
    if not np.bincount(closest, ~is_outlier, growth.live).all():  # No cluster may go empty.
        closest[kept] = labels[kept]
    return Clustering(closest, is_outlier, model, k_scores=scores)


def _grow_and_weed(growth: Growth, k: int) -> None:
    for multiple in _WEEDING_POINTS:
        target = int(multiple * k) + 1
        if growth.live > target:
            growth.merge_until(target)
            weights = growth.weights()
            growth.keep(weights >= min(_SLOW_SHARE * weights.mean(), np.sort(weights)[-k]))
    growth.merge_until(k)


def _choose_k(entries: Entries, k_range: tuple[int, int] | None) -> tuple[int, dict[int, float]]:
    growth = Growth(entries)
    growth.merge_until(1)
    linkage = linkage_matrix(growth.pairs, np.ones(len(growth.pairs)))
    cuts = weighty_cuts(linkage, entries.n)
    return choose_k(entries, lambda k: labels_at(linkage, cuts[k]), k_range)
