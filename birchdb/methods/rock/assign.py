"""Labels for rows of items, from a clustered sample: by ROCK's rule or by a vote of the nearest."""

import numpy as np

from birchdb.arrays import Flags, Floats, Ints
from birchdb.compiled.jit import kernel, subroutine
from birchdb.compiled.threads import map_ranges
from birchdb.errors import InvalidValueError
from birchdb.methods.rock.items import (
    Itemsets,
    Lookup,
    SampleIndex,
    checked_weights,
    link_exponent,
    measure_similarity,
)

_CHUNK_ROWS = 512


def assign(
    rows: Itemsets,
    sample: Itemsets,
    weights: Floats,
    labels: Ints,
    theta: float,
    rule: str = "rock",
    neighbors: int = 5,
) -> tuple[Ints, Floats, Flags]:
    """Each row's cluster, 1 - Jaccard to the nearest member of it, and whether it is an outlier.

    An outlier has no neighbour among the clustered rows. ROCK's rule then gives it the cluster of
    the most similar one. Labels may be any numbers from 0; sample rows labelled -1 are ignored.
    """
    exponent, weights = link_exponent(theta), checked_weights(sample, weights)
    if rule not in ("rock", "knn"):
        raise InvalidValueError(f"rows are assigned by 'rock' or 'knn', not {rule!r}")
    if neighbors < 1:
        raise InvalidValueError(f"neighbors must be at least 1, not {neighbors}")
    if len(labels) != len(sample):
        raise InvalidValueError("each row of the sample needs a label")
    order = np.argsort(labels, kind="stable")[np.count_nonzero(labels < 0) :]
    if not len(order):
        raise InvalidValueError(f"no sampled row has a neighbour at theta {theta}; try a lower one")
    ids, firsts, clusters = np.unique(labels[order], return_index=True, return_inverse=True)
    index, weights = SampleIndex(sample[order]), weights[order]
    bounds = np.append(firsts, len(order))
    expected = (np.add.reduceat(weights, firsts) + 1) ** exponent
    voters = min(neighbors, len(order)) if rule == "knn" else 0
    chosen, distance = np.empty(len(rows), np.int64), np.empty(len(rows))
    is_outlier = np.empty(len(rows), bool)

    def work(start: int, stop: int) -> None:
        offsets = rows.offsets[start : stop + 1].astype(np.int64)
        similarity, nearest = np.empty(len(order)), np.empty(len(ids))
        _assign(
            offsets - offsets[0],
            index.ranks(rows.items[offsets[0] : offsets[-1]]),
            index.lookup,
            weights,
            clusters,
            bounds,
            expected,
            float(theta),
            float(neighbors),
            (similarity, nearest, np.empty(len(ids))),
            (similarity.view(np.int64), nearest.view(np.int64), np.empty(voters, np.int64)),
            chosen[start:stop],
            distance[start:stop],
            is_outlier[start:stop],
        )

    map_ranges(work, len(rows), _CHUNK_ROWS)
    return ids[chosen], distance, is_outlier


@kernel(_nrt=False)
def _assign(
    offsets: Ints,
    ranks: Ints,
    lookup: Lookup,
    weights: Floats,
    clusters: Ints,
    bounds: Ints,
    expected: Floats,
    theta: float,
    votes: float,
    floats: tuple[Floats, Floats, Floats],
    integers: tuple[Ints, Ints, Ints],
    chosen: Ints,
    distance: Floats,
    is_outlier: Flags,
) -> None:
    similarity, nearest, scores = floats
    # Read as integers, similarities keep their order, and a loop for the greatest vectorises.
    similarity_bits, nearest_bits, voters = integers
    for row in range(len(chosen)):
        measure_similarity(ranks[offsets[row] : offsets[row + 1]], lookup, similarity)
        is_outlier[row] = True
        for cluster in range(len(scores)):
            first, last = np.uint64(bounds[cluster]), np.uint64(bounds[cluster + 1])
            greatest = 0
            for member in range(first, last):
                bits = similarity_bits[member]
                greatest = bits if bits > greatest else greatest
            nearest_bits[cluster], scores[cluster] = greatest, 0
            if nearest[cluster] >= theta:
                is_outlier[row] = False
                if not len(voters):
                    for member in range(first, last):
                        if similarity[member] >= theta:
                            scores[cluster] += weights[member]
                    scores[cluster] /= expected[cluster]
        if len(voters):
            _vote(similarity, weights, clusters, votes, voters, scores)
        best = 0
        for cluster in range(len(scores)):
            tied = scores[cluster] == scores[best] and nearest[cluster] > nearest[best]
            if tied or scores[cluster] > scores[best]:
                best = cluster
        chosen[row], distance[row] = best, 1 - nearest[best]


@subroutine(_nrt=False)
def _vote(
    similarity: Floats, weights: Floats, clusters: Ints, votes: float, voters: Ints, scores: Floats
) -> None:
    """Share the votes among the most similar rows: each takes up to its weight."""
    found, bar = 0, 0.0
    for member in range(len(similarity)):
        if similarity[member] > bar:
            found += found < len(voters)
            place = found - 1
            while place and similarity[voters[place - 1]] < similarity[member]:
                voters[place] = voters[place - 1]
                place -= 1
            voters[place] = member
            if found == len(voters):
                bar = similarity[voters[found - 1]]
    for member in voters[:found]:
        cast = weights[member] if weights[member] < votes else votes
        scores[clusters[member]] += cast
        votes -= cast
