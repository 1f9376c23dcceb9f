"""The agglomerative linkages. With one point per entry they equal SciPy's."""

import numpy as np

from birchdb.methods.hierarchy.cuts import cut, linkage_matrix
from birchdb.methods.hierarchy.merges import closest_pairs
from birchdb.methods.hierarchy.spanning import spanning_edges
from birchdb.methods.interface import Clustering, Entries, Request


def cluster(name: str, entries: Entries, request: Request) -> Clustering:
    if name == "single":
        pairs, heights = spanning_edges(entries.mean)
    else:
        pairs, heights = closest_pairs(name, entries)
    if name != "centroid":  # In the others, only rounding can put a merge below the one before.
        np.maximum.accumulate(heights, out=heights)
    return cut(name, entries, linkage_matrix(pairs, heights), request)
