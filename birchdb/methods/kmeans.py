"""The default phase 3: weighted k-means on the leaf entries."""

from __future__ import annotations

import numpy as np

from birchdb.methods import kmeans_search as search
from birchdb.methods.choose_k import choose_k, require_distinct
from birchdb.methods.interface import Partition, Request, Summary
from birchdb.methods.outliers import build_partition, find_outliers


def cluster(summary: Summary, request: Request) -> Partition:
    random = np.random.default_rng(request.seed)
    k = request.k or choose_k(summary, lambda k: search.start(summary, k, random).labels, request.k_range)[0]
    require_distinct(summary, k)
    s = search.improve(search.start(summary, k, random), random).settle(0, 100)
    return build_partition(summary, find_outliers(summary, k), s.labels, s.centers, np.arange(k))
