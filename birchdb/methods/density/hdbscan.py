"""HDBSCAN (Campello, Moulavi and Sander), with each entry as a bubble of rows (Breunig and others).

Sizes and stabilities are in weight. Where every entry is one row, this is the paper's algorithm.
"""

import logging
from dataclasses import replace

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.errors import InvalidValueError
from birchdb.limits import MAX_CLUSTERS
from birchdb.methods.density.reach import core_distances, dimensions, spreads_in_a_plane
from birchdb.methods.density.thinning import thinned
from birchdb.methods.hierarchy.cuts import labels_at, linkage_matrix
from birchdb.methods.hierarchy.spanning import spanning_edges
from birchdb.methods.interface import Clustering, Entries, Prototypes, Request
from birchdb.methods.shared.nearest import nearest
from birchdb.methods.shared.outliers import find_outliers
from birchdb.methods.shared.shapes import clustering_by_entries
from birchdb.methods.shared.sizes import row_weight

_USUAL_ROWS = 10
_SIZE_SHARE, _SAMPLES_SHARE = 0.005, 0.0005
_MERGED_ROWS = 4  # In a mean entry.
_FEW_DIMENSIONS = 4
_ROUNDING = 1e-9
_DEVIATIONS = 3
_NOISE = -1


def cluster(entries: Entries, request: Request) -> Clustering:
    size, samples = request.options.get("min_size"), request.options["min_samples"]
    least = (size or _usual_weight(entries, _SIZE_SHARE)) * (1 - _ROUNDING)
    samples = samples or size or _usual_weight(entries, _SAMPLES_SHARE)
    cores = core_distances(entries, samples)
    linkage = linkage_matrix(*spanning_edges(entries.mean, cores))
    if (distance := request.distance_threshold) is None:
        # By chance alone, the distance to m rows in d dimensions varies by 1 / (d sqrt(m)).
        chance = 1 / dimensions(entries) / np.sqrt(max(samples / row_weight(entries), 1))
        rise = _DEVIATIONS * chance if entries.ssd.any() and not size else 0
        labels = _most_stable(linkage, entries.n, cores, least, rise)
    else:
        # The rows of two entries come nearer to each other than their centres do.
        extent = np.average(np.sqrt(2 * spreads_in_a_plane(entries)), weights=entries.n)
        reach = distance * (1 + _ROUNDING) + 2 * extent
        labels = labels_at(linkage, 1 + int((linkage[:, 2] > reach).sum()))
        labels = _heavy_enough(np.where(cores <= distance, labels, _NOISE), entries.n, least)
    noise = labels == _NOISE
    if noise.all():
        logging.getLogger("birchdb").info("hdbscan found no two dense groups, so all is one")
        labels, noise = np.zeros_like(labels), find_outliers(entries, 1)
    labels[~noise] = np.unique(labels[~noise], return_inverse=True)[1]
    if labels.max() >= MAX_CLUSTERS:
        raise InvalidValueError(f"hdbscan found over {MAX_CLUSTERS:,} clusters; raise min_size")
    labels[noise] = labels[~noise][nearest(entries.mean[noise], entries.mean[~noise])[0]]
    clustering = clustering_by_entries(entries, labels, cores, noise)
    if distance is not None:
        limits = np.where(noise, -1, distance + np.sqrt(2 * entries.ssd / entries.n))
        return replace(clustering, model=Prototypes(entries.mean, labels, limits))
    is_merged = entries.n.sum() > _MERGED_ROWS * row_weight(entries) * len(entries)
    if is_merged and dimensions(entries) > _FEW_DIMENSIONS:
        return thinned(entries, clustering, cores)
    return clustering


def _usual_weight(entries: Entries, share: float) -> float:
    total, row = entries.n.sum(), row_weight(entries)
    return float(max(min(_USUAL_ROWS * row, total / 10), share * total))


def _heavy_enough(labels: Ints, weights: Floats, least: float) -> Ints:
    is_cluster = (np.bincount(labels + 1, weights)[labels + 1] >= least) & (labels != _NOISE)
    if not is_cluster.any():
        raise InvalidValueError(
            f"no group of {least:,.6g} rows is dense at that distance_threshold; "
            "raise that, or lower min_size"
        )
    return np.where(is_cluster, labels, _NOISE)


def _most_stable(
    linkage: Floats, weights: Floats, cores: Floats, least: float, rise: float
) -> Ints:
    """Each entry's cluster, of those that last longest as the density rises. Never the root.

    A cluster's rows must be denser on average, by the share `rise`, than where it splits off.
    """
    count, heights = len(weights), np.concatenate([cores, linkage[:, 2]])
    unit = heights.max() or 1
    densities = (1 / np.maximum(heights / unit, 1e-100)).tolist()
    children = linkage[:, :2].astype(np.int64).tolist()
    # By node: its weight; for the cluster that it ends, the sum of weight times the density at
    # which that weight leaves; and the greatest stability of clusters within that one.
    sizes, within = (weights / least).tolist(), [0.0] * (2 * count - 1)
    mass = [size * density for size, density in zip(sizes, densities, strict=False)]
    chosen = [False] * (2 * count - 1)
    for node, (a, b) in enumerate(children, count):
        density = densities[node]
        sizes.append(sizes[a] + sizes[b])
        a, b = (a, b) if sizes[a] >= sizes[b] else (b, a)
        if sizes[a] >= 1 > sizes[b]:
            mass.append(mass[a] + density * sizes[b])
            within[node] = within[a]
            continue
        mass.append(density * sizes[node])
        for child in (a, b) if sizes[b] >= 1 else ():
            stability = mass[child] - density * sizes[child]
            needed = max(within[child], rise * density * sizes[child])
            chosen[child] = stability >= needed and heights[node] > 0
            within[node] += stability if chosen[child] else within[child]
    labels = [_NOISE] * (2 * count - 1)
    for node in range(2 * count - 2, count - 1, -1):
        for child in children[node - count]:
            labels[child] = child if labels[node] == _NOISE and chosen[child] else labels[node]
    found = np.array(labels[:count])
    return found if len(np.unique(found[found != _NOISE])) > 1 else np.full(count, _NOISE)
