"""How good a partition is, from the leaf entries alone."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from birchdb.arrays import Ints
from birchdb.methods.interface import Partition, Summary
from birchdb.methods.nearest import nearest
from birchdb.methods.sums import merge_entries


class Quality(NamedTuple):
    squared_error: float
    weighted_diameter: float
    silhouette: float


def measure(summary: Summary, partition: Partition) -> Quality:
    """The quality of the clusters, without their outliers."""
    if partition.is_outlier.any():
        kept = ~partition.is_outlier
        return measure_labels(summary[kept], partition.labels[kept])
    return measure_labels(summary, partition.labels)


def measure_labels(summary: Summary, labels: Ints) -> Quality:
    labels = np.unique(labels, return_inverse=True)[1]
    clusters = merge_entries(summary, labels, int(labels.max()) + 1)
    # As in `Features.diameter`, a cluster that weighs less than 2 is measured as a pair.
    pairs = clusters.n**2 * (1 - 1 / np.maximum(clusters.n, 2)) * (clusters.n != 1)
    diameter = np.sqrt(2 * (clusters.n @ clusters.ssd) / pairs.sum()) if pairs.any() else 0
    return Quality(
        float(clusters.ssd.sum()), float(diameter), _silhouette(summary, labels, clusters)
    )


def _silhouette(summary: Summary, labels: Ints, clusters: Summary) -> float:
    """The mean of (b - a) / max(a, b), by distance to one's own centre and to the next."""
    if len(clusters) == 1:
        return 0.0
    spread = summary.ssd / summary.n
    gaps = clusters.mean[labels]
    gaps -= summary.mean
    own = np.sqrt(np.einsum("ij,ij->i", gaps, gaps) + spread)
    other = np.sqrt(nearest(summary.mean, clusters.mean, skip=labels)[1] ** 2 + spread)
    widths = (other - own) / np.maximum(np.maximum(own, other), np.finfo(float).tiny)
    alone = (np.bincount(labels) == 1) & (clusters.n <= 1) & (clusters.ssd == 0)
    return float(np.average(widths * ~alone[labels], weights=summary.n))
