"""ROCK (Guha, Rastogi and Shim): merge the groups of rows that share the most neighbours.

A row counts as its own neighbour, so a row of weight w acts like w equal rows.
"""

import numpy as np
from numpy.typing import NDArray

from birchdb.arrays import Flags, Floats, Ints
from birchdb.compiled.jit import kernel, subroutine
from birchdb.compiled.lanes import count_bits
from birchdb.compiled.threads import map_ranges
from birchdb.errors import InvalidValueError
from birchdb.methods.interface import Clustering, Request, SampledRows
from birchdb.methods.models.vote import SampleVote, are_baskets, as_itemsets
from birchdb.methods.registry import MAX_ROCK_ROWS
from birchdb.methods.rock.items import (
    Itemsets,
    Lookup,
    SampleIndex,
    Words,
    checked_weights,
    link_exponent,
    measure_similarity,
)
from birchdb.methods.shared.sizes import LIGHT_SHARE

_FEW_ROWS = 7.5  # The paper's smallest clusters have eight.
_WEIGHT_CLASSES = 256
_MOST_CUTS = 50  # How many of the last merges may be undone when k is not given.
_CHUNK_ROWS = 256

Links = NDArray[np.float32]


def cluster(sample: SampledRows, request: Request) -> Clustering:
    """The sample's clustered rows then vote on every other."""
    values, weights = sample
    rows, theta = values.tolist(), request.options["theta"]
    itemsets, least = as_itemsets(rows, {}), request.options.get("min_size")
    labels = rock(itemsets, weights, request.k, theta, by_degree=are_baskets(rows), min_size=least)
    is_outlier = labels < 0
    if is_outlier.all() and least:
        raise InvalidValueError(f"no group weighs min_size at theta={theta:g}; lower either")
    if is_outlier.all():
        raise InvalidValueError(f"no two rows are as similar as theta={theta:g}; lower it")
    kept = ~is_outlier
    vote = SampleVote(values[kept].tolist(), weights[kept], labels[kept], request.options)
    labels[is_outlier] = vote.label(values[is_outlier]).cluster_ids
    return Clustering(labels, is_outlier, vote)


def rock(
    sample: Itemsets,
    weights: Floats,
    k: int | None,
    theta: float,
    *,
    by_degree: bool = False,
    min_size: float | None = None,
) -> Ints:
    """Each row's cluster, the heaviest first, or -1 for a row without neighbours.

    More than k clusters remain when no links join them. Without k, merging stops where the
    links' modularity is greatest.

    A few rows are left out too, where a cluster for them would force two real groups together.
    A group under `min_size` always is.

    The paper expects links from the groups' sizes alone. Baskets of popular items have far more
    than that, and swallow the rest, so `by_degree` expects them from each group's own links.
    """
    exponent = 1 + 2 * max(link_exponent(theta), 1e-6)
    if len(sample) > MAX_ROCK_ROWS:
        raise InvalidValueError(
            f"rock takes a sample of up to {MAX_ROCK_ROWS:,} rows, not {len(sample):,}"
        )
    firsts, copy_of = _distinct(sample)
    weights = np.bincount(copy_of, checked_weights(sample, weights)).astype(np.float64)
    if not len(firsts) or (k is not None and not 1 <= k <= len(firsts)):
        raise InvalidValueError(
            f"cannot make {k or 'any'} clusters from {len(firsts)} distinct rows"
        )
    neighbors, word_weights, degrees = _neighbors(sample[firsts], weights, theta)
    linked = np.flatnonzero((degrees > 1) | ((degrees == 1) & (weights > 1)))
    labels = np.full(len(firsts), -1)
    if len(linked):
        sizes = weights[linked] / weights.max()
        neighbors = np.ascontiguousarray(neighbors[:, linked])
        merges, gains = _agglomerate(
            neighbors, word_weights / weights.max(), sizes, k, exponent, by_degree
        )
        merges, least = _merges_to_keep(merges, gains, weights[linked], k, min_size)
        groups = np.arange(len(linked))
        for kept, absorbed in merges[::-1].tolist():
            groups[absorbed] = groups[kept]
        totals = np.bincount(groups, weights[linked])
        ranks = np.argsort(np.argsort(-totals, kind="stable"))
        labels[linked] = np.where(totals >= least, ranks, -1)[groups]
    return labels[copy_of]


