"""Communities of high modularity, at a given resolution.

This is Waltman and van Eck's smart local moving, with the queue of the Leiden algorithm (Traag,
Waltman and van Eck). Nodes move between communities; each community is cut into pieces; and the
pieces are the nodes of the next round, so that a whole piece can still change sides.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from birchdb.arrays import Flags, Floats, Ints
from birchdb.compiled.jit import kernel
from birchdb.methods.shared.overlap import totals, without_gaps


class Network(NamedTuple):
    """Weighted edges, each listed from both ends. Node i has `starts[i]:starts[i + 1]`."""

    starts: Ints
    target: Ints
    weight: Floats
    volume: Floats  # Each node's share of all the weight, with that of the edges inside it.

    @classmethod
    def of_edges(cls, count: int, source: Ints, target: Ints, weight: Floats) -> "Network":
        """An edge that is given twice has the sum of its weights."""
        order = np.argsort(source.astype(np.min_scalar_type(count)), kind="stable")
        starts = np.append(0, np.cumsum(np.bincount(source, minlength=count)))
        volume = totals(source, weight, count)
        return cls(starts, target[order], weight[order], volume).contracted(np.arange(count))

    def within(self, labels: Ints) -> "Network":
        """Without the edges between different labels."""
        return self._replace(weight=self.weight * (labels[self.source] == labels[self.target]))

    @property
    def source(self) -> Ints:
        return np.arange(len(self.volume)).repeat(np.diff(self.starts))

    def contracted(self, labels: Ints) -> "Network":
        """One node for each label. The labels have no gaps."""
        volume = totals(labels, self.volume)
        starts = np.zeros(len(volume) + 1, np.int64)
        target, weight = np.empty_like(self.target), np.empty_like(self.weight)
        order, place = np.argsort(labels, kind="stable"), np.full(len(volume), -1)
        _contract(*self[:3], labels, order, place, starts, target, weight)
        return Network(starts, target[: starts[-1]], weight[: starts[-1]], volume)


def communities(
    network: Network, resolution: float, random: Generator, start: Ints | None = None
) -> Ints:
    """Each node's community, numbered without gaps. The search begins at the labels `start`."""
    node = np.arange(len(network.volume))
    labels = node if start is None else start
    while True:
        alone = np.arange(len(labels))
        labels = moved(network, resolution, random, labels)
        if labels.max() == alone[-1]:
            return labels[node]
        pieces = moved(network, resolution, random, alone, within=labels)
        if pieces.max() == alone[-1]:
            pieces = labels
        network, node = network.contracted(pieces), pieces[node]
        coarse = np.empty(len(network.volume), np.int64)
        coarse[pieces] = labels
        labels = coarse


def moved(
    network: Network, resolution: float, random: Generator, labels: Ints, within: Ints | None = None
) -> Ints:
    """The labels once no node gains by joining a neighbour in its own part of `within`."""
    count = len(labels)
    labels = labels.copy()
    _move(
        *network,
        resolution,
        np.zeros(count, np.int64) if within is None else within,
        labels,
        totals(labels, network.volume, count),
        random.permutation(count),
        np.ones(count, bool),
        np.zeros(count),
    )
    return without_gaps(labels)


@kernel(_nrt=False)
def _move(
    starts: Ints,
    target: Ints,
    weight: Floats,
    volume: Floats,
    resolution: float,
    within: Ints,
    labels: Ints,
    totals: Floats,
    queue: Ints,
    queued: Flags,
    pull: Floats,
) -> None:
    count = len(labels)
    head, waiting = 0, count
    while waiting:
        node = queue[head]
        head = head + 1 if head + 1 < count else 0
        waiting -= 1
        queued[node] = False
        first, last = np.uint64(starts[node]), np.uint64(starts[node + 1])
        own, part, price = labels[node], within[node], resolution * volume[node]
        for edge in range(first, last):
            other = np.uint64(target[edge])
            pull[np.uint64(labels[other])] += weight[edge] * (within[other] == part)
        # The margin stops rounding from passing a node back and forth.
        best, most = own, pull[own] - price * (totals[own] - volume[node]) + 1e-9 * volume[node]
        for edge in range(first, last):
            label = np.uint64(labels[np.uint64(target[edge])])
            gain = pull[label] - price * totals[label]
            if gain > most and pull[label] > 0:
                best, most = np.int64(label), gain
            pull[label] = 0
        if best != own:
            labels[node] = best
            totals[own] -= volume[node]
            totals[best] += volume[node]
            for edge in range(first, last):
                other = np.uint64(target[edge])
                if not queued[other] and labels[other] != best and within[other] == part:
                    tail = head + waiting
                    queue[tail if tail < count else tail - count] = other
                    queued[other] = True
                    waiting += 1


@kernel(_nrt=False)
def _contract(
    starts: Ints,
    target: Ints,
    weight: Floats,
    labels: Ints,
    order: Ints,
    place: Ints,
    new_starts: Ints,
    new_target: Ints,
    new_weight: Floats,
) -> None:
    filled = 0
    for node in order:
        own = labels[node]
        for edge in range(starts[node], starts[node + 1]):
            other = labels[target[edge]]
            if other != own:
                if place[other] < new_starts[own]:
                    place[other], new_target[filled], new_weight[filled] = filled, other, 0.0
                    filled += 1
                new_weight[place[other]] += weight[edge]
        new_starts[own + 1] = filled
