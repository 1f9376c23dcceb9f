"""The default clusters' quality beside the peers': python -m benchmarks.quality [DATA_FOLDER]

DATA_FOLDER holds NAME.csv.gz for each named set, with a header and the true class last.
Without it, only the generated sets are run.
"""

import argparse
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import betula_cluster
import numpy as np
from sklearn.cluster import AgglomerativeClustering, Birch, KMeans
from sklearn.metrics import adjusted_rand_score

import birchdb
from benchmarks.harness import take_turns
from birchdb.cf.features import Features
from birchdb.methods.interface import Entries, Request
from birchdb.methods.kmeans import method as kmeans

SYNTHETIC = ("birch1", "s1", "s3", "a1", "a3", "r15", "unbalance")
REAL = ("letter", "digits", "mnist_5k")
ENTRIES = 5000


def paper_sets() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """The BIRCH paper's grid and sine, cluster by cluster."""
    steps = np.arange(100)
    truth = steps.repeat(1000)
    noise = np.random.default_rng(0).normal(size=(len(truth), 2))
    grid = 4 * np.column_stack(np.divmod(steps, 10))
    sine = np.column_stack([2 * np.pi * steps, 25 * np.sin(2 * np.pi * steps / 25)])
    yield "DS1", grid[truth] + noise, truth
    yield "DS2", sine[truth] + noise, truth


def named_sets(folder: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for name in SYNTHETIC + REAL:
        table = np.loadtxt(folder / f"{name}.csv.gz", delimiter=",", skiprows=1)
        yield name, np.ascontiguousarray(table[:, :-1]), table[:, -1].astype(np.int64)


def clusters_of(points: np.ndarray, labels: np.ndarray) -> Features:
    ids, labels = np.unique(labels, return_inverse=True)
    return Features.of_points(points).grouped(labels, len(ids))


def weighted_diameter(clusters: Features) -> float:
    return np.sqrt(2 * clusters.n @ clusters.ssd.sum(axis=1) / (clusters.n @ (clusters.n - 1)))


def by_birchdb(points: np.ndarray, k: int) -> tuple[np.ndarray, int]:
    """The labels at k, and the k that it chooses by itself."""
    with tempfile.TemporaryDirectory() as folder, birchdb.connect(f"{folder}/quality.db") as db:
        tree = db.create_tree("points", scale="none")
        tree.insert(points)
        chosen = tree.cluster(k="auto", method="kmeans").k
        tree.cluster(k=k, fresh=True)
        return tree.predict(points), chosen


def by_sklearn_birch(points: np.ndarray, k: int) -> np.ndarray:
    """It has no budget, so its threshold is doubled until the subclusters fit in ours."""
    threshold = np.sqrt(points.var(axis=0).sum()) / 64
    while True:
        model = Birch(threshold=threshold, n_clusters=None, compute_labels=False).fit(points)
        if len(model.subcluster_centers_) <= ENTRIES:
            groups = AgglomerativeClustering(k).fit_predict(model.subcluster_centers_)
            return groups[model.predict(points)]
        threshold *= 2


def compare(name: str, order: str, points: np.ndarray, truth: np.ndarray) -> list[str]:
    k = int(truth.max()) + 1
    ours, chosen = by_birchdb(points, k)
    restarted = KMeans(k, n_init=10, random_state=0).fit(points)
    best = restarted
    if name not in REAL:
        best = KMeans(k, init=clusters_of(points, truth).mean, n_init=1).fit(points)
    betula = betula_cluster.fit_predict(points, n_clusters=k, method="kmeans", max_leaves=ENTRIES)
    cells = [name, order, str(k), str(chosen)]
    for labels in (ours, betula, by_sklearn_birch(points, k), restarted.labels_):
        excess = clusters_of(points, labels).ssd.sum() / best.inertia_ - 1
        cells.append(f"{excess:+z.2%} ({adjusted_rand_score(truth, labels):.3f})")
    diameter = weighted_diameter(clusters_of(points, ours))
    return [*cells, f"{diameter:.3f}" if name.startswith("DS") else ""]


def time_phase_3(width: int) -> str:
    random = np.random.default_rng(0)
    means, weights = random.random((ENTRIES, width)), random.integers(1, 40, ENTRIES).astype(float)
    summary = Entries(weights, means, np.zeros(ENTRIES))
    timings = take_turns(
        {
            "ours": lambda: kmeans.cluster(summary, Request(k=100)),
            "peer": lambda: KMeans(100, n_init=10).fit(means, sample_weight=weights),
        }
    )
    ratio = timings["ours"].times_faster_than(timings["peer"])
    return f"k = 100 on {ENTRIES:,} entries of {width} features: {ratio:.1f}x KMeans(n_init=10)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    folder = parser.parse_args().folder
    warnings.filterwarnings("ignore", "the CF-tree summarized")  # betula-cluster, on small sets.
    peers = ["betula-cluster", "scikit-learn Birch", "KMeans(n_init=10)"]
    header = ["Data", "Order", "k", "Its own k", "birchdb", *peers, "Diameter"]
    print("Squared error above the reference, and (ARI)\n")
    print("|", " | ".join(header), "|\n|" + " --- |" * len(header))
    for name, points, truth in [*(named_sets(folder) if folder else []), *paper_sets()]:
        shuffled = np.random.default_rng(0).permutation(len(points))
        for order, rows in (("as given", slice(None)), ("shuffled", shuffled)):
            print("|", " | ".join(compare(name, order, points[rows], truth[rows])), "|", flush=True)
    print()
    for width in (2, 16, 128):
        print(time_phase_3(width))


if __name__ == "__main__":
    main()
