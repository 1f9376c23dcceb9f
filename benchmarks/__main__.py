"""The speed targets, beside the peers in one run and on both databases: python -m benchmarks"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import estimator, insert, pipeline, sources, sparse, startup
from benchmarks.harness import STREAMS, Result, stream

DATABASES = ("sqlite", "postgresql")
Url = str | None  # None stands for SQLite.
Compare = Callable[[np.ndarray, str, Url, int], Result]


def _real(file: Path) -> np.ndarray:
    """A CSV's complete rows of numbers, standardised."""
    frame = pl.read_csv(file, null_values="NA", infer_schema_length=None)
    points = frame.select(pl.selectors.numeric()).drop_nulls().to_numpy(order="c").astype(float)
    return (points - points.mean(axis=0)) / np.where(points.std(axis=0) > 0, points.std(axis=0), 1)


def _on_streams(
    asked: argparse.Namespace, compare: Compare, shapes: Iterable[tuple[int, int]], url: Url
) -> Iterator[object]:
    for rows, features in shapes:
        ratios = []
        for kind in asked.streams:
            points = stream(kind, rows, features)
            for dtype in asked.dtypes:
                work = f"{rows:,} x {features} {kind} {dtype}"
                yield (result := compare(points.astype(dtype, copy=False), work, url, asked.rounds))
                ratios.append(result.times_faster)
        spread = f"from {min(ratios):.1f}x to {max(ratios):.1f}x"
        yield f"    median {statistics.median(ratios):.1f}x, {spread}"


def _on_files(asked: argparse.Namespace, compare: Compare, url: Url) -> Iterator[object]:
    if not asked.data:
        yield "    no real files were given with --data"
    for file in asked.data:
        points = _real(file)
        work = f"{len(points):,} x {points.shape[1]} {file.name}"
        yield compare(points, work, url, 3 * asked.rounds)  # They are short, and so unsteady.


def _nightly(asked: argparse.Namespace, part: str, url: Url) -> list[str]:
    """It prints its own lines."""
    options = {"parts": part, "url": url, "rounds": asked.rounds, "keep": asked.keep}
    given = [f"--{name}={value}" for name, value in options.items() if value]
    subprocess.run([sys.executable, "-m", "benchmarks.nightly", *given], check=True)
    return []


def main() -> None:
    Parts = dict[str, tuple[str, Callable[[Url], Iterable[object]]]]
    targets: Parts = {
        "compared": (
            "2x the script at first, 4x with 1% changed, 6x with 100 rows changed",
            lambda url: _nightly(asked, "compared", url),
        ),
        "followed": (
            "100x the script, and within 1.5 times the time on a tenth of the rows",
            lambda url: _nightly(asked, "followed", url),
        ),
        "writes": ("at most twice as long", lambda url: _nightly(asked, "writes", url)),
        "wide": (
            "2x the peers, and 1.5x on PostgreSQL",
            lambda url: _on_streams(asked, insert.bulk_insert, insert.WIDE, url),
        ),
        "real": (
            "1.5x the peers on flights, and 1x on birch3",
            lambda url: _on_files(asked, insert.bulk_insert, url),
        ),
        "faiss": (
            "no slower than faiss, and no more error",
            lambda url: pipeline.beside_faiss(url, asked.rounds),
        ),
        "csv": ("2x the script", lambda url: sources.whole_run(url, rounds=asked.rounds)),
        "growing": ("the 20th batch at most 3 times the 2nd", insert.growing_tree),
        "sparse": ("no more time or memory than scikit-learn", lambda _: sparse.comparisons()),
    }
    others: Parts = {
        "narrow": ("", lambda url: _on_streams(asked, insert.bulk_insert, insert.NARROW, url)),
        "pipeline": (
            "",
            lambda url: _on_streams(asked, pipeline.pipeline, insert.NARROW + insert.WIDE, url),
        ),
        "real-pipeline": ("", lambda url: _on_files(asked, pipeline.pipeline, url)),
        "small": ("", lambda url: [insert.open_and_insert(url), insert.one_row_insert(url)]),
        "estimator": (
            "",
            lambda _: (estimator.describe(kind, rounds=asked.rounds) for kind in asked.streams),
        ),
        "startup": ("", lambda _: startup.comparisons()),
    }
    parts, once = targets | others, ("sparse", "estimator", "startup")
    parser = argparse.ArgumentParser(description=__doc__)
    option = partial(parser.add_argument, nargs="+")
    option("--parts", choices=parts, default=list(targets), help="by default, those with a target")
    option("--databases", choices=DATABASES, default=DATABASES)
    option("--data", type=Path, default=[], help="real CSV files")
    option("--streams", choices=STREAMS, default=STREAMS[:1])
    option("--dtypes", choices=insert.DTYPES, default=insert.DTYPES)
    parser.add_argument("--url", help="a PostgreSQL database, in place of a temporary server")
    parser.add_argument("--keep", type=Path, help="a folder; the nightly job's tables then last")
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    with ExitStack() as cleanup:
        if "postgresql" in asked.databases and not asked.url and set(asked.parts) - set(once):
            from tests.postgres_server import PostgresServer

            asked.url = cleanup.enter_context(PostgresServer(durable=True)).url
        for name in asked.parts:
            target, lines = parts[name]
            for database in [""] if name in once else asked.databases:
                title = f"{name} on {database}" if database else name
                print(f"== {title}" + f" (target: {target})" * bool(target), flush=True)
                start = time.perf_counter()
                for line in lines(asked.url if database == "postgresql" else None):
                    print(line, flush=True)
                print(f"    took {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
