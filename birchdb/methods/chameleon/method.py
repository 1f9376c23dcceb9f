"""CHAMELEON (Karypis, Han and Kumar): cut a neighbour graph into parts, then merge alike parts.

As in Barton, Bruna and Kordik's Chameleon 2, parts are split into their connected pieces, and a
pair is judged against all the edges inside its two clusters, not against their bisections.
Besides, the parts are communities that cross no valley in the density, and a light group does not
count toward k, so that scraps of noise take no cluster.
"""

import heapq
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from birchdb.arrays import Flags, Floats, Ints
from birchdb.methods.chameleon.graph import Graph, cut_into_parts, neighbour_graph
from birchdb.methods.hierarchy.spanning import spanning_edges
from birchdb.methods.interface import Clustering, Entries, Request
from birchdb.methods.shared.canonical import canonical
from birchdb.methods.shared.choose_k import require_distinct
from birchdb.methods.shared.nearest import nearest
from birchdb.methods.shared.overlap import hosts
from birchdb.methods.shared.shapes import choose_k_by_gap, clustering_by_entries

_PART_SHARE = 0.025
_SMALL_PART = 10  # Fewer entries say too little about their own closeness.
_PARTS_PER_CLUSTER = 3
_CLUSTERS_ALLOWED_FOR = 50  # While k is not known.
_CLOSENESS_POWER = 4
_LIGHT_SHARE = 0.1  # Of a mean cluster's weight.
_LIGHT_SHARE_OF_ALL = 0.002  # The same, while k is not known.
_ACROSS = 0.1  # What a likeness counts for across a valley.
_BORNE_OUT = 1.25  # For the k that the valleys give too.
_NOISE_SPACINGS = 5


class _Merge(NamedTuple):
    heavy: int
    light: int
    weight: float  # Of the light side.
    similarity: float


def cluster(entries: Entries, request: Request) -> Clustering:
    distinct, place = canonical(entries)  # Equal entries would use up their neighbours.
    require_distinct(distinct, request.bounds[0])
    if len(distinct) == 1:
        return clustering_by_entries(entries, place, np.zeros(len(entries)))
    graph = neighbour_graph(distinct)
    labels, scores = _labels(distinct, graph, request)
    noise = _is_sparse(distinct, labels, graph.spacing)
    found = clustering_by_entries(entries, labels[place], graph.spacing[place] / 2, noise[place])
    return replace(found, k_scores=scores)


def _labels(entries: Entries, graph: Graph, request: Request) -> tuple[Ints, dict[int, float]]:
    count = len(entries)
    least, most = request.k_range or (request.k or 1, request.k or _CLUSTERS_ALLOWED_FOR)
    largest = min(max(_PART_SHARE * count, _SMALL_PART), count / (_PARTS_PER_CLUSTER * most))
    if request.k is None and request.k_range is None:
        largest = max(largest, _SMALL_PART)
    part = cut_into_parts(graph, max(int(largest), 1), request.seed)
    merges = _merge_parts(entries, graph, part)

    scores: dict[int, float] = {}
    k = request.k
    if k is None:
        floor = max(_LIGHT_SHARE_OF_ALL * entries.n.sum(), _SMALL_PART * entries.n.min())
        counted = _weighty(merges, floor, least)
        similarity = np.array([merges[step].similarity for step in counted])
        heights = np.maximum.accumulate(1 / np.maximum(similarity, 1e-300))
        _, scores = choose_k_by_gap(
            entries, heights, lambda k: _undo(merges, counted, k)[part] + 1, request.k_range
        )
        if (regions := int(graph.region.max()) + 1) in scores:
            scores[regions] *= _BORNE_OUT
        k = max(scores, key=scores.__getitem__)
    else:
        counted = _weighty(merges, _LIGHT_SHARE * entries.n.sum() / k, k)
    labels = _undo(merges, counted, k)[part]
    left = labels < 0
    if left.any():
        labels[left] = labels[~left][nearest(entries.mean[left], entries.mean[~left])[0]]
    return labels, scores


