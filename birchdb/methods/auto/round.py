"""Whether clusters around centres are really there, or only cut out of something continuous."""

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.methods.interface import Entries
from birchdb.methods.kmeans.search import draw, start
from birchdb.methods.shared.nearest import nearest
from birchdb.methods.shared.quality import silhouette
from birchdb.methods.shared.sums import merge_entries

_SLAB = 0.25  # Of the way from a border to a centre.
_SAMPLE = 600
_NULL_VALUES = 3000  # Rows in all the draws together.


def crowding(entries: Entries, labels: Ints) -> Floats:
    """For each cluster, the density on its most crowded border over that at the lighter centre.

    Both are taken along the line between the two centres. Near 0 is a gap, and 1 is no valley.
    """
    k = int(labels.max()) + 1
    if k == 1:
        return np.zeros(1)
    centers = merge_entries(entries, labels, k).mean
    other = nearest(entries.mean, centers, skip=labels)[0]
    worst = np.zeros(k)
    members = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
    pairs = np.unique(np.minimum(labels, other) * k + np.maximum(labels, other))
    for a, b in zip(*np.divmod(pairs, k), strict=True):
        both, axis = entries[np.append(members[a], members[b])], centers[b] - centers[a]
        half = max(axis @ axis / 2, np.finfo(float).tiny)
        place = np.einsum("ij,j->i", both.mean - centers[a], axis) / half - 1
        # An entry is spread over the line as its rows are, and repeated values count in full.
        blur = np.sqrt(_SLAB**2 + both.ssd / both.n * (6 / half / len(axis)))
        border, *ends = (
            both.n @ (np.exp(-(((place - at) / blur) ** 2)) / blur) for at in (0, -1, 1)
        )
        worst[[a, b]] = np.maximum(worst[[a, b]], border / max(min(ends), np.finfo(float).tiny))
    return worst


def lead_over_chance(entries: Entries, labels: Ints, seed: int) -> float:
    """The silhouette, less the best that k-means gets on even noise of the same size and shape.

    The noise fills a box along the data's principal axes, as in Tibshirani's gap statistic.
    """
    k, random = int(labels.max()) + 1, np.random.default_rng(seed)
    sample = entries[draw(entries.n, _SAMPLE, random)]
    if len(entries) > _SAMPLE:  # The draw has allowed for the weights.
        sample = Entries(np.ones(len(sample)), sample.mean, sample.ssd)
    shares = sample.n / sample.n.sum()
    offsets = (sample.mean - shares @ sample.mean) * np.sqrt(shares)[:, None]
    gram = offsets.T @ offsets if len(sample) > offsets.shape[1] else offsets @ offsets.T
    sides = np.sqrt(np.linalg.eigvalsh(gram).clip(0))
    count = max(min(len(entries), max(_SAMPLE, 15 * k)), 3 * k)
    scores = []
    for _ in range(int(np.clip(_NULL_VALUES // count, 2, 20))):
        noise = Entries(np.ones(count), random.random((count, len(sides))) * sides, np.zeros(count))
        scores.append(silhouette(noise, start(noise, k, random).labels)[0])
    return silhouette(entries, labels)[0] - float(np.mean(scores) + 2 * np.std(scores))
