"""How good a partition is, from the leaf entries alone."""

from __future__ import annotations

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


def measure(summary: Entries, partition: Clustering) -> Quality:
    """The quality of the clusters, without their outliers."""
    labels = partition.labels
    if partition.is_outlier.any():
        summary, labels = summary[~partition.is_outlier], labels[~partition.is_outlier]
    labels, clusters = _clusters(summary, labels)
    # A lone row has no pairs. As in `Features.diameter`, other weights below 2 count as a pair.
    shares = clusters.n / clusters.n.sum()
    pairs = shares @ (clusters.n * (1 - 1 / np.maximum(clusters.n, 2)) * ~_lone(clusters))
    diameter = np.sqrt(2 * (shares @ clusters.ssd) / pairs) if pairs else 0
    return Quality(
        float(clusters.ssd.sum()), float(diameter), _silhouette(summary, labels, clusters)
    )


def silhouette(summary: Entries, labels: Ints) -> tuple[float, float]:
    """The simplified silhouette, and the share of the weight that scored 0 for being alone."""
    labels, clusters = _clusters(summary, labels)
    alone = clusters.n[_lone(clusters)].sum() / clusters.n.sum()
    return _silhouette(summary, labels, clusters), float(alone)


def _clusters(summary: Entries, labels: Ints) -> tuple[Ints, Entries]:
    """The labels, renumbered without gaps, and each cluster as one entry."""
    numbers = np.cumsum(np.bincount(labels) > 0) - 1
    labels = numbers[labels]
    return labels, merge_entries(summary, labels, int(numbers[-1]) + 1)


def _lone(clusters: Entries) -> Flags:
    return (clusters.n <= 1) & (clusters.ssd == 0)


def _silhouette(summary: Entries, labels: Ints, clusters: Entries) -> float:
    """The mean of (b - a) / max(a, b), where a is to one's own centre and b to the next one."""
    if len(clusters) == 1:
        return 0.0
    spread = summary.ssd / summary.n
    gaps = clusters.mean[labels]
    gaps -= summary.mean
    own = np.sqrt(np.einsum("ij,ij->i", gaps, gaps) + spread)
    other = np.sqrt(nearest(summary.mean, clusters.mean, skip=labels)[1] ** 2 + spread)
    widths = (other - own) / np.maximum(np.maximum(own, other), np.finfo(float).tiny)
    return float(np.average(widths * ~_lone(clusters)[labels], weights=summary.n))
