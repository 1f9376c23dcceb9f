"""`auto` beside its peers: python -m benchmarks.auto FOLDER [PART...] [--embeddings FOLDER]

FOLDER holds each set as NAME.csv.gz, with a header and the class last (-1 for noise). The
embeddings are NAME.npz, with the arrays `vectors` and `labels`; that part needs the evoc package.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import polars
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.metrics import adjusted_rand_score, pairwise_distances_argmin
from sklearn.preprocessing import StandardScaler

import birchdb
from benchmarks.harness import stream, take_turns
from benchmarks.shapes import EIGHT_SETS, labelled_set, shape

REAL = ("digits", "mnist_5k", "letter", "statlog", "wine", "wdbc", "ecoli")
SIPU = ("birch1", "s1", "s3", "a1", "a3", "r15", "unbalance")
TEXTS = ("banking77", "clinc150")


@contextmanager
def tree_of(rows: Any, **options: Any) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder, birchdb.connect(f"{folder}/auto.db") as db:
        tree = db.create_tree("points", **options)
        tree.insert(rows)
        yield tree


def by_auto(rows: Any, **options: Any) -> tuple[np.ndarray, birchdb.Run]:
    with tree_of(rows, **options) as tree:
        run = tree.cluster()
        return tree.predict(rows), run


def as_table(rows: np.ndarray) -> polars.DataFrame:
    """Named columns are scaled by default, as a file's are, and a bare array is not."""
    return polars.DataFrame(rows, [f"x{column}" for column in range(rows.shape[1])], orient="row")


def score(truth: np.ndarray, labels: np.ndarray) -> float:
    """Noise rows are clustered but not scored."""
    return adjusted_rand_score(truth[truth >= 0], labels[truth >= 0])


