"""The clustering feature of each cluster, from labelled rows or entries."""

import numpy as np

from birchdb.arrays import Floats, Ints, kernel_input
from birchdb.cf.features import Features
from birchdb.compiled.jit import kernel
from birchdb.compiled.threads import map_ranges
from birchdb.errors import InvalidValueError
from birchdb.methods.interface import Entries
from birchdb.methods.shared.nearest import Points

_CHUNK_VALUES = 2**22


def sums_by_cluster(points: Points, weights: Floats | None, labels: Ints, k: int) -> Features:
    """The CF of the rows with each label from 0 to k - 1. Rows labelled -1 are left out."""
    total, width = points.shape
    if len(labels) != total or (weights is not None and len(weights) != total):
        raise InvalidValueError(f"expected a label and a weight for each of {total} rows")
    if total and labels.max() >= k:
        raise InvalidValueError(f"a label is {labels.max()}, but there are only {k} clusters")

    def work(start: int, stop: int) -> Features:
        part = Features(np.zeros(k), np.zeros((k, width)), np.zeros((k, width)))
        _accumulate(
            kernel_input(points[start:stop]),
            kernel_input(np.ones(stop - start) if weights is None else weights[start:stop], float),
            kernel_input(labels[start:stop], np.int64),
            part.n,
            part.mean,
            part.ssd,
        )
        return part

    # Many rows a cluster in each chunk keep the partial sums small beside the input.
    parts = map_ranges(work, total, max(_CHUNK_VALUES // max(width, 1), 64 * k)) or [work(0, 0)]
    if len(parts) == 1:
        return parts[0]
    return Features.concatenate(parts).grouped(np.tile(np.arange(k), len(parts)), k)


def merge_entries(entries: Entries, labels: Ints, k: int) -> Entries:
    """One entry for each label from 0 to k - 1. Entries labelled -1 are left out."""
    merged = sums_by_cluster(entries.mean, entries.n, labels, k)
    within = np.bincount(labels + 1, entries.ssd, k + 1)[1:]
    return Entries(merged.n, merged.mean, merged.ssd.sum(axis=1) + within)


@kernel(_nrt=False)
def _accumulate(
    points: Points, weights: Floats, labels: Ints, n: Floats, mean: Floats, ssd: Floats
) -> None:
    for row in range(len(points)):
        label, weight = labels[row], weights[row]
        if label < 0 or weight <= 0:
            continue
        share = weight / (n[label] + weight)
        pull = n[label] * share
        n[label] += weight
        for column in range(points.shape[1]):
            gap = points[row, column] - mean[label, column]
            mean[label, column] += share * gap
            ssd[label, column] += pull * gap * gap
