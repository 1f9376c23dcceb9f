"""The graph's communities at every resolution, and how much evidence there is for each.

A real group shows in any sample of the data, and lasts while the resolution changes. So the
entries are dealt into two halves, several times, and each half is clustered by itself. A cluster's
support is the share of it that one half finds at half the resolution and the other at twice.
"""

from functools import cached_property

import numpy as np
from numpy.random import Generator

from birchdb.arrays import Flags, Floats, Ints
from birchdb.compiled.threads import map_in_threads
from birchdb.methods.graph.lattice import blurred
from birchdb.methods.graph.modularity import Network, communities, moved
from birchdb.methods.graph.network import among, inverse_dimensions, network_of
from birchdb.methods.graph.valleys import basins
from birchdb.methods.interface import Entries
from birchdb.methods.shared.nearest import nearest
from birchdb.methods.shared.neighbours import nearest_neighbours
from birchdb.methods.shared.overlap import hosts, totals, without_gaps

_LISTED = 20
_SEARCHED = 30  # Enough that most entries keep a dozen neighbours in a half.
_DEALS = 4
_DEALT_IN_ALL = 4000  # Entries. Small data is cheap to deal more often, and needs it.
_FINEST = 40  # Entries for each unit of resolution. The communities then have about ten.
_COARSEST = -10  # A power of two.
_CERTAIN = 0.3  # The least evidence for a region that valleys surround.
_STRONG = 0.5
_CAUTION = 1.4


class Survey:
    """Of at least two distinct entries. No cluster should weigh `least` or less."""

    def __init__(self, entries: Entries, least: float, seed: int) -> None:
        count, width = entries.mean.shape
        self.entries, self.least, self.seed = entries, least, seed
        self.shares = entries.n / entries.n.sum()
        self._listed = int(np.clip(count // 8, 1, _LISTED))
        self._wide = nearest_neighbours(entries.mean, min(_SEARCHED, count - 1))
        self.spacing = self._wide.distance[:, : min(self._listed, 10)].mean(axis=1)
        reach = float(np.median(self._wide.distance[:, self._listed - 1]))
        self.blurred = blurred(entries, reach, self._random(4))  # For all tests of evidence.
        if self.blurred is not entries:
            self._wide = nearest_neighbours(self.blurred.mean, min(_SEARCHED, count - 1))
        self.network = network_of(entries.n, self._wide.first(self._listed))
        self.basins = basins(entries.n, self._wide, width, least)
        self.thinness = inverse_dimensions(self._wide)
        finest = max(int(np.ceil(np.log2(count / _FINEST))), 3)
        self._resolutions = [*2.0 ** np.arange(finest, _COARSEST - 1, -1), 0.0]
        self.levels = self._sweep(self.network.within(self.basins), self._random(0))
        self.levels.append(self.basins)

    def evidence_at(self, level: int) -> Floats:
        """For each community of a level: its support, less what chance would give."""
        return self._evidence(self.levels[level], [level])

    def evidence_for(self, labels: Ints) -> Floats:
        """The same for any clusters, each at the resolution that suits it."""
        return self._evidence(labels, list(range(len(self.levels))))

    def are_beyond_doubt(self, labels: Ints, evidence: Floats) -> Flags:
        """The clusters that would be found by a much stricter test than the one that chose them."""
        width = self.entries.mean.shape[1]
        deep = basins(self.entries.n, self._wide, width, self.least, _CAUTION)
        is_strong = (evidence >= _STRONG) & ~self.are_basins(labels)
        return is_strong | self._coincide(labels, deep)

    def are_basins(self, labels: Ints) -> Flags:
        return self._coincide(labels, self.basins)

    def tidied(self, labels: Ints) -> Ints:
        """Each entry with the cluster that most of its edges lead to; also those labelled -1."""
        # Every edge of a region of a few entries leads out of it.
        closed = (self.basins + 1) * (np.bincount(self.basins) <= self._listed)[self.basins]
        return moved(self.network, 0.0, self._random(1), self.filled(labels), closed)

    def filled(self, labels: Ints) -> Ints:
        """Without gaps, and with each entry that is labelled -1 in its nearest cluster."""
        left, mean = labels < 0, self.entries.mean
        if left.all():
            return labels + 1
        labels = labels.copy()
        labels[left] = labels[~left][nearest(mean[left], mean[~left])[0]]
        return without_gaps(labels)

    def _evidence(self, labels: Ints, levels: list[int]) -> Floats:
        shares, last = self.shares, len(self._resolutions) - 1
        sizes, members = np.bincount(labels, shares), np.bincount(labels)

        def match(half: Ints) -> tuple[Flags, Floats]:
            host = hosts(labels, half, shares)[0]
            return half == host[labels], totals(half, shares)[host]

        def support(finer: Ints, coarser: Ints) -> Floats:
            (in_one, one), (in_other, other) = match(finer), match(coarser)
            common = np.bincount(labels, shares * in_one * in_other)
            return common / np.maximum(sizes, np.maximum(one, other))

        def mean_support(level: int) -> Floats:
            finer, coarser = max(level - 1, 0), min(level + 1, last)
            pairs = [(self._halves[i], self._halves[i ^ 1]) for i in range(len(self._halves))]
            return np.mean([support(one[finer], other[coarser]) for one, other in pairs], axis=0)

        # Measured on data without groups: chance does best with few entries in few dimensions.
        thinness = np.minimum(np.bincount(labels, self.thinness) / members, 1)
        bulk = np.sqrt(members * sizes / shares.min())  # Between its entries and its rows.
        chance = np.minimum(0.15 + 0.75 * thinness + 3 / np.minimum(bulk, 3 * members), 1)
        evidence = np.max([mean_support(level) for level in levels], axis=0) - chance
        is_basin = self.are_basins(labels)
        return np.where(is_basin, np.maximum(evidence, _CERTAIN), evidence)

    def _coincide(self, labels: Ints, regions: Ints) -> Flags:
        host, held = hosts(labels, regions, self.shares)
        sizes = np.bincount(labels, self.shares), np.bincount(regions, self.shares)[host]
        return held > 0.95 * np.maximum(*sizes)

    @cached_property
    def _halves(self) -> list[list[Ints]]:
        """Each half's levels, with a label for every entry. Halves 2i and 2i + 1 make a deal."""

        count = len(self.entries)
        deals = max(_DEALS, min(_DEALT_IN_ALL // count, count // 16))

        def sweep(half: int) -> list[Ints]:
            kept = self._random(2, half // 2).permutation(count) % 2 == half % 2
            near, stand_in = among(self._wide, kept, -(-self._listed * 3 // 5))
            network = network_of(self.entries.n[kept], near).within(self.basins[kept])
            return [labels[stand_in] for labels in self._sweep(network, self._random(3, half))]

        return map_in_threads(sweep, range(2 * deals))

    def _sweep(self, network: Network, random: Generator) -> list[Ints]:
        """From the finest resolution down, each level starting from the one before."""
        levels: list[Ints] = []
        source = network.source
        for resolution in self._resolutions:
            labels = communities(network, resolution, random, levels[-1] if levels else None)
            levels.append(labels)
            if not network.weight[labels[source] != labels[network.target]].any():
                break  # Nothing is left to join.
        return levels + [labels] * (len(self._resolutions) - len(levels))

    def _random(self, *purpose: int) -> Generator:
        return np.random.default_rng([self.seed, *purpose])
