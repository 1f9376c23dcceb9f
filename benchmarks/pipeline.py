"""Insert, cluster and predict, beside betula-cluster."""

from functools import partial

import betula_cluster
import numpy as np

from benchmarks.estimator import squared_error
from benchmarks.harness import NewTrees, Result, take_turns
from benchmarks.insert import BUDGET, PAGES

K = 50


def pipeline(points: np.ndarray, work: str, url: str | None = None, rounds: int = 3) -> Result:
    """The peer runs on one core and on all, and the quicker of the two counts."""
    with NewTrees(url, max_entries=BUDGET) as trees:

        def ours(rows: np.ndarray = points) -> np.ndarray:
            tree = trees.current
            tree.insert(rows)
            tree.cluster(K)
            return tree.predict(rows)

        theirs = partial(
            betula_cluster.fit_predict,
            points,
            K,
            feature="spherical",
            method="kmeans",
            max_leaves=BUDGET,
            **PAGES,
        )
        ours(points[: 8 * BUDGET])  # Loads the compiled code.
        contestants = {
            "betula-cluster": theirs,
            "betula-cluster, 2 shards": partial(theirs, n_shards=2),
        }
        timings = take_turns({**contestants, "set-up": trees.renew, "birchdb": ours}, rounds)
    del timings["set-up"]
    mine = timings.pop("birchdb")
    name, peer = min(timings.items(), key=lambda item: item[1].median)
    ratio = squared_error(points, mine.result) / squared_error(points, peer.result)
    return Result(work, mine.median, name, peer.median, mine.times_faster_than(peer), ratio)
