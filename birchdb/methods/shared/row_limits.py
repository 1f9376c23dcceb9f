"""How far from its prototype a row may lie before it is flagged as an outlier.

The fences come from quantiles of the rows' distances, so no few rows decide them, and they are
close where distances hardly vary, as in high dimensions.
"""

from __future__ import annotations

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.methods.interface import Entries
from birchdb.methods.shared.nearest import nearest, search
from birchdb.methods.shared.sizes import row_weight
from birchdb.methods.shared.sums import merge_entries

_STEPS = 3.5  # From the median to the ninth decile. Four deviations on a line, 4.6 in a plane.
_MARGIN = 1.01  # For rows that all lie equally far.
_TIGHT = 0.1  # Of the entries' mean spread.
_PRIOR_ROWS = 10
_SAMPLE = 1024

# An entry's rows stand at these places of a normal distribution, in these shares.
_PLACES = np.array([-1.1, 0, 0.7, 1.28, 1.8, 2.33])
_SHARES = np.diff([0, 0.32, 0.65, 0.83, 0.94, 0.98, 1])


def row_limits(
    inliers: Entries, labels: Ints, prototypes: Floats, prototype_labels: Ints
) -> Floats:
    """A limit for each prototype, shared within a cluster."""
    k = int(prototype_labels.max()) + 1
    if len(prototypes) == k:
        offsets = prototypes[np.argsort(prototype_labels)][labels]
        offsets -= inliers.mean
        limits = fences(inliers, offsets, labels)
    else:
        rows = np.union1d(
            np.arange(0, len(labels), -(-len(labels) // _SAMPLE)),
            np.unique(labels, return_index=True)[1],
        )
        middles, inliers, labels = (
            merge_entries(inliers, labels, k).mean,
            inliers[rows],
            labels[rows],
        )
        directions = _freedom(inliers.mean - middles[labels], labels)
        offsets = _offsets_of_new_rows(inliers, labels, prototypes, prototype_labels)
        # Among close prototypes, a row on the fringe is many spacings from the nearest.
        limits = fences(inliers, offsets, labels, directions) * (1 + 4 / directions)
    if not limits.any():  # Only exact values were seen: half-way to another is the one scale.
        gaps = nearest(prototypes, prototypes, skip=np.arange(len(prototypes)))[1]
        return np.where(gaps > 0, gaps / 2, np.inf)
    return limits[prototype_labels]


def _offsets_of_new_rows(
    entries: Entries, labels: Ints, prototypes: Floats, prototype_labels: Ints
) -> Floats:
    """A lone row that is itself a prototype looks to the next, as a new row would have to."""
    owners, squared, _ = search(entries.mean, prototypes, runner_up=False)
    rows = np.flatnonzero((squared == 0) & (entries.n <= 2 * row_weight(entries)))
    others = search(entries.mean, prototypes, rows=rows, skip=owners[rows]).prototype
    owners[rows] = np.where(prototype_labels[others] == labels[rows], others, owners[rows])
    return prototypes[owners] - entries.mean


def _freedom(offsets: Floats, labels: Ints) -> float:
    """In how many directions the offsets vary in effect, by the angles within each cluster."""
    rows = np.arange(0, len(labels), -(-len(labels) // _SAMPLE))
    rows = rows[offsets[rows].any(axis=1)]
    rows = rows[np.lexsort([np.random.default_rng(0).random(len(rows)), labels[rows]])]
    directions = offsets[rows] / np.abs(offsets[rows]).max(axis=1, keepdims=True)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    cosines = np.einsum("ij,ij->i", directions[1:], directions[:-1])[np.diff(labels[rows]) == 0]
    return float(min((len(cosines) + 1) / ((cosines**2).sum() + 1), offsets.shape[1]))


def fences(entries: Entries, offsets: Floats, labels: Ints, directions: float = 0) -> Floats:
    """Each cluster's limit, given its entries' offsets from where distances are measured."""
    squared = np.einsum("ij,ij->i", offsets, offsets)
    directions = directions or _freedom(offsets, labels)
    weights = entries.n / row_weight(entries)
    sizes, spreads = np.bincount(labels, weights), entries.ssd / entries.n
    # A value that most rows repeat, as zero often is, says nothing of the others' spread.
    middling = np.quantile(weights, 0.5, method="lower")
    is_repeated = spreads <= _TIGHT * spreads.mean()
    weights = np.where(is_repeated, np.minimum(weights, middling), weights)
    if spreads.any():
        squared = squared + spreads
        inside = spreads / np.maximum(squared, np.finfo(float).tiny)
        squared = squared * _gamma_places(inside * (4 - 2 * inside) / directions)
        weights, labels = np.outer(_SHARES, weights).ravel(), np.tile(labels, len(_SHARES))
    distances = np.sqrt(squared).ravel()
    order = np.argsort(distances)
    distances, weights, labels = distances[order], weights[order], labels[order]
    whole = quantiles(distances, weights * (distances > 0), np.array([len(order)]), [0.5, 0.9])
    normal = np.sqrt(_gamma_places(np.array([2 / directions]))[[1, 3]])
    usual = max(_fence(*whole)[0], whole[0, 0] * _fence(*normal)[0] / normal[0, 0])
    order = np.argsort(labels.astype(np.int16 if len(sizes) < 2**15 else int), kind="stable")
    median, high, top = quantiles(
        distances[order], weights[order], np.bincount(labels), [0.5, 0.9, 0.99]
    )
    own = _fence(median, high)
    own = _MARGIN * np.clip(top, own, 2 * own - median)  # A long tail moves it, but not for ever.
    # A cluster of few rows has not shown its spread, so the other clusters' counts too.
    doubt = _PRIOR_ROWS / (sizes + _PRIOR_ROWS)
    limits = np.sqrt(np.maximum(own**2, own**2 + doubt * (usual**2 - own**2)))
    # Nor has it shown its centre, which lies nearer to the rows that made it.
    return (limits + doubt / 2 * (limits - median)) * (1 + 1 / np.maximum(sizes, 3))


def _gamma_places(variances: Floats) -> Floats:
    """Quantiles of sums of squares with mean 1, by Wilson and Hilferty's approximation."""
    roots = (1 - variances / 9 + np.outer(_PLACES, np.sqrt(variances) / 3)).clip(0)
    return roots * roots * roots


def _fence(median: Floats, high: Floats) -> Floats:
    return median + _STEPS * (high - median)


def quantiles(values: Floats, weights: Floats, counts: Ints, shares: list[float]) -> Floats:
    """A row for each share, of the weighted quantiles of each run of sorted values."""
    ends = np.cumsum(counts)
    running = np.concatenate([[0], np.cumsum(weights)])
    before = running[ends - counts]
    places = np.searchsorted(running, before + np.outer(shares, running[ends] - before)) - 1
    return values[np.clip(places, ends - counts, ends - 1)]
