"""`birchdb.Birch.fit` beside scikit-learn's, with the same parameters."""

import numpy as np
import sklearn.cluster

import birchdb
from benchmarks.harness import Timing, stream, take_turns

# For 16 features, each gives a few thousand subclusters.
THRESHOLDS = {"blobs": 3.6, "sorted": 3.6, "drifting": 4.0, "uniform": 0.8}


def compare(
    kind: str = "blobs", rows: int = 200_000, dtype: str = "float64", rounds: int = 3
) -> dict[str, Timing]:
    """Timings for "birchdb" and "scikit-learn". Each result is the fitted estimator."""
    points = stream(kind, rows, 16, dtype)
    parameters = {"threshold": THRESHOLDS[kind], "n_clusters": 50}
    contestants = {
        "birchdb": birchdb.Birch(**parameters),
        "scikit-learn": sklearn.cluster.Birch(**parameters),
    }
    contestants["birchdb"].fit(points)  # Compiles, the first time.
    return take_turns(
        {name: lambda model=model: model.fit(points) for name, model in contestants.items()}, rounds
    )


def squared_error(points: np.ndarray, labels: np.ndarray) -> float:
    groups = (points[labels == label] for label in np.unique(labels))
    return float(sum(len(group) * group.var(axis=0, dtype=np.float64).sum() for group in groups))


def describe(kind: str, rounds: int) -> str:
    ours, theirs = compare(kind, rounds=rounds).values()
    points = stream(kind, 200_000, 16)
    errors = [squared_error(points, each.result.labels_) for each in (ours, theirs)]
    counts = [len(each.result.subcluster_centers_) for each in (ours, theirs)]
    return (
        f"{kind:9}{ours.times_faster_than(theirs):5.1f}x: {ours.median:.3f} s against "
        f"{theirs.median:.1f} s, {counts[0]:,} subclusters against {counts[1]:,}, "
        f"{errors[0] / errors[1]:.3f} times the squared error"
    )
