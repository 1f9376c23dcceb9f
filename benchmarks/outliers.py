"""How well `outliers` finds known anomalies, beside IsolationForest.

    python -m benchmarks.outliers FOLDER

FOLDER holds NAME.csv.gz files with a header and a last column `label`, which is 1 for an anomaly.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score, roc_auc_score

import birchdb


def oddness(rows: np.ndarray) -> np.ndarray:
    points = pl.DataFrame(rows)  # With names, it gets the defaults of a file or a table.
    with tempfile.TemporaryDirectory() as folder, birchdb.connect(Path(folder, "a.db")) as db:
        db.run("t", points)
        found = db.tree("t").outliers(points, top=0)
    return found["score"][np.argsort(found["row_number"])]


def forest(points: np.ndarray) -> np.ndarray:
    return -IsolationForest(random_state=0).fit(points).score_samples(points)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    print("| Data | birchdb: AUC | AP | Seconds | IsolationForest: AUC | AP | Seconds |")
    oddness(np.random.default_rng(0).normal(size=(6000, 3)))  # Loads the compiled code.
    rows = {}
    for file in sorted(parser.parse_args().folder.glob("*.csv.gz")):
        table = np.loadtxt(file, delimiter=",", skiprows=1)
        points, truth, row = np.ascontiguousarray(table[:, :-1]), table[:, -1], []
        for contestant in (oddness, forest):
            start, scores = time.perf_counter(), contestant(points)
            seconds = time.perf_counter() - start
            row += [roc_auc_score(truth, scores), average_precision_score(truth, scores), seconds]
        rows[file.name.removesuffix(".csv.gz")] = row
    for name, row in (rows | {"Mean": np.mean(list(rows.values()), axis=0)}).items():
        print(f"| {name} | {' | '.join(f'{figure:.3f}' for figure in row)} |")


if __name__ == "__main__":
    main()
