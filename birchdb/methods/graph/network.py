"""The entries' neighbour graph. An edge's weight says how surely its ends belong together."""

import numpy as np

from birchdb.arrays import Flags, Floats, Ints
from birchdb.compiled.jit import kernel
from birchdb.methods.graph.modularity import Network
from birchdb.methods.shared.neighbours import Neighbours

_RANK_OFFSET = 3
_TINY = 1e-100


def network_of(weights: Floats, near: Neighbours) -> Network:
    """An edge counts for more the nearer its ends rank, the more neighbours they share, the more
    they weigh, and the more alike their spacing is. An entry that lists itself has no edge there.
    """
    count, listed = near.entry.shape
    own = np.arange(count)[:, None]
    real = near.entry != own
    spacing = (near.distance * real).sum(axis=1) / real.sum(axis=1).clip(1) + _TINY
    ours, theirs = spacing[:, None], spacing[near.entry]
    alike = np.minimum(ours, theirs) / np.maximum(np.maximum(ours, theirs), near.distance)
    root = np.sqrt(weights / weights.max())
    weight = alike.clip(1e-3) ** 2 * _shared(near) / (np.arange(listed) + _RANK_OFFSET)
    weight = (weight * root[:, None] * root[near.entry])[real]
    one, other = np.broadcast_to(own, real.shape)[real], near.entry[real]
    source, target = np.concatenate([one, other]), np.concatenate([other, one])
    return Network.of_edges(count, source, target, np.tile(weight / (2 * weight.sum()), 2))


def _shared(near: Neighbours) -> Floats:
    """For each entry and neighbour, how many neighbours the two have in common."""
    shared = np.zeros(near.entry.shape)
    _count_shared(near.entry, np.full(len(shared), -1), shared)
    return shared


def inverse_dimensions(near: Neighbours) -> Floats:
    """One over the dimensions that the data fills around each entry, after Levina and Bickel."""
    distance = near.distance[:, :10] + _TINY
    ratios = np.log(distance[:, -1:] / distance).sum(axis=1)
    return np.maximum(ratios / max(near.distance[:, :10].shape[1] - 1, 1), 0.01)


def among(near: Neighbours, kept: Flags, wanted: int) -> tuple[Neighbours, Ints]:
    """The neighbours within a sample of the entries, and the one that stands for each entry."""
    number = np.cumsum(kept) - 1
    is_kept = kept[near.entry]
    ranks = np.argsort(~is_kept[kept], axis=1, kind="stable")[:, :wanted]
    rows = np.flatnonzero(kept)[:, None]
    entry = number[np.where(is_kept[rows, ranks], near.entry[rows, ranks], rows)]
    closest = near.entry[np.arange(len(kept)), is_kept.argmax(axis=1)]
    stand_in = np.where(kept, number, number[closest].clip(0))
    return Neighbours(np.ascontiguousarray(entry), near.distance[rows, ranks]), stand_in


@kernel(_nrt=False)
def _count_shared(entry: Ints, listed_by: Ints, shared: Floats) -> None:
    count, listed = entry.shape
    for i in range(count):
        listed_by[i] = i
        for rank in range(listed):
            listed_by[entry[i, rank]] = i
        for rank in range(listed):
            other, common = entry[i, rank], 1
            for place in range(listed):
                common += listed_by[np.uint64(entry[other, place])] == i
            shared[i, rank] = common