def _merge_parts(entries: Entries, graph: Graph, part: Ints) -> list[_Merge]:
    """Merge the most similar pair until no edge is left, and then the closest."""
    count = int(part.max()) + 1
    weight = np.bincount(part, entries.n).tolist()
    cells, cell_of = np.unique(part[graph.source] * count + part[graph.target], return_inverse=True)
    sums = np.bincount(cell_of, graph.bulk), np.bincount(cell_of, graph.bulk * graph.closeness)
    # For each pair of clusters, and each with itself: the edges' bulk and summed closeness.
    edges: list[dict[int, tuple[float, float]]] = [{} for _ in range(count)]
    for cell, bulk, closeness in zip(cells.tolist(), *(s.tolist() for s in sums), strict=True):
        edges[cell // count][cell % count] = bulk, closeness
    region = hosts(part, graph.region, entries.n)[0].tolist()
    changed = [0] * count
    merged_into = np.arange(count)
    merges: list[_Merge] = []
    offers: list[tuple[float, int, int, int]] = []

    def offer_best_partner(a: int) -> None:
        own = edges[a].get(a)
        choices = [
            (-_similarity(e, own, edges[b].get(b)) * (1 if region[a] == region[b] else _ACROSS), b)
            for b, e in edges[a].items()
            if b != a
        ]
        if choices:
            negated, b = min(choices)
            heapq.heappush(offers, (negated, a, b, len(merges)))

    def merge(a: int, b: int, similarity: float) -> int:
        a, b = (a, b) if weight[a] >= weight[b] else (b, a)
        merges.append(_Merge(a, b, weight[b], similarity))
        weight[a] += weight[b]
        changed[a] = changed[b] = len(merges)
        merged_into[merged_into == b] = a
        for other, (bulk, closeness) in edges[b].items():
            if other == a:  # Inner edges are listed from both ends.
                bulk, closeness = 2 * bulk, 2 * closeness
            if other != b:
                del edges[other][b]
            other = a if other == b else other
            before = edges[a].get(other, (0.0, 0.0))
            edges[a][other] = edges[other][a] = before[0] + bulk, before[1] + closeness
        return a

    for a in range(count):
        offer_best_partner(a)
    while offers:
        negated, a, b, made = heapq.heappop(offers)
        if changed[a] <= made:
            offer_best_partner(merge(a, b, -negated) if changed[b] <= made else a)
    if len(merges) < count - 1:
        bridges = merged_into[part[spanning_edges(entries.mean)[0]]]
        for bridge in bridges[bridges[:, 0] != bridges[:, 1]]:
            a, b = merged_into[bridge].tolist()
            if a != b:
                merge(a, b, 0.0)
    return merges


def _similarity(
    between: tuple[float, float], one: tuple[float, float] | None, other: tuple[float, float] | None
) -> float:
    """Relative interconnectivity times a power of relative closeness."""
    bulk, closeness = between
    if one is None or other is None:  # A lone entry first joins whatever is closest.
        return 1e100 * closeness
    usual = math.sqrt(one[1] / one[0] * other[1] / other[0])
    return bulk / min(one[0], other[0]) * (closeness / bulk / usual) ** _CLOSENESS_POWER


def _weighty(merges: list[_Merge], floor: float, k: int) -> Ints:
    """The merges whose light side weighs at least `floor`, which gives way to allow k clusters."""
    weights = np.array([merge.weight for merge in merges])
    if k > 1:
        floor = min(floor, np.sort(weights)[1 - k])
    return np.flatnonzero(weights >= floor)


def _undo(merges: list[_Merge], counted: Ints, k: int) -> Ints:
    """Each part's cluster without the last k - 1 counted merges; -1 if it lay between clusters."""
    undone = set(counted[len(counted) - k + 1 :].tolist())
    divided_from = [len(merges)] * (len(merges) + 1)
    for step, (heavy, light, _, _) in enumerate(merges):
        since = step if step in undone else divided_from[light]
        divided_from[heavy] = min(divided_from[heavy], since)
    labels, made = np.zeros(len(merges) + 1, np.int64), 0
    for step in reversed(range(len(merges))):
        heavy, light = merges[step][:2]
        if step in undone:
            made += 1
            labels[light] = made
        else:
            labels[light] = -1 if divided_from[heavy] < step else labels[heavy]
    return labels


def _is_sparse(entries: Entries, labels: Ints, spacing: Floats) -> Flags:
    """Entries whose rows lie much farther apart than is usual in their cluster."""
    apart = spacing / entries.n ** (1 / max(entries.mean.shape[1], 2))
    usual = np.bincount(labels, entries.n * np.sqrt(apart)) / np.bincount(labels, entries.n)
    return apart > _NOISE_SPACINGS * usual[labels] ** 2