def without_noise(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A peer's noise rows, given to the nearest centre."""
    noise = labels < 0
    if noise.any() and not noise.all():
        centres = [rows[labels == label].mean(axis=0) for label in range(labels.max() + 1)]
        labels[noise] = pairwise_distances_argmin(rows[noise], np.array(centres))
    return labels


def orders(count: int, many: int) -> list[np.ndarray]:
    shuffles = (np.random.default_rng(seed).permutation(count) for seed in range(1, many))
    return [np.arange(count), *shuffles]


def show(*cells: Any) -> None:
    texts = (f"{cell:z.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def header(*names: str) -> None:
    print()
    show(*names)
    show(*["---"] * len(names))


def span(values: Sequence[float], form: str = "z.2f") -> str:
    return " to ".join(dict.fromkeys(format(end, form) for end in (min(values), max(values))))


def real(given: argparse.Namespace) -> None:
    header("Data", "Classes", "Found", "auto", "k-means, true k", "The same, standardised")
    scores = []
    for name in REAL:
        rows, truth = labelled_set(given.folder, name)
        labels, run = by_auto(as_table(rows))
        peer = KMeans(truth.max() + 1, n_init=10, random_state=0)
        found = (
            labels,
            peer.fit_predict(rows),
            peer.fit_predict(StandardScaler().fit_transform(rows)),
        )
        scores.append([score(truth, each) for each in found])
        show(name, truth.max() + 1, f"{run.k} {run.structure}", *scores[-1])
    show("Mean", "", "", *(f"{mean:.3f}" for mean in np.mean(scores, axis=0)))


def shapes(given: argparse.Namespace) -> None:
    header("Data", "Classes", "Found", "auto", "`chameleon`, true k", "HDBSCAN", "HDBSCAN, size 15")
    means = []
    for name in EIGHT_SETS:
        rows, truth = labelled_set(given.folder, name)
        ours, chameleon = [], []
        for order in orders(len(rows), given.orders):
            with tree_of(rows[order], scale="none") as tree:
                run = tree.cluster()
                ours.append(score(truth, tree.predict(rows)))
                tree.cluster(int(truth.max()) + 1, "chameleon")
                chameleon.append(score(truth, tree.predict(rows)))
        peers = [score(truth, HDBSCAN(size, copy=True).fit_predict(rows)) for size in (5, 15)]
        means.append([np.mean(ours), np.mean(chameleon), *peers])
        show(name, truth.max() + 1, f"{run.k} {run.structure}", span(ours), span(chameleon), *peers)
    show("Mean", "", "", *np.mean(means, axis=0).tolist())


def sipu(given: argparse.Namespace) -> None:
    header("Data", "Classes", "Found", "auto", "Squared error above the reference")
    for name in SIPU:
        rows, truth = labelled_set(given.folder, name)
        centres = np.array([rows[truth == label].mean(axis=0) for label in range(truth.max() + 1)])
        least = KMeans(len(centres), init=centres, n_init=1).fit(rows).inertia_
        ks, scores, excess = [], [], []
        for order in orders(len(rows), given.orders):
            labels, run = by_auto(rows[order], scale="none")
            groups = [rows[order][labels == label] for label in run.cluster_ids]
            ks.append(run.k)
            scores.append(score(truth[order], labels))
            excess.append(sum(group.var(axis=0).sum() * len(group) for group in groups) / least - 1)
        show(name, len(centres), span(ks, "d"), span(scores), span(excess, "z.2%"))


def texts(given: argparse.Namespace) -> None:
    from evoc import EVoC

    header("Data", "Classes", "Found", "auto", "Seconds", "EVoC", "Seconds")
    for name in TEXTS:
        stored = np.load(given.embeddings / f"{name}.npz")
        rows, truth = stored["vectors"], stored["labels"]
        contestants = {
            "ours": lambda rows=rows: by_auto(rows),
            "peer": lambda rows=rows: EVoC().fit_predict(rows),
        }
        ours, peer = take_turns(contestants).values()
        (labels, run), theirs = ours.result, without_noise(rows, peer.result)
        figures = score(truth, labels), ours.median, score(truth, theirs), peer.median
        show(name, truth.max() + 1, f"{run.k} {run.structure}", *figures)


def nights(given: argparse.Namespace) -> None:
    """Half of the rows come first, and the rest over ten nights."""
    header("Data", "First", "Last", "Most rows that changed id in a night", "Mean")
    sets = {name: labelled_set(given.folder, name)[0] for name in ("letter", "digits", "birch1")}
    sets["50 blobs"], sets["uniform"] = stream("blobs", 40_000, 16), stream("uniform", 40_000, 8)
    sets["rings"] = shape("rings", 20_000, 0.05)[0]
    for name, rows in sets.items():
        first, rest = np.array_split(np.random.default_rng(0).permutation(rows), 2)
        with tree_of(first) as tree:
            runs, moved = [tree.cluster()], []
            for batch in np.array_split(rest, 10):
                before = tree.predict(first)
                tree.insert(batch)
                runs.append(tree.cluster())
                moved.append(np.mean(tree.predict(first) != before))
        ends = (f"{run.k} {run.structure}" for run in (runs[0], runs[-1]))
        show(name, *ends, f"{max(moved):.1%}", f"{np.mean(moved):.1%}")


def speed(given: argparse.Namespace) -> None:
    header("5,000 entries of 16 features", "First run, seconds", "Later run", "HDBSCAN")
    for kind in ("blobs", "uniform"):
        rows = stream(kind, 5000, 16)
        with tree_of(rows) as tree:
            tree.cluster()
            contestants = {
                "first": lambda tree=tree: tree.cluster(fresh=True),
                "later": tree.cluster,
                "peer": lambda rows=rows: HDBSCAN(copy=True).fit(rows),
            }
            show(kind, *(timing.median for timing in take_turns(contestants).values()))


PARTS = {part.__name__: part for part in (real, shapes, sipu, texts, nights, speed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--embeddings", type=Path)
    parser.add_argument("--orders", type=int, default=10, help="Row orders to try (default 10).")
    given = parser.parse_args()
    for name in given.parts or [name for name in PARTS if given.embeddings or name != "texts"]:
        PARTS[name](given)


if __name__ == "__main__":
    main()
