"""CHAMELEON's first phase: the nearest-neighbour graph, cut into many small parts."""

from typing import NamedTuple

import numpy as np
import pymetis
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from birchdb.arrays import Flags, Floats, Ints
from birchdb.methods.interface import Entries
from birchdb.methods.shared.neighbours import nearest_neighbours

NEIGHBOURS = 10

_ONE_SIDED = 0.01  # What an edge counts for when only one end has the other as a neighbour.
_IMBALANCE = 500  # In METIS's thousandths: either side of a cut may take up to three quarters.
_CUT_POWER = 3  # Makes a long cut through thin places cheaper than a short one through a cluster.
_GREATEST_COST = 10**9
_WEAK = 0.4  # Of the mean closeness in a part.


class Graph(NamedTuple):
    """Every edge is listed from both ends, in order of `source`."""

    source: Ints
    target: Ints
    bulk: Floats  # How many edges between rows it stands for, in proportion.
    closeness: Floats
    mutual: Flags
    spacing: Floats  # Each entry's mean distance to its neighbours.


def neighbour_graph(entries: Entries) -> Graph:
    count = len(entries)
    neighbours, distances = nearest_neighbours(entries.mean, min(NEIGHBOURS, count - 1))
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
        source, target, np.where(mutual, rows, _ONE_SIDED * rows), rows / length, mutual, spacing
    )


def cut_into_parts(graph: Graph, largest: int, seed: int) -> Ints:
    """Each entry's part: connected, and of at most `largest` entries."""
    count = len(graph.spacing)
    part, local = np.zeros(count, np.int64), np.empty(count, np.int64)
    cost = graph.closeness**_CUT_POWER * graph.bulk
    pending = [(np.arange(count), np.arange(len(cost)))]
    while pending:
        members, edges = pending.pop()
        if len(members) <= largest:
            part[members] = members[0]
            continue
        local[members] = np.arange(len(members))
        source, target = local[graph.source[edges]], local[graph.target[edges]]
        side = _bisect(len(members), source, target, cost[edges], seed)
        ends = side[source] + side[target]
        pending += [(members[side == half], edges[ends == 2 * half]) for half in (0, 1)]
    return _pieces(graph, part)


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


def _bisect(count: int, source: Ints, target: Ints, cost: Floats, seed: int) -> Ints:
    if count > 3 and len(cost):
        starts = np.searchsorted(source, np.arange(count + 1))
        # METIS adds up whole numbers, in 32 bits on some platforms.
        whole = 1 + (cost * (_GREATEST_COST / cost.sum())).astype(np.int64)
        options = pymetis.Options(ufactor=_IMBALANCE, seed=seed % 2**31)
        adjacency = pymetis.CSRAdjacency(starts, target)
        side = np.asarray(pymetis.part_graph(2, adjacency, eweights=whole, options=options)[1])
        if side.any() and not side.all():
            return side
    return np.arange(count) * 2 // count
