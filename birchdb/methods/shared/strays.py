"""Keeping light groups from taking the clusters of real segments, whatever the method.

A method answers first. If it gave a cluster to a light, far group, or put one into a real
cluster, that group is set aside and the method answers again.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from birchdb.arrays import Flags, Floats, Ints
from birchdb.errors import InvalidValueError
from birchdb.methods.interface import Clustering, Entries, Request
from birchdb.methods.shared.choose_k import count_distinct
from birchdb.methods.shared.nearest import nearest
from birchdb.methods.shared.quality import silhouette
from birchdb.methods.shared.row_limits import fences
from birchdb.methods.shared.sizes import few_rows, light_weight
from birchdb.methods.shared.sums import merge_entries

# Given the entries that are set aside, a clustering of all, in which those are outliers.
Solver = Callable[[Flags, Request], Clustering]

_ROUNDS = 8
_MOST_ASIDE = 0.15  # Of the weight. More than this is data, however it lies.
_FAR, _VERY_FAR = 1.5, 5  # In fences of the nearest real cluster.
_TIGHT = 4  # Of its own radii.
_REMOTE = 3
_AROUND = 2
_ELBOW = 3
_ROUNDING = 1e-9


def without_strays(solve: Solver, entries: Entries, request: Request) -> Clustering:
    aside = np.zeros(len(entries), bool)
    clustering = solve(aside, request)
    if least := request.options.get("min_size"):
        return _with_least_size(solve, entries, request, clustering, least)
    if request.distance_threshold is not None:
        return clustering
    first, may_stay = clustering, True
    remote = _remote(entries, int(first.labels.max()) + 1)
    for _ in range(_ROUNDS):
        strays, must_go = _strays(entries, clustering, request)
        # Remote rows that were given to a real cluster would drag it, and pass for its own.
        is_mixed = np.bincount(clustering.labels, ~remote & ~clustering.is_outlier) > 0
        if (joined := remote & ~clustering.is_outlier & is_mixed[clustering.labels]).any():
            strays, must_go = strays | joined, True
        if not strays.any() or not _can_spare(entries, aside | strays, request):
            break
        aside, may_stay = aside | strays, may_stay and not must_go
        clustering = solve(aside, request)
    if aside.any() and may_stay and _had_spare_clusters(entries, aside, first, clustering):
        return first
    return clustering


def cluster(
    run: Callable[[Entries, Request], Clustering], entries: Entries, request: Request
) -> Clustering:
    """Run a method that need not see what is set aside."""

    def solve(aside: Flags, request: Request) -> Clustering:
        if not aside.any():
            return run(entries, request)
        request = replace(request, earlier=request.earlier and request.earlier.of(~aside))
        found, width = run(entries[~aside], request), entries.mean.shape[1]
        ids = np.arange(found.labels.max() + 1)
        model = found.model.as_model(ids, np.zeros(width), np.ones(width))
        labels, is_outlier = np.empty(len(entries), np.int64), aside.copy()
        labels[~aside], is_outlier[~aside] = found.labels, found.is_outlier
        labels[aside] = model.label(entries.mean[aside]).cluster_ids
        return replace(found, labels=labels, is_outlier=is_outlier)

    return without_strays(solve, entries, request)


def _sizes(entries: Entries, clustering: Clustering) -> Floats:
    return np.bincount(clustering.labels, entries.n * ~clustering.is_outlier).astype(np.float64)


def _can_spare(entries: Entries, aside: Flags, request: Request) -> bool:
    least = request.k or (request.k_range or [1])[0]
    is_little = entries.n[aside].sum() <= _MOST_ASIDE * entries.n.sum()
    return bool(is_little and count_distinct(entries[~aside], least) == least)


def _remote(entries: Entries, k: int) -> Flags:
    """A light part that lies several times as far from the middle as anything else does."""
    sample = np.sort(entries.mean[:: -(-len(entries) // 101)], axis=0)
    offsets = entries.mean - sample[len(sample) // 2]
    squared = np.einsum("ij,ij->i", offsets, offsets) + entries.ssd / entries.n
    order = np.argsort(-squared)
    falling, light = squared[order], light_weight(entries, k, is_fixed=True)
    is_gap = (falling[:-1] > _REMOTE**2 * falling[1:]) & (falling[1:] > 0)
    gaps = np.flatnonzero(is_gap & (np.cumsum(entries.n[order])[:-1] <= light))
    return squared >= (falling[gaps[-1]] if len(gaps) else np.inf)


def _strays(entries: Entries, clustering: Clustering, request: Request) -> tuple[Flags, bool]:
    """The members of light clusters that stand far from the real ones, and whether they must go.

    They must where they are a few rows, or would end one of the last run's clusters.
    """
    sizes = _sizes(entries, clustering)
    k, kept = len(sizes), ~clustering.is_outlier
    few, light_limit = few_rows(entries, k), light_weight(entries, k, request.k is not None)
    light, is_small = sizes <= light_limit, sizes <= light_weight(entries, k, is_fixed=True)
    if not is_small.any():
        return np.zeros(len(entries), bool), False
    inliers, labels = entries[kept], clustering.labels[kept]
    clusters = merge_entries(inliers, labels, k)
    radii = np.sqrt(clusters.ssd / clusters.n)
    limits = fences(inliers, inliers.mean - clusters.mean[labels], labels)
    itself = np.where(light, -1, np.cumsum(~light) - 1)
    hosts, gaps = nearest(clusters.mean, clusters.mean[~light], skip=itself)
    reach = limits[~light][hosts]
    # Rows that lie far out on all sides of a real cluster have only that in common.
    is_scatter = is_small & (radii > _FAR * reach) & (radii > _AROUND * gaps)
    # The end of a long tail is as wide as it is far.
    light &= (gaps > _VERY_FAR * reach) | ((gaps > _FAR * reach) & (gaps > _TIGHT * radii))
    # Where real clusters are slices of one cloud, far means outside that cloud.
    is_real = sizes > light_limit
    real, bulk = clusters.mean[is_real], inliers[is_real[labels]]
    is_slice = nearest(real, real, skip=np.arange(len(real)))[1][hosts] < _FAR * reach
    middle = np.average(real, axis=0, weights=sizes[is_real])
    cloud = fences(bulk, bulk.mean - middle, np.zeros(len(bulk), np.int64))
    light &= ~is_slice | (np.linalg.norm(clusters.mean - middle, axis=1) > cloud)
    must_go = request.k is None or bool((sizes[light] <= few).any())
    if (warm := request.warm_centers) is not None and len(warm):
        is_known = nearest(clusters.mean, warm)[1] < gaps / 4
        light &= ~is_known | (sizes <= few)
        must_go = must_go or len(np.unique(nearest(inliers.mean, warm)[0])) >= k
    return (light | is_scatter)[clustering.labels] & kept, must_go or bool(is_scatter.any())


def _had_spare_clusters(
    entries: Entries, aside: Flags, first: Clustering, last: Clustering
) -> bool:
    """Whether the rest is clearly whole in the first answer, so that the last only cuts it up."""
    kept = ~(aside | last.is_outlier)
    rest = entries[kept]
    coarse, fine = (_renumbered(each.labels[kept]) for each in (first, last))
    few, many = (merge_entries(rest, labels, labels.max() + 1) for labels in (coarse, fine))
    if len(few) == 1:
        return silhouette(rest, fine)[0] < 0.7  # The most that one group gives, on a line.
    partners, gaps = nearest(few.mean, few.mean, skip=np.arange(len(few)))
    cheapest_merge = (gaps**2 / (1 / few.n + 1 / few.n[partners])).min()
    gain = (few.ssd.sum() - many.ssd.sum()) / max(len(many) - len(few), 1)
    return cheapest_merge > _ELBOW * gain and silhouette(rest, coarse) > silhouette(rest, fine)


def _renumbered(labels: Ints) -> Ints:
    return np.unique(labels, return_inverse=True)[1]


def _with_least_size(
    solve: Solver, entries: Entries, request: Request, clustering: Clustering, least: float
) -> Clustering:
    """Light clusters are set aside while that is little; after that, fewer are asked for."""
    aside, asked, rounds = np.zeros(len(entries), bool), request.k, 0
    while (light := _sizes(entries, clustering) < least * (1 - _ROUNDING)).any():
        more, rounds = aside | light[clustering.labels], rounds + 1
        if request.distance_threshold is not None and not more.all():
            aside = more
        elif request.distance_threshold is not None or len(light) == 1:
            raise InvalidValueError(f"no group weighs min_size, which is {least:,.6g}; lower it")
        elif rounds <= _ROUNDS and _can_spare(entries, more, request):
            aside = more
        else:
            k = max(len(light) - (int(light.sum()) + 1) // 2, 1)
            request = replace(request, k=k, k_range=None)
            aside &= entries.n[aside].sum() < least and k > 1
        clustering = solve(aside, request)
    if asked and asked > len(light):
        message = f"made {len(light)} clusters, not {asked}, so that each weighs min_size"
        logging.getLogger("birchdb").warning(message)
    return clustering
