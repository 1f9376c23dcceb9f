"""Which entries are outliers, and how far from its prototype a row may lie."""

from __future__ import annotations

import numpy as np

from birchdb.arrays import Flags, Floats, Ints
from birchdb.methods.interface import Model, Partition, Summary
from birchdb.methods.nearest import nearest


def find_outliers(summary: Summary, k: int | None) -> Flags:
    return np.zeros(len(summary), bool)


def build_partition(
    summary: Summary, is_outlier: Flags, labels: Ints, prototypes: Floats, prototype_labels: Ints
) -> Partition:
    """Complete a clustering of the inliers, whose clusters are `labels`."""
    owners, distance = nearest(summary.mean, prototypes)
    every_label = prototype_labels[owners]
    every_label[~is_outlier] = labels
    limits = np.full(len(prototypes), 4 * distance.max())
    return Partition(every_label, is_outlier, Model(prototypes, prototype_labels, limits))
