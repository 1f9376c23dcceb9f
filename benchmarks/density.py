"""`gmm` and `hdbscan` beside their peers: python -m benchmarks.density [--rows N] [--penguins CSV]

birchdb inserts into SQLite, clusters, and gives each row its id, distance and flag. Noise counts
as one more group in every contestant's adjusted Rand index.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import betula_cluster
import numpy as np
import polars as pl
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

from benchmarks.harness import NewTrees, take_turns

K = 10


def ellipses(rows: int, width: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Ten slanted normal groups, with deviations from 0.3 to 1.5 along their axes."""
    random = np.random.default_rng(seed)
    centres = random.normal(size=(K, width))
    gaps = np.linalg.norm(centres[:, None] - centres, axis=2)
    centres *= 7 / gaps[gaps > 0].min()
    truth, points = random.integers(K, size=rows), random.normal(size=(rows, width))
    for group, centre in enumerate(centres):
        axes = np.linalg.qr(random.normal(size=(width, width)))[0]
        axes *= random.uniform(0.3, 1.5, (width, 1))
        points[truth == group] = points[truth == group] @ axes + centre
    return points, truth


def labels_of(trees: NewTrees, points: np.ndarray, **options: object) -> np.ndarray:
    trees.current.insert(points)
    trees.current.cluster(**options)
    has_noise = options["method"] == "hdbscan"
    parts = trees.current.predict_labels(points)
    return np.concatenate(
        [np.where(part["is_outlier"] & has_noise, -1, part["cluster_id"]) for part in parts]
    )


def peers_of(method: str, rows: int) -> tuple[dict[str, Callable], dict[str, Callable]]:
    """The quick ones, which take turns with birchdb, and the slow one, which runs once."""
    betula = partial(betula_cluster.fit_predict, n_clusters=K)
    if method == "gmm":
        betula = partial(betula, method="gmm-full", feature="full")
        slow = {"GaussianMixture": GaussianMixture(K, random_state=0).fit_predict}
    else:
        import fast_hdbscan

        betula = partial(betula, method="hdbscan", min_cluster_size=rows // 200)
        model = fast_hdbscan.HDBSCAN(min_cluster_size=rows // 200, min_samples=10)
        slow = {"fast_hdbscan": model.fit_predict}
    return {"betula-cluster": betula, "betula-cluster, 2 shards": partial(betula, n_shards=2)}, slow


def compare(method: str, rows: int, width: int, rounds: int, with_slow: bool) -> None:
    points, truth = ellipses(rows, width)
    quick, slow = peers_of(method, rows)
    slow = slow if with_slow else {}
    with NewTrees(None) as trees:
        ours = partial(labels_of, trees, method=method, **({"k": K} if method == "gmm" else {}))
        for warm_up in (ours, *slow.values()):
            warm_up(points[:20_000])
        turns = {name: partial(peer, points) for name, peer in quick.items()}
        turns |= {"set-up": trees.renew, "birchdb": partial(ours, points)}
        timings = take_turns(turns, rounds)
    results = {name: (each.median, each.result) for name, each in timings.items()}
    del results["set-up"]
    for name, peer in slow.items():
        start, labels = time.perf_counter(), peer(points)
        results[name] = time.perf_counter() - start, labels
    for name, (seconds, labels) in results.items():
        score = adjusted_rand_score(truth, labels)
        print(
            f"{method:8}{rows:,} x {width:<3}{name:26}{seconds:8.2f} s "
            f"{seconds / results['birchdb'][0]:6.1f}x  ARI {score:.4f}",
            flush=True,
        )


def penguins(file: str) -> None:
    frame = pl.read_csv(file, null_values="NA")
    measures = frame.select("species", pl.selectors.matches("_mm$|_g$")).drop_nulls()
    points, truth = measures.drop("species").to_numpy().astype(float), measures["species"]
    with NewTrees(None, scale="standard") as trees:
        ours = labels_of(trees, points, method="gmm", k=3)
    theirs = GaussianMixture(3, random_state=0).fit_predict(points / points.std(axis=0))
    for name, labels in (("birchdb", ours), ("GaussianMixture", theirs)):
        print(f"gmm     penguins {name:26}ARI {adjusted_rand_score(truth, labels):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--widths", type=int, nargs="*", default=[2, 16])
    parser.add_argument("--methods", nargs="+", default=["gmm", "hdbscan"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--quick", action="store_true", help="leave out the peers that take minutes"
    )
    parser.add_argument("--penguins", help="the Palmer penguins, as CSV")
    asked = parser.parse_args()
    for method in asked.methods:
        for width in asked.widths:
            compare(method, asked.rows, width, asked.rounds, not asked.quick)
    if asked.penguins:
        penguins(asked.penguins)


if __name__ == "__main__":
    main()
