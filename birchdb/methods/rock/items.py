"""Rows as sets of items, and the Jaccard similarity of one row to every row of a sample."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from birchdb.arrays import Floats, Ints
from birchdb.compiled.jit import subroutine
from birchdb.compiled.lanes import count_bits
from birchdb.errors import InvalidValueError

Words = NDArray[np.uint64]

_COMMON_ITEMS = 512


@dataclass(frozen=True)
class Itemsets:
    """Row i holds `items[offsets[i]:offsets[i + 1]]`: integer codes, sorted and unique."""

    offsets: Ints
    items: Ints

    def __post_init__(self) -> None:
        # The kernels check no bounds.
        ends = self.offsets[[0, -1]].tolist() if len(self.offsets) else None
        if ends != [0, len(self.items)] or (self.sizes < 0).any():
            raise InvalidValueError("item offsets must rise from 0 to the number of items")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: Ints) -> Itemsets:
        sizes = self.sizes[rows]
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        places = np.repeat(self.offsets[rows] - offsets[:-1], sizes) + np.arange(offsets[-1])
        return Itemsets(offsets, self.items[places])

    @property
    def sizes(self) -> Ints:
        return np.diff(self.offsets)


class Lookup(NamedTuple):
    """A sample arranged by item. Items are known by rank, the most frequent first."""

    sizes: Floats
    common: Words  # [word, row]: one bit for each of the most frequent items.
    starts: Ints  # The rows that hold the item of rank r are holders[starts[r]:starts[r + 1]].
    holders: Ints


class SampleIndex:
    def __init__(self, sample: Itemsets) -> None:
        self._codes, counts = np.unique(sample.items, return_counts=True)
        by_frequency = np.argsort(-counts, kind="stable")
        self._ranks = np.argsort(by_frequency)
        ranks, rows = self.ranks(sample.items), np.repeat(np.arange(len(sample)), sample.sizes)
        common = np.zeros((-(-min(len(counts), _COMMON_ITEMS) // 64), len(sample)), np.uint64)
        frequent = ranks < _COMMON_ITEMS
        words, bits = np.divmod(ranks[frequent], 64)
        np.bitwise_or.at(common, (words, rows[frequent]), np.uint64(1) << bits.astype(np.uint64))
        self.lookup = Lookup(
            sample.sizes.astype(np.float64),
            common,
            np.concatenate([[0], np.cumsum(counts[by_frequency])]),
            rows[np.argsort(ranks, kind="stable")],
        )

    def ranks(self, items: Ints) -> Ints:
        """Each item's rank, or -1 if the sample lacks it."""
        if not len(self._codes):
            return np.full(len(items), -1)
        places = np.minimum(np.searchsorted(self._codes, items), len(self._codes) - 1)
        return np.where(self._codes[places] == items, self._ranks[places], -1)


@subroutine(_nrt=False)
def measure_similarity(ranks: Ints, lookup: Lookup, similarity: Floats) -> None:
    """Fill `similarity` for the row whose items have these ranks."""
    sizes, common, starts, holders = lookup
    for row in range(len(similarity)):
        similarity[row] = 0
    for word in range(len(common)):
        bits = np.uint64(0)
        for rank in ranks:
            if rank >> 6 == word:
                bits |= np.uint64(1) << np.uint64(rank & 63)
        if bits:
            for row in range(len(similarity)):
                similarity[row] += count_bits(bits & common[word, row])
    for rank in ranks:
        if rank >= _COMMON_ITEMS:
            for place in range(starts[rank], starts[rank + 1]):
                similarity[holders[place]] += 1
    if len(ranks):
        for row in range(len(similarity)):
            similarity[row] /= len(ranks) + sizes[row] - similarity[row]


def link_exponent(theta: float) -> float:
    """The paper's f: a row in a cluster of n is expected to have n ** f neighbours."""
    if not 0 <= theta <= 1:
        raise InvalidValueError(f"theta must be from 0 to 1, not {theta}")
    return (1 - theta) / (1 + theta)


def checked_weights(sample: Itemsets, weights: Floats) -> Floats:
    weights = np.array(weights, np.float64)
    if weights.shape != (len(sample),) or not (np.isfinite(weights) & (weights > 0)).all():
        raise InvalidValueError("each row of the sample needs a positive, finite weight")
    return weights
