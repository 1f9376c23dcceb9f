"""How good a clustering is, from the leaf entries alone."""

from typing import NamedTuple

import numpy as np

from birchdb.arrays import Flags, Ints
from birchdb.methods.interface import Clustering, Entries
from birchdb.methods.shared.nearest import nearest
from birchdb.methods.shared.sums import merge_entries


class Quality(NamedTuple):
    squared_error: float
    weighted_diameter: float
    silhouette: float


def measure(entries: Entries, clustering: Clustering) -> Quality:
    """The quality of the clusters, without their outliers."""
    labels = clustering.labels
    if clustering.is_outlier.any():
        entries, labels = entries[~clustering.is_outlier], labels[~clustering.is_outlier]
    labels, clusters = _clusters(entries, labels)
    # A lone row has no pairs. As in `Features.diameter`, other weights below 2 count as a pair.
    shares = clusters.n / clusters.n.sum()
    pairs = shares @ (clusters.n * (1 - 1 / np.maximum(clusters.n, 2)) * ~_lone(clusters))
    diameter = np.sqrt(2 * (shares @ clusters.ssd) / pairs) if pairs else 0
    return Quality(
        float(clusters.ssd.sum()), float(diameter), _silhouette(entries, labels, clusters)
    )


def silhouette(entries: Entries, labels: Ints) -> tuple[float, float]:
    """The simplified silhouette, and the share of the weight that scored 0 for being alone."""
    labels, clusters = _clusters(entries, labels)
    alone = clusters.n[_lone(clusters)].sum() / clusters.n.sum()
    return _silhouette(entries, labels, clusters), float(alone)


def _clusters(entries: Entries, labels: Ints) -> tuple[Ints, Entries]:
    """The labels, renumbered without gaps, and each cluster as one entry."""
    numbers = np.cumsum(np.bincount(labels) > 0) - 1
    labels = numbers[labels]
    return labels, merge_entries(entries, labels, int(numbers[-1]) + 1)


def _lone(clusters: Entries) -> Flags:
    return (clusters.n <= 1) & (clusters.ssd == 0)


def _silhouette(entries: Entries, labels: Ints, clusters: Entries) -> float:
    """The mean of (b - a) / max(a, b), where a is to one's own centre and b to the next one."""
    if len(clusters) == 1:
        return 0.0
    spread = entries.ssd / entries.n
    gaps = clusters.mean[labels]
    gaps -= entries.mean
    own = np.sqrt(np.einsum("ij,ij->i", gaps, gaps) + spread)
    other = np.sqrt(nearest(entries.mean, clusters.mean, skip=labels)[1] ** 2 + spread)
    widths = (other - own) / np.maximum(np.maximum(own, other), np.finfo(float).tiny)
    return float(np.average(widths * ~_lone(clusters)[labels], weights=entries.n))
