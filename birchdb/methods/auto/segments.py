"""A division of data without groups into segments of equal weight.

The best k-means solution will not do: without groups many are about as good, and the order of the
rows decides between them. Each step here changes little when the entries do.
"""

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.methods.interface import Entries, Request

_HANDFUL = 5
_ROWS_EACH = 4
_TURNS = 4


def segment_count(entries: Entries, request: Request) -> int:
    """A handful, or the middle of a range. The entries are distinct."""
    if request.k or request.k_range:
        low, high = request.bounds
        return max(low, min(round((low * high) ** 0.5), len(entries)))
    rows = max(len(entries), entries.n.sum())
    return min(int(np.clip(rows // _ROWS_EACH, 2, _HANDFUL)), len(entries))


def segment_centers(entries: Entries, k: int) -> Floats:
    """Cut across a direction of wide spread, again and again. Far entries pull no harder."""
    centers, random = [], np.random.default_rng(0)
    pending: list[tuple[Ints, int]] = [(np.arange(len(entries)), k)]
    while pending:
        members, parts = pending.pop()
        mean, weights = entries.mean[members], entries.n[members]
        pulls = weights / weights.max()
        for _ in range(_TURNS):
            center = np.einsum("i,ij->j", pulls / pulls.sum(), mean)
            offsets = mean - center
            lengths = np.sqrt(np.einsum("ij,ij->i", offsets, offsets)) + np.finfo(float).tiny
            usual = np.average(lengths, weights=pulls)
            pulls = weights / weights.max() * (usual / np.maximum(lengths, usual))
        if parts == 1:
            centers.append(center)
            continue
        offsets /= lengths.max()
        direction = random.standard_normal(len(center))
        for _ in range(_TURNS):
            direction = np.einsum(
                "i,ij->j", pulls**2 / weights * np.einsum("ij,j->i", offsets, direction), offsets
            )
            direction /= np.abs(direction).max() or 1
        order = np.argsort(np.einsum("ij,j->i", offsets, direction), kind="stable")
        reached, first = np.cumsum(weights[order]), parts // 2
        cut = np.abs(reached - reached[-1] * first / parts).argmin() + 1
        cut = np.clip(cut, first, len(members) - (parts - first))
        pending += [(members[order[:cut]], first), (members[order[cut:]], parts - first)]
    return np.array(centers)
