"""CHAMELEON's first phase: the nearest-neighbour graph, cut into many small parts."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from birchdb.arrays import Flags, Floats, Ints
from birchdb.methods.graph.modularity import Network, communities
from birchdb.methods.graph.valleys import basins
from birchdb.methods.interface import Entries
from birchdb.methods.shared.neighbours import nearest_neighbours

NEIGHBOURS = 10

_ONE_SIDED = 0.01  # What an edge counts for when only one end has the other as a neighbour.
_CUT_POWER = 3  # Makes a long cut through thin places cheaper than a short one through a cluster.
_COARSE = 8  # The search for small parts starts about this much too coarse.
_SEARCHED = 30
_WEAK = 0.4  # Of the mean closeness in a part.


class Graph(NamedTuple):
    """Every edge is listed from both ends, in order of `source`."""

    source: Ints
    target: Ints
    bulk: Floats  # How many edges between rows it stands for, in proportion.
    closeness: Floats
    mutual: Flags
    spacing: Floats  # Each entry's mean distance to its neighbours.
    region: Ints  # Valleys in the density lie between regions.


def neighbour_graph(entries: Entries) -> Graph:
    count = len(entries)
    wide = nearest_neighbours(entries.mean, min(_SEARCHED, count - 1))
    neighbours, distances = wide.first(NEIGHBOURS)
    region = basins(entries.n, wide, entries.mean.shape[1], NEIGHBOURS * entries.n.min())
    spacing = distances.mean(axis=1)
    ours, theirs = np.arange(count).repeat(neighbours.shape[1]), neighbours.ravel()
    keys = np.concatenate([ours * count + theirs, theirs * count + ours])
    order = np.argsort(keys)
    first = np.flatnonzero(np.diff(keys[order], prepend=-1))
    mutual = np.diff(first, append=len(keys)) == 2
    source, target = np.divmod(keys[order[first]], count)
    # The spacing is added so that no pair of near-duplicates outweighs its surroundings.
    length = distances.ravel()[order[first] % len(ours)] + (spacing[source] + spacing[target]) / 4
    length = np.maximum(length / (length.max() or 1), 1e-30)
    root = np.sqrt(entries.n / entries.n.max())
    rows = root[source] * root[target]
    return Graph(
        source,
        target,
        np.where(mutual, rows, _ONE_SIDED * rows),
        rows / length,
        mutual,
        spacing,
        region,
    )


def cut_into_parts(graph: Graph, largest: int, seed: int) -> Ints:
    """Each entry's part: connected, within one region, and of about `largest` entries or fewer."""
    count, random = len(graph.spacing), np.random.default_rng(seed)
    cost = graph.closeness**_CUT_POWER * graph.bulk
    # Without this, the densest places would have the smallest parts.
    degree = np.sqrt(np.bincount(graph.source, cost))
    cost /= degree[graph.source] * degree[graph.target]
    network = Network.of_edges(count, graph.source, graph.target, cost / cost.sum())
    network, resolution = network.within(graph.region), count / largest / _COARSE
    part = communities(network, resolution, random)
    while np.bincount(part).max() > largest:
        resolution *= 2
        part = communities(network, resolution, random)
    return _pieces(graph, part) if largest > 1 else part


def _pieces(graph: Graph, part: Ints) -> Ints:
    """Split the parts where only weak edges hold them together, as noise between clusters does."""
    count, own = len(part), part[graph.source]
    inside = own == part[graph.target]
    mutual = inside & graph.mutual
    sums = np.bincount(own, graph.closeness * mutual, count)
    usual = sums / np.maximum(np.bincount(own, mutual, count), 1)
    holds = mutual & (graph.closeness >= _WEAK * usual[own])
    # Each entry keeps its closest edge too. In high dimensions most have no mutual one.
    starts = np.searchsorted(graph.source, np.arange(count))
    closest = np.maximum.reduceat(graph.closeness * inside, starts)
    holds |= inside & (graph.closeness == closest[graph.source])
    links = sparse.csr_array(
        (holds[holds], (graph.source[holds], graph.target[holds])), (count, count)
    )
    return connected_components(links, directed=False)[1].astype(np.int64)
