"""Tables of numbers and categories, beside k-prototypes and scikit-learn's one-hot pipeline.

python -m benchmarks.mixed quality speed
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

# Each is numbers, categories, the values in each, and how often a row has its group's.
TABLES = {
    "2 numbers, 2 categories": (2, 2, (3,), 0.85),
    "4 numbers, 4 categories": (4, 4, (5,), 0.7),
    "8 numbers, 8 categories": (8, 8, (6,), 0.5),
    "2 numbers, 6 of 20 values": (2, 6, (20,), 0.5),
    "8 numbers, 3 of 3 to 12 values": (8, 3, (3, 6, 12), 0.7),
}
K = 6


def table(
    rows: int, numbers: int, categories: int, sizes: tuple[int, ...], purity: float, seed: int = 0
) -> tuple[pd.DataFrame, np.ndarray]:
    """Six groups: the numbers tell which half a row is in, and the categories which third."""
    random = np.random.default_rng(seed)
    half, third = random.integers(0, 2, rows), random.integers(0, 3, rows)
    columns: dict[str, Any] = {}
    for column in range(numbers):
        gap = 5 / numbers**0.5 * random.uniform(0.7, 1.3)
        unit = 10 ** random.uniform(0, 3)
        columns[f"n{column}"] = (unit * (gap * half + random.standard_normal(rows))).round(3)
    for column in range(categories):
        values = sizes[column % len(sizes)]
        usual = random.permutation(values)[third]
        picks = np.where(random.random(rows) < purity, usual, random.integers(0, values, rows))
        columns[f"c{column}"] = np.array([f"value {each}" for each in range(values)])[picks]
    return pd.DataFrame(columns), 3 * half + third


def one_hot(frame: pd.DataFrame, n_init: Any = "auto") -> np.ndarray:
    from sklearn.cluster import KMeans
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    numbers = frame.select_dtypes("number").columns
    columns = make_column_transformer(
        (StandardScaler(), numbers), (OneHotEncoder(), frame.columns.difference(numbers))
    )
    return make_pipeline(columns, KMeans(K, n_init=n_init, random_state=0)).fit_predict(frame)


def prototypes(frame: pd.DataFrame) -> np.ndarray:
    from kmodes.kprototypes import KPrototypes

    numbers = frame.select_dtypes("number")
    frame = frame.assign(**(numbers - numbers.mean()) / numbers.std())
    categories = list(range(numbers.shape[1], frame.shape[1]))
    return KPrototypes(K, n_init=3, random_state=0).fit_predict(frame, categorical=categories)


def quality(seeds: int) -> Iterator[str]:
    from sklearn.metrics import adjusted_rand_score

    import birchdb

    def ours(frame: pd.DataFrame) -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder, birchdb.connect(Path(folder, "t.db")) as db:
            db.run("t", frame, mixed=True, k=K)
            return db.tree("t").predict(frame)

    peers = {"birchdb": ours, "one-hot": lambda f: one_hot(f, 10), "k-prototypes": prototypes}
    yield f"{'ARI':<32}" + "".join(f"{name:>14}" for name in peers)
    for name, shape in TABLES.items():
        draws = [table(2000, *shape, seed) for seed in range(seeds)]
        scores = (
            np.mean([adjusted_rand_score(groups, peer(frame)) for frame, groups in draws])
            for peer in peers.values()
        )
        yield f"{name:<32}" + "".join(f"{score:14.3f}" for score in scores)


def speed(rows: int, rounds: int) -> Iterator[str]:
    """Each as a process of its own, from a CSV file to stored labels."""
    from benchmarks.harness import take_turns

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.csv")
        table(rows, *TABLES["8 numbers, 8 categories"])[0].to_csv(path, index=False)

        def python(*arguments: object) -> None:
            subprocess.run(
                [sys.executable, "-m", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
            )

        def ours() -> None:
            with tempfile.TemporaryDirectory() as place:
                python("birchdb", "run", Path(place, "t.db"), "t", path, "--mixed", "-k", K)

        ours()  # Compiles what it needs.
        peer = {"one-hot": lambda: python("benchmarks.mixed", "--pipeline", path)}
        timings = take_turns({"birchdb": ours, **peer}, rounds)
    mine, theirs = timings.values()
    yield (
        f"{rows:,} rows of 8 numbers and 8 categories: {mine.median:.2f} s against "
        f"{theirs.median:.2f} s, {mine.times_faster_than(theirs):.1f} times as fast"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="quality, speed or both")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pipeline", type=Path, help="only run scikit-learn's on this file")
    asked = parser.parse_args()
    if asked.pipeline:
        frame = pd.read_csv(asked.pipeline)
        labels = pd.DataFrame({"cluster_id": one_hot(frame)})
        labels.to_csv(asked.pipeline.with_name("labels.csv"))
        return
    parts = {"quality": quality(asked.rounds), "speed": speed(asked.rows, asked.rounds)}
    for name in asked.parts or parts:
        for line in parts[name]:
            print(line, flush=True)


if __name__ == "__main__":
    main()