def _merges_to_keep(
    merges: Ints, gains: Floats, weights: Floats, k: int | None, min_size: float | None
) -> tuple[Ints, float]:
    """Those merges, and the least weight of a cluster after them."""
    if k is None:
        first = max(len(merges) - _MOST_CUTS, 0)
        return merges[: first + np.argmax(np.cumsum([0, *gains[first:]]))], min_size or 0
    least = min_size or min(_FEW_ROWS * float(np.median(weights)), LIGHT_SHARE * weights.sum() / k)
    sums, joins_real = weights.copy(), np.zeros(len(merges), bool)
    for step, (kept, absorbed) in enumerate(merges.tolist()):
        joins_real[step] = min(sums[kept], sums[absorbed]) >= least
        sums[kept], sums[absorbed] = sums[kept] + sums[absorbed], 0
    # A merge that lowers the modularity was made only to reach k.
    forced = np.flatnonzero(joins_real & ((gains < 0) | bool(min_size)))
    undone = forced[::-1][: max(k - int((sums >= least).sum()), 0)]
    return np.delete(merges, undone, axis=0), least if min_size or len(undone) else 0


def _distinct(sample: Itemsets) -> tuple[Ints, Ints]:
    """Where each different row first occurs, and which of those each row is."""
    numbers: dict[bytes, int] = {}
    rows = np.split(sample.items, sample.offsets[1:])[:-1]
    copy_of = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows], np.int64)
    return np.unique(copy_of, return_index=True)[1], copy_of


