"""How well each method recovers known shapes, through a CF-tree with the default budget.

    python -m benchmarks.shapes [FOLDER]

FOLDER holds published sets as NAME.csv.gz, with a header and the class last (-1 for noise).
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.random import Generator
from sklearn.metrics import adjusted_rand_score

from birchdb.methods.interface import Entries, Request
from birchdb.methods.registry import METHOD_NAMES, find_method
from birchdb.tree.engine import CFTree
from birchdb.tree.settings import TreeSettings

EIGHT_SETS = (
    "chameleon_t4_8k",
    "chameleon_t5_8k",
    "aggregation",
    "flame",
    "jain",
    "spiral",
    "cure_t0",
    "cure_t1",
)

Shape = Callable[[Generator, int], list[np.ndarray]]


def _arc(random: Generator, count: int, radius: float, turns: float, blur: float) -> np.ndarray:
    angle = random.uniform(0, 2 * np.pi * turns, count)
    return radius * np.c_[np.cos(angle), np.sin(angle)] + random.normal(0, blur, (count, 2))


def _disc(random: Generator, count: int, radius: float) -> np.ndarray:
    return _arc(random, count, radius, 1, 0) * np.sqrt(random.random((count, 1)))


def _blobs(random: Generator, rows: int) -> list[np.ndarray]:
    return [
        random.normal(centre, spread, (rows // 3, 2))
        for centre, spread in [((0, 0), 1.0), ((8, 1), 1.5), ((3, 7), 0.5)]
    ]


def _moons(random: Generator, rows: int) -> list[np.ndarray]:
    upper, lower = (_arc(random, rows // 2, 1, 0.5, 0.07) for _ in range(2))
    return [upper, (1, 0.5) - lower]


def _rings(random: Generator, rows: int) -> list[np.ndarray]:
    return [_arc(random, rows * radius // 6, radius, 1, 0.1) for radius in (1, 2, 3)]


def _spirals(random: Generator, rows: int) -> list[np.ndarray]:
    arms = []
    for sign in (1, -1):
        angle = np.sqrt(random.uniform(2, 90, (rows // 2, 1)))
        arm = sign * angle * np.c_[np.cos(angle), np.sin(angle)]
        arms.append(arm + random.normal(0, 0.2, arm.shape))
    return arms


def _stripes(random: Generator, rows: int) -> list[np.ndarray]:
    slant = np.array([[3, 1.5], [-0.15, 0.3]])
    return [random.normal(size=(rows // 3, 2)) @ slant + (0, 2.8 * i) for i in range(3)]


def _sizes(random: Generator, rows: int) -> list[np.ndarray]:
    small = [_disc(random, rows // 10, 0.8) + np.array([5, y]) for y in (-1.2, 1.2)]
    return [_disc(random, rows * 8 // 10, 3), *small]


def _frame(random: Generator, rows: int) -> list[np.ndarray]:
    hook = _arc(random, rows * 4 // 10, 3, 0.75, 0.2)
    bars = [random.uniform((x, -3), (x + 1, 3), (rows // 5, 2)) for x in (4.5, 6.3)]
    return [hook, _disc(random, rows // 5, 1.4), *bars]


SHAPES: dict[str, Shape] = {
    "blobs": _blobs,
    "sizes": _sizes,
    "stripes": _stripes,
    "moons": _moons,
    "rings": _rings,
    "spirals": _spirals,
    "frame": _frame,
}


def shape(name: str, rows: int, noise: float = 0, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """About `rows` shuffled rows, and the share `noise` more that are spread evenly around them."""
    random = np.random.default_rng(seed)
    parts = SHAPES[name](random, rows)
    points = np.concatenate(parts)
    scatter = random.uniform(points.min(axis=0), points.max(axis=0), (int(noise * rows), 2))
    labels = np.repeat([*range(len(parts)), -1], [*map(len, parts), len(scatter)])
    order = random.permutation(len(labels))
    return np.concatenate([points, scatter])[order], labels[order]


def labelled_set(folder: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    table = np.loadtxt(folder / f"{name}.csv.gz", delimiter=",", skiprows=1)
    return table[:, :-1], table[:, -1].astype(int)


def jittered(
    rows: np.ndarray, truth: np.ndarray, count: int, blur: float
) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    drawn = random.integers(len(rows), size=count)
    return random.normal(rows[drawn], blur), truth[drawn]


def summarised(rows: np.ndarray) -> Entries:
    tree = CFTree(TreeSettings(rows.shape[1]))
    tree.insert(rows)
    entries = tree.entries()[1]
    return Entries(entries.n, entries.mean, entries.ssd.sum(axis=1), entries.ssd)


def found_labels(method: str, rows: np.ndarray, k: int) -> np.ndarray:
    chosen, width = find_method(method), rows.shape[1]
    found = chosen.cluster(summarised(rows), Request(k=k if chosen.takes_k else None))
    model = found.model.as_model(np.arange(found.labels.max() + 1), np.zeros(width), np.ones(width))
    return model.label(rows).cluster_ids


def agreement(method: str, rows: np.ndarray, truth: np.ndarray) -> float:
    """The adjusted Rand index at the true k. Noise rows are clustered but not scored."""
    labels = found_labels(method, rows, int(truth.max()) + 1)
    return adjusted_rand_score(truth[truth >= 0], labels[truth >= 0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path)
    folder = parser.parse_args().folder
    if folder:
        sets = {name: labelled_set(folder, name) for name in EIGHT_SETS}
    else:
        sets = {name: shape(name, 20_000, 0.05, seed=100) for name in SHAPES}
    print(f"| Method | {' | '.join(sets)} | Mean |\n| --- |{' ---: |' * (len(sets) + 1)}")
    for method in METHOD_NAMES:
        scores = [agreement(method, *rows_and_truth) for rows_and_truth in sets.values()]
        cells = " | ".join(f"{round(score, 2) + 0:.2f}" for score in [*scores, np.mean(scores)])
        print(f"| `{method}` | {cells} |", flush=True)
    if folder:
        for blur in (0.1, 1, 3):
            score = agreement("chameleon", *jittered(*sets[EIGHT_SETS[0]], 1_000_000, blur))
            print(f"chameleon on {EIGHT_SETS[0]}, 1,000,000 rows jittered by {blur}: {score:.3f}")


if __name__ == "__main__":
    main()
