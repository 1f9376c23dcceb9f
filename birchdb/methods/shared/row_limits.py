"""How far from its prototype a row may lie before it is flagged as an outlier."""

from __future__ import annotations

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.methods.interface import Entries
from birchdb.methods.shared.nearest import nearest, search

# Of the squared distance: 3.9 standard deviations on a line and 4.7 in a plane. In high
# dimensions distances hardly vary, and the BIRCH paper's two radii apply instead.
_DEVIATIONS = 10
_RADII = 2
_PRIOR_ROWS = 10
_SAMPLE = 1024


def row_limits(
    inliers: Entries, labels: Ints, prototypes: Floats, prototype_labels: Ints
) -> Floats:
    """A limit for each prototype, shared within a cluster, that takes in the cluster's entries."""
    k = int(prototype_labels.max()) + 1
    spreads = inliers.ssd / inliers.n
    widest = np.zeros(k)
    if len(prototypes) == k:
        rows: Ints | slice = slice(None)
        gaps = prototypes[np.argsort(prototype_labels)][labels]
        gaps -= inliers.mean
        squared = np.einsum("ij,ij->i", gaps, gaps)
    else:
        rows = np.union1d(
            np.arange(0, len(labels), -(-len(labels) // _SAMPLE)),
            np.unique(labels, return_index=True)[1],
        )
        squared = _squared_spacing(inliers.mean[rows], labels[rows], prototypes, prototype_labels)
        np.maximum.at(widest, labels, np.sqrt(spreads * (1 + _DEVIATIONS * 2**0.5)))
    np.maximum.at(widest, labels[rows], np.sqrt(squared + spreads[rows]))

    unit = widest.max() ** 2
    if unit == 0:  # Only exact values were seen: half-way to another is the one scale there is.
        gaps = nearest(prototypes, prototypes, skip=np.arange(len(prototypes)))[1]
        return np.where(gaps > 0, gaps / 2, np.inf)
    weights = inliers.n[rows] / min(inliers.n.max(), 1)
    usual = _usual_limits(squared / unit, spreads[rows] / unit, weights, labels[rows], k)
    # The margin keeps the farthest member inside when its row is scaled with other rounding.
    return np.maximum(np.sqrt(usual * unit), widest * 1.001)[prototype_labels]


def _squared_spacing(
    means: Floats, labels: Ints, prototypes: Floats, prototype_labels: Ints
) -> Floats:
    """How far a new row would be from a prototype: an entry that is one looks to the next."""
    owners, squared, _ = search(means, prototypes, runner_up=False)
    rows = np.flatnonzero(squared == 0)
    found = search(means, prototypes, rows=rows, skip=owners[rows], runner_up=False)
    squared[rows] = np.where(prototype_labels[found.prototype] == labels[rows], found.squared, 0)
    return squared


def _usual_limits(
    squared: Floats, spreads: Floats, weights: Floats, labels: Ints, k: int
) -> Floats:
    """Squared limits, from the mean and the variance of the rows' squared distances."""
    first = squared + spreads
    # The shape inside an entry is unknown. Normal along one line varies the most.
    second = first**2 + 2 * spreads**2 + 4 * squared * spreads
    sizes = np.maximum(np.bincount(labels, weights, k), np.finfo(float).tiny)
    # A cluster of few rows has not shown its spread, so the other clusters' counts too.
    doubt = _PRIOR_ROWS / (sizes + _PRIOR_ROWS)
    moments = []
    for values in (first, second):
        own = np.bincount(labels, weights * values, k) / sizes
        pooled = np.average(own, weights=sizes)
        moments.append(np.maximum(own, own + doubt * (pooled - own)))
    mean, deviation = moments[0], np.sqrt(np.maximum(moments[1] - moments[0] ** 2, 0))
    return np.maximum(mean + _DEVIATIONS * deviation, _RADII**2 * mean) * (1 + doubt)