def _neighbors(rows: Itemsets, weights: Floats, theta: float) -> tuple[Words, Floats, Ints]:
    """Each row's neighbours as a column of bits, the weight of each word's bits, and how many.

    Rows of one weight share words, so that counting bits weighs the neighbours.
    """
    values, classes = np.unique(weights, return_inverse=True)
    if len(values) > _WEIGHT_CLASSES:
        logs = np.log(weights / values[0])
        steps = np.round(logs / logs.max() * (_WEIGHT_CLASSES - 1))
        classes = np.unique(steps, return_inverse=True)[1]
    members = np.bincount(classes)
    words = -(-members // 64)
    padding = np.cumsum(64 * words - members) - (64 * words - members)
    places = np.argsort(np.argsort(classes, kind="stable")) + padding[classes]

    index = SampleIndex(rows)
    ranks = index.ranks(rows.items)
    bits = np.zeros((len(rows), words.sum()), np.uint64)

    def work(start: int, stop: int) -> None:
        offsets, similarity = rows.offsets[start : stop + 1], np.empty(len(rows))
        _mark(offsets, ranks, index.lookup, float(theta), places, similarity, bits[start:stop])

    map_ranges(work, len(rows), _CHUNK_ROWS)
    degrees = np.bitwise_count(bits).sum(axis=1, dtype=np.int64)
    return bits.T, np.repeat(np.bincount(classes, weights) / members, words), degrees


def _agglomerate(
    neighbors: Words,
    word_weights: Floats,
    sizes: Floats,
    k: int | None,
    exponent: float,
    by_degree: bool,
) -> tuple[Ints, Floats]:
    """The merges, and what each did to modularity."""
    count = len(sizes)
    # The upper triangle: rows i <= j have their links at starts[i] + j.
    rows = np.arange(count)
    starts = rows * count - rows * (rows + 1) // 2
    links = np.zeros(count * (count + 1) // 2, np.float32)

    def work(start: int, stop: int) -> None:
        _count_links(neighbors, word_weights, sizes, starts, start, stop, links)

    map_ranges(work, count, _CHUNK_ROWS)
    merges, gains = np.empty((count, 2), np.int64), np.zeros(count)
    done = _merge(
        links,
        starts,
        sizes.copy(),
        sizes**exponent,
        exponent,
        by_degree,
        k or 1,
        np.full(count, np.inf),
        np.full(count, -1),
        np.ones(count, bool),
        merges,
        np.zeros(count),
        gains,
    )
    return merges[:done], gains[:done]


@kernel(_nrt=False)
def _mark(
    offsets: Ints,
    ranks: Ints,
    lookup: Lookup,
    theta: float,
    places: Ints,
    similarity: Floats,
    bits: Words,
) -> None:
    for row in range(len(bits)):
        measure_similarity(ranks[offsets[row] : offsets[row + 1]], lookup, similarity)
        for other in range(len(similarity)):
            if similarity[other] >= theta:
                bits[row, places[other] >> 6] |= np.uint64(1) << np.uint64(places[other] & 63)


@kernel(_nrt=False)
def _count_links(
    neighbors: Words,
    word_weights: Floats,
    sizes: Floats,
    starts: Ints,
    start: int,
    stop: int,
    links: Links,
) -> None:
    for row in range(start, stop):
        own = links[starts[row] + row : starts[row] + len(sizes)]
        for word in range(len(neighbors)):
            bits, weight, others = neighbors[word, row], word_weights[word], neighbors[word, row:]
            if bits:
                for place in range(len(own)):
                    own[place] += weight * count_bits(bits & others[place])
        for place in range(len(own)):
            own[place] *= sizes[row] * sizes[row + place]


@subroutine(_nrt=False)
def _place(starts: Ints, a: int, b: int) -> int:
    return starts[a] + b if a < b else starts[b] + a


@kernel(_nrt=False)
def _merge(
    links: Links,
    starts: Ints,
    sizes: Floats,
    powers: Floats,
    exponent: float,
    by_degree: bool,
    k: int,
    goodness: Floats,
    partners: Ints,
    alive: Flags,
    merges: Ints,
    degrees: Floats,
    gains: Floats,
) -> int:
    """Merge the best pair until k groups or no links are left. Returns the number of merges.

    A group whose partner is -1 has only an upper bound in `goodness`. It looks for its partner
    when that bound comes first. `gains` gets each merge's effect on modularity, unscaled.
    """
    count, done, total = len(sizes), 0, 0.0
    for a in range(count):
        for b in range(a, count):
            degrees[a] += links[starts[a] + b]
            degrees[b] += links[starts[a] + b] * (a != b)
        total += degrees[a]
    while count - done > k:
        a = 0
        for group in range(count):
            if goodness[group] > goodness[a]:
                a = group
        if goodness[a] <= 0:
            break
        b = partners[a]
        if b < 0:
            goodness[a] = 0
            for other in range(count):
                if alive[other] and other != a and links[_place(starts, a, other)] > 0:
                    expected = degrees[a] * degrees[other]
                    if not by_degree:
                        expected = (sizes[a] + sizes[other]) ** exponent - powers[a] - powers[other]
                    value = links[_place(starts, a, other)] / (expected if expected > 0 else 1e-99)
                    if value > goodness[a]:
                        goodness[a], partners[a] = value, other
            continue

        merges[done, 0], merges[done, 1] = a, b
        gains[done] = links[_place(starts, a, b)] - degrees[a] * degrees[b] / total
        degrees[a] += degrees[b]
        sizes[a] += sizes[b]
        powers[a] = sizes[a] ** exponent
        done += 1
        alive[b], goodness[b], goodness[a] = False, 0, np.inf
        for other in range(count):
            if alive[other]:
                shared = links[_place(starts, b, other)]
                if shared > 0 and other != a:
                    links[_place(starts, a, other)] += shared
                if partners[other] == a or partners[other] == b:
                    partners[other] = -1
    return done
