"""Merges in SciPy's linkage format, and cuts through them."""

from dataclasses import replace

import numpy as np

from birchdb.arrays import Flags, Floats, Ints
from birchdb.compiled.jit import kernel
from birchdb.errors import CorruptionError
from birchdb.limits import MAX_CLUSTERS
from birchdb.methods.interface import Clustering, Entries, Request
from birchdb.methods.registry import check_cluster_count, find_method
from birchdb.methods.shared.choose_k import choose_k, require_distinct
from birchdb.methods.shared.disjoint_sets import find_root
from birchdb.methods.shared.inliers import outliers_for
from birchdb.methods.shared.nearest import nearest
from birchdb.methods.shared.shapes import choose_k_by_gap, clustering_by_entries, far_out
from birchdb.methods.shared.strays import without_strays

_SCRAP_SHARE = 0.002  # Of the weight.


def linkage_matrix(pairs: Ints, heights: Floats) -> Floats:
    """SciPy's form of the merges, each given by any one entry from either side."""
    linkage = np.empty((len(heights), 4))
    linkage[:, 2] = heights
    _number_merges(pairs, np.arange(2 * len(heights) + 1), linkage)
    return linkage


@kernel(_nrt=False)
def _number_merges(pairs: Ints, parent: Ints, linkage: Floats) -> None:
    count = len(linkage) + 1
    for step in range(count - 1):
        a, b = find_root(parent, pairs[step, 0]), find_root(parent, pairs[step, 1])
        parent[a] = parent[b] = count + step
        size = 1.0 if a < count else linkage[a - count, 3]
        size += 1.0 if b < count else linkage[b - count, 3]
        linkage[step, 0], linkage[step, 1], linkage[step, 3] = min(a, b), max(a, b), size


def cut(method_name: str, entries: Entries, linkage: Floats, request: Request) -> Clustering:
    """The clusters at the request's k or distance, or at the best k."""
    find_method(method_name).validate(request.k, request.distance_threshold, request.k_range)
    find_method(method_name).require_finer_entries(entries, request.distance_threshold)
    count = len(entries)
    linkage = np.array(linkage, np.float64, order="C").reshape(-1, 4)
    joined_at = np.full(2 * count - 1, -1.0)
    if len(linkage) != count - 1 or not _read_merges(linkage, joined_at):
        raise CorruptionError(
            f"the stored merges are not a hierarchy of {count} entries; cluster the tree again"
        )
    spacing = joined_at[:count]
    if method_name == "ward":  # Its heights grow with the weights.
        spacing = spacing / np.sqrt(entries.n)

    def solve(aside: Flags, request: Request) -> Clustering:
        least = request.options.get("min_size") or 0
        k, scores = _place_of_cut(method_name, entries, linkage, request, aside)
        if request.k is not None and (least or aside.any()):
            k = _cut_with_groups(linkage, entries.n * ~aside, least, k)
        labels = labels_at(linkage, k)
        sizes = np.bincount(labels, entries.n * ~aside)
        aside = aside | ((sizes < min(least, sizes.max())) | (sizes == 0))[labels]
        if aside.any():
            labels[~aside] = np.unique(labels[~aside], return_inverse=True)[1]
            labels[aside] = labels[~aside][nearest(entries.mean[aside], entries.mean[~aside])[0]]
        is_outlier = aside.copy()
        is_outlier[~aside] = far_out(entries[~aside], labels[~aside])
        clustering = clustering_by_entries(entries, labels, spacing, is_outlier)
        return replace(clustering, linkage=linkage, k_scores=scores)

    return without_strays(solve, entries, request)


def _place_of_cut(
    method_name: str, entries: Entries, linkage: Floats, request: Request, aside: Flags
) -> tuple[int, dict[int, float]]:
    # Centroid linkage can merge below an earlier merge; the cut goes by the highest so far.
    heights = np.maximum.accumulate(linkage[:, 2])
    if request.k is not None:
        require_distinct(entries, request.k)
        return request.k, {}
    if request.distance_threshold is not None:
        k = len(entries) - int(np.searchsorted(heights, request.distance_threshold, "right"))
        check_cluster_count(k, request.distance_threshold)
        return k, {}
    if method_name == "single":
        return choose_k_by_gap(entries, heights, lambda k: labels_at(linkage, k), request.k_range)
    return _choose_k(entries, linkage, request, ~(aside | outliers_for(entries, request)))


def _cut_with_groups(linkage: Floats, weights: Floats, least: float, groups: int) -> int:
    """The highest cut with so many groups that weigh `least`, or else with the most."""
    sums, children = weights.tolist(), linkage[:, :2].astype(np.int64)
    for a, b in children.tolist():
        sums.append(sums[a] + sums[b])
    counts = (np.array(sums) >= max(least, np.finfo(float).tiny)).astype(np.int64)
    gains = counts[children].sum(axis=1) - counts[len(weights) :]
    return 1 + int(np.minimum(np.cumsum([counts[-1], *gains[::-1]]), groups).argmax())


def _choose_k(
    entries: Entries, linkage: Floats, request: Request, kept: Flags
) -> tuple[int, dict[int, float]]:
    """Outliers are not scored, or a few far rows against all the others would always win."""
    inliers = entries[kept]
    if request.k_range:
        return choose_k(inliers, lambda k: labels_at(linkage, k)[kept], request.k_range)
    cuts = weighty_cuts(linkage, entries.n * kept)
    best, scores = choose_k(inliers, lambda groups: labels_at(linkage, cuts[groups])[kept], None)
    by_cut = {cuts[groups]: scores[groups] for groups in sorted(scores, key=scores.__getitem__)}
    return cuts[best], dict(sorted(by_cut.items()))


def weighty_cuts(linkage: Floats, weights: Floats) -> list[int]:
    """At each index, the least k that gives that many groups, not counting scraps of noise."""
    sums, lighter = weights.tolist(), []
    for a, b in linkage[:, :2].astype(np.int64).tolist():
        sums.append(sums[a] + sums[b])
        lighter.append(min(sums[a], sums[b]))
    weighty = (np.array(lighter) >= _SCRAP_SHARE * sums[-1]) & (linkage[:, 2] > 0)
    cuts = [1, 1, *(2 + np.flatnonzero(weighty[::-1][: MAX_CLUSTERS - 1])).tolist()]
    return cuts + cuts[-1:] * (len(sums) - len(cuts) + 1)


@kernel(_nrt=False)
def _read_merges(linkage: Floats, joined_at: Floats) -> bool:
    """Note the height at which each node joins another; false unless the merges form a tree."""
    count = len(linkage) + 1
    for step in range(count - 1):
        for side in range(2):
            node, height = linkage[step, side], linkage[step, 2]
            if not (0 <= node < count + step and height >= 0) or joined_at[int(node)] >= 0:
                return False
            joined_at[int(node)] = height
    if count == 1:
        joined_at[0] = 0
    return True


def labels_at(linkage: Floats, k: int) -> Ints:
    """Each entry's cluster once the last k - 1 merges are undone."""
    count = len(linkage) + 1
    labels = np.zeros(2 * count - 1, np.int64)
    _hand_down_labels(linkage, k, labels)
    return labels[:count]


@kernel(_nrt=False)
def _hand_down_labels(linkage: Floats, k: int, labels: Ints) -> None:
    count = len(linkage) + 1
    for undone in range(1, count):
        step = count - 1 - undone
        label = labels[count + step]
        labels[int(linkage[step, 0])] = label
        labels[int(linkage[step, 1])] = undone if undone < k else label
