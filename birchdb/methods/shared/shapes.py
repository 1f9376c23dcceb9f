"""What the methods that follow shapes share: labels by the nearest entry, and a choice of k."""

from collections.abc import Callable

import numpy as np

from birchdb.arrays import Flags, Floats, Ints
from birchdb.methods.interface import Clustering, Entries, Prototypes
from birchdb.methods.shared.choose_k import count_distinct, require_distinct
from birchdb.methods.shared.row_limits import fences
from birchdb.methods.shared.sums import merge_entries

_SPACINGS = 6
_ENTRY_RADII = 3
_CLUSTER_RADII = 2
_MOST_CLUSTERS_TRIED = 200
_LEAST_MEAN_WEIGHT = 4
_GREATEST_JUMP = 30  # All gaps past this are equally clear, and the finer grouping wins.


def far_out(entries: Entries, labels: Ints) -> Flags:
    """The entries that lie too far from their cluster's mean for a cluster of any shape."""
    offsets = merge_entries(entries, labels, int(labels.max()) + 1).mean.take(labels, axis=0)
    offsets -= entries.mean
    return np.linalg.norm(offsets, axis=1) > fences(entries, offsets, labels)[labels]


def clustering_by_entries(
    entries: Entries, labels: Ints, spacing: Floats, is_outlier: Flags | None = None
) -> Clustering:
    """Make every entry a prototype. `spacing` is about how far each is from its neighbours.

    Unless told, the outliers are the entries that are `far_out`. A row is an
    outlier when its nearest entry is one, or lies several spacings or two cluster radii away.
    """
    k = int(labels.max()) + 1
    members = labels
    if is_outlier is None:
        is_outlier = far_out(entries, labels)
    if is_outlier.any():
        is_outlier = is_outlier & (np.bincount(labels, ~is_outlier) > 0)[labels]
        members = np.where(is_outlier, -1, labels)
    clusters = merge_entries(entries, members, k)
    usual = np.bincount(members + 1, spacing)[1:] / np.bincount(members + 1)[1:]
    widest = _CLUSTER_RADII * np.sqrt(clusters.ssd / clusters.n)
    limits = np.minimum(_SPACINGS * np.maximum(spacing, usual[labels]), widest[labels])
    # The last term keeps a lone row, moved by rounding alone, in its own cluster.
    limits += _ENTRY_RADII * np.sqrt(entries.ssd / entries.n) + 1e-6 * spacing
    # In high dimensions nothing is several spacings away. There a row on the cluster's fence
    # lies at a right angle to the entry.
    kept = ~is_outlier
    offsets = entries.mean[kept] - clusters.mean[labels[kept]]
    fenced = fences(entries[kept], offsets, labels[kept])[labels[kept]]
    fenced = np.hypot(fenced, np.linalg.norm(offsets, axis=1)) + 1e-6 * spacing[kept]
    limits[kept] = np.minimum(limits[kept], fenced)
    limits[is_outlier] = -1
    return Clustering(labels, is_outlier, Prototypes(entries.mean, labels, limits))


def choose_k_by_gap(
    entries: Entries,
    heights: Floats,
    labels_for: Callable[[int], Ints],
    k_range: tuple[int, int] | None,
) -> tuple[int, dict[int, float]]:
    """The k at which the merges' rising `heights` jump most; a silhouette would cut up a ring.

    A jump counts for less the more of the weight stays in one cluster, so that setting a few
    stray entries apart scores little.
    """
    total = entries.n.sum()
    most = max(total, len(entries)) // _LEAST_MEAN_WEIGHT
    low, high = k_range or (1, int(np.clip(most, 2, _MOST_CLUSTERS_TRIED)))
    require_distinct(entries, low)
    falling = np.append(heights[::-1], 0.0)
    scores = {}
    for k in range(low, max(low, min(count_distinct(entries, high), len(heights))) + 1):
        scores[k] = 0.0
        if 1 < k <= len(falling) and falling[k - 2] > 0:
            outside = 1 - np.bincount(labels_for(k), entries.n).max() / total
            drop = max(falling[k - 1] / falling[k - 2], 1 / _GREATEST_JUMP)
            scores[k] = float(-np.log(drop) * np.sqrt(max(outside, 0)))
    return max(scores, key=scores.__getitem__), scores
