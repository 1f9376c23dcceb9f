"""The headline comparisons, beside the peers in one run: python -m benchmarks --help"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import estimator, insert, pipeline, sources, startup
from benchmarks.harness import STREAMS, Result, stream


def _real(file: Path) -> np.ndarray:
    """A CSV's complete rows of numbers, standardised."""
    frame = pl.read_csv(file, null_values="NA", infer_schema_length=None)
    points = frame.select(pl.selectors.numeric()).drop_nulls().to_numpy(order="c").astype(float)
    return (points - points.mean(axis=0)) / np.where(points.std(axis=0) > 0, points.std(axis=0), 1)


def _on_each_input(
    asked: argparse.Namespace, compare: Callable[..., Result], url: str | None
) -> Iterator[object]:
    for rows, features in insert.SHAPES:
        ratios = []
        for kind in asked.streams:
            points = stream(kind, rows, features)
            for dtype in asked.dtypes:
                work = f"{rows:,} x {features} {kind} {dtype}"
                yield (result := compare(points.astype(dtype, copy=False), work, url, asked.rounds))
                ratios.append(result.times_faster)
        spread = f"from {min(ratios):.1f}x to {max(ratios):.1f}x"
        yield f"    median {statistics.median(ratios):.1f}x, {spread}"
    for file in asked.data:
        points = _real(file)
        yield compare(points, f"{len(points):,} x {points.shape[1]} {file.name}", url, asked.rounds)


def main() -> None:
    parts: dict[str, Callable[[], object]] = {
        "insert": lambda: _on_each_input(asked, insert.bulk_insert, asked.url),
        "pipeline": lambda: _on_each_input(asked, pipeline.pipeline, asked.url),
        "estimator": lambda: (
            estimator.describe(kind, rounds=asked.rounds) for kind in asked.streams
        ),
        "small": lambda: [insert.open_and_insert(asked.url), insert.one_row_insert(asked.url)],
        "csv": lambda: sources.whole_run(rounds=asked.rounds),
        "startup": startup.comparisons,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--url", help="a PostgreSQL database for insert, pipeline and small")
    parser.add_argument("--data", nargs="+", type=Path, default=[], help="real CSV files to add")
    parser.add_argument("--streams", nargs="+", choices=STREAMS, default=STREAMS)
    parser.add_argument("--dtypes", nargs="+", choices=insert.DTYPES, default=insert.DTYPES)
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    for name in asked.parts:
        print(f"== {name}", flush=True)
        for line in parts[name]():
            print(line, flush=True)


main()
