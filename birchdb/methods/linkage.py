"""The agglomerative linkages. With one point per entry they equal SciPy's."""

import numpy as np

from birchdb.methods.hierarchy import cut, linkage_matrix
from birchdb.methods.interface import Partition, Request, Summary
from birchdb.methods.linkage_merges import closest_pairs
from birchdb.methods.linkage_spanning import spanning_edges


def cluster(name: str, summary: Summary, request: Request) -> Partition:
    if name == "single":
        pairs, heights = spanning_edges(summary.mean)
    else:
        pairs, heights = closest_pairs(name, summary)
    if name != "centroid":  # In the others, only rounding can put a merge below the one before.
        np.maximum.accumulate(heights, out=heights)
    return cut(name, summary, linkage_matrix(pairs, heights), request)
