"""Files and tables from end to end: python -m benchmarks.sources --help"""

import argparse
import gzip
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from sqlalchemy import BigInteger, Column, Double, Integer, MetaData, Table

import birchdb
from benchmarks.harness import places, stream, take_turns
from birchdb.store.db import bulk
from birchdb.store.db.connection import Store

K = 50
FEATURES = 16
_PIECE_ROWS = 500_000
_PEER_SCRIPT = f"""
import sqlite3, sys
import betula_cluster, numpy as np, pandas as pd
points = np.ascontiguousarray(pd.read_csv(sys.argv[1]).to_numpy())
points -= points.mean(axis=0)
points /= points.std(axis=0)
labels = betula_cluster.fit_predict(
    points, {K}, feature="spherical", method="kmeans", max_leaves=5000, n_shards=2
)
address, name = sys.argv[2:]
target = address.replace("://", "+psycopg://", 1) if "://" in address else sqlite3.connect(address)
table = pd.DataFrame({{"row_number": np.arange(1, len(labels) + 1), "cluster_id": labels}})
table.to_sql(name, target, index=False)
"""
# The command, with no record hashed, indexed or stored.
_FORGETFUL_SCRIPT = """
import gc, runpy
gc.disable()  # So that importing these early costs nothing extra.
import numpy as np
from birchdb.changes.append.ledger import Ledger
from birchdb.changes.append.parts import LocalPart
from birchdb.changes.append.prints import Printer
Printer.of = lambda layout, source, selection: Printer(selection, "", ())
Printer.__call__ = lambda *_: np.zeros((1, 1), np.uint64)
LocalPart.prints = lambda *_: np.zeros((1, 3), np.uint64)
Ledger._add = lambda *_: None
gc.enable()
runpy.run_module("birchdb", run_name="__main__")
"""
# A child's peak memory starts at its parent's, so a small process stands between.
_MEASURING_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Comparison(NamedTuple):
    work: str
    value: float
    against: str
    other_value: float
    unit: str = "s"
    target: float | None = None  # The highest ratio that meets it.

    @property
    def ratio(self) -> float:
        return self.value / self.other_value

    def __str__(self) -> str:
        target = "" if self.target is None else f" (target: at most {self.target:.2f})"
        return (
            f"{self.work:<46}{self.value:8.3g} {self.unit:<3}{self.ratio:6.2f} times "
            f"{self.against} ({self.other_value:.3g} {self.unit}){target}"
        )


def _frames(rows: int, features: int = FEATURES) -> Iterator[pl.DataFrame]:
    names = [f"c{column}" for column in range(features)]
    return pl.DataFrame(stream("blobs", rows, features).round(6), names).iter_slices(_PIECE_ROWS)


def _csv(path: Path, rows: int) -> Path:
    pl.concat(_frames(rows)).write_csv(path)
    return path


def _process(*arguments: Any) -> tuple[float, float]:
    """A Python process's seconds and peak megabytes."""
    command = [sys.executable, "-c", _MEASURING_SCRIPT, sys.executable, *map(str, arguments)]
    seconds, peak = map(float, subprocess.check_output(command).split())
    return seconds, peak / (2**20 if sys.platform == "darwin" else 2**10)


def _run(
    url: str | None, file: Path, program: tuple[str, str] = ("-m", "birchdb")
) -> tuple[float, float]:
    with places(url) as (place, _):
        return _process(*program, "run", *place(), file, "-k", K, "--quiet")


def _run_script(url: str | None, file: Path) -> tuple[float, float]:
    with _place(url) as place, tempfile.TemporaryDirectory() as folder:
        return _process("-c", _PEER_SCRIPT, file, url or f"{folder}/new.db", place.name)


def whole_run(url: str | None = None, rows: int = 5_000_000, rounds: int = 3) -> list[Comparison]:
    """`birchdb run` on a CSV: against a script, and its memory against a tenth of the rows."""
    with tempfile.TemporaryDirectory() as folder:
        tenth, file = _csv(Path(folder, "tenth.csv"), rows // 10), _csv(Path(folder, "a.csv"), rows)
        _run(url, tenth)  # Compiles.
        turns = [(_run(url, file), _run_script(url, file), _run(url, tenth)) for _ in range(rounds)]
    ours, theirs, smaller = np.median(turns, axis=0).tolist()
    work, script = f"run on a {rows:,} x {FEATURES} CSV", "pandas and betula-cluster"
    return [
        Comparison(work, ours[0], script, theirs[0], target=0.5),
        Comparison("its peak memory", ours[1], script, theirs[1], "MB", 0.5),
        Comparison("its peak memory", ours[1], "a tenth of the rows", smaller[1], "MB", 1.25),
    ]


def _orders(path: Path, rows: int) -> Path:
    """With two ids and two texts beside the features."""
    random, cities = np.random.default_rng(0), pl.Series(["Paris", "New York", "Lagos", "Lima"])
    pl.concat(_frames(rows)).with_columns(
        order_id=np.arange(rows) + 1000,
        customer_id=random.integers(1, 10**6, rows),
        city=cities.gather(random.integers(0, len(cities), rows)),
        email=pl.format("u{}@example.org", pl.Series(random.integers(0, 10**8, rows))),
    ).write_csv(path)
    return path


def bookkeeping(url: str | None = None, rows: int = 5_000_000, rounds: int = 5) -> list[Comparison]:
    """`birchdb run` on a CSV, against the same run without the records that count rows once."""
    found = []
    for kind, write in {"numbers": _csv, "ids and texts": _orders}.items():
        with tempfile.TemporaryDirectory() as folder:
            half, file = (write(Path(folder, f"{size}.csv"), size) for size in (rows // 2, rows))
            os.sync()  # Or the first commit would wait for the files.
            _run(url, half)  # Compiles.
            forgetful = "-c", _FORGETFUL_SCRIPT
            turns = [(_run(url, file), _run(url, file, forgetful)) for _ in range(rounds)]
            smaller = _run(url, half)
        ours, without = np.median(turns, axis=0).tolist()
        work = f"run on {rows:,} rows of {kind}"
        found += [
            Comparison(work, ours[0], "no bookkeeping", without[0], target=1.15),
            Comparison("its peak memory", ours[1], "half the rows", smaller[1], "MB", 1.25),
        ]
    return found


class _Place:
    """A database, with one table and one tree of the benchmark's own."""

    def __init__(self, db: birchdb.Database, store: Store) -> None:
        self.db, self._store = db, store
        self.name = f"benchmark_{uuid.uuid4().hex[:8]}"
        self.rows = 0

    def add_rows(self, rows: int, features: int) -> None:
        key = Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
        values = (Column(f"c{column}", Double) for column in range(features))
        table = Table(self.name, MetaData(), key, *values)
        with self._store.write() as tx:
            table.create(tx.connection, checkfirst=True)
            for frame in _frames(rows, features):
                columns = {column.name: column.to_numpy() for column in frame}
                bulk.insert_rows(tx, table, {"id": self.rows + np.arange(len(frame)), **columns})
                self.rows += len(frame)

    def sql(self, statement: str) -> None:
        with self._store.write() as tx:
            tx.sql(statement.replace("{table}", self.name))

    def ingest(self, **options: Any) -> Any:
        return self.db.ingest(self.name, table=self.name, **options)


@contextmanager
def _place(url: str | None) -> Iterator[_Place]:
    with tempfile.TemporaryDirectory() as folder:
        address = url or f"{folder}/new.db"
        with birchdb.connect(address) as db, closing(Store(address)) as store:
            place = _Place(db, store)
            db.create_tree(place.name)
            try:
                yield place
            finally:
                if url:
                    db.drop(place.name)
                    place.sql("DROP TABLE IF EXISTS {table}")


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _load_compiled_code() -> None:
    with _place(None) as place:
        place.add_rows(50_000, FEATURES)
        place.ingest()
        place.sql("DELETE FROM {table} WHERE id < 1000")
        place.db.run(place.name, k=K)


def _keyed_costs(url: str | None, rows: int, rounds: int) -> tuple[float, float]:
    with _place(url) as place:
        place.add_rows(rows, FEATURES)
        first, later = _seconds(place.ingest), []
        for night in range(rounds):
            place.sql(f"UPDATE {{table}} SET c0 = c0 + 1 WHERE id % 200 = {night}")
            place.sql(f"DELETE FROM {{table}} WHERE id % 400 = {100 + night}")
            place.add_rows(rows // 400, FEATURES)
            later.append(_seconds(place.ingest))
    return first, statistics.median(later)


def keyed_change(
    url: str | None = None, rows: int = 2_000_000, rounds: int = 3
) -> list[Comparison]:
    """Ingesting a keyed table of which 0.5% is updated, 0.25% deleted and 0.25% new."""
    _load_compiled_code()
    tenth, (first, later) = (_keyed_costs(url, size, rounds) for size in (rows // 10, rows))
    work = f"a 1% change of {rows:,} keyed rows"
    return [
        Comparison(work, later, "the first load", first, target=1 / 3),
        Comparison(work, later, "at a tenth", tenth[1]),
        Comparison(f"the first load of {rows:,} keyed rows", first, "at a tenth", tenth[0]),
    ]


def cursor_cost(
    url: str | None = None, rows: int = 20_000_000, rounds: int = 7
) -> list[Comparison]:
    """10,000 new rows behind a cursor, on a large table and on a hundredth of it."""
    _load_compiled_code()
    with ExitStack() as stack:
        places = [stack.enter_context(_place(url)) for _ in range(2)]
        loads = []
        for place, size in zip(places, (rows, rows // 100), strict=True):
            place.add_rows(size, 2)
            loads.append(_seconds(partial(place.ingest, cursor="id")))

        def night(place: _Place) -> float:
            place.add_rows(10_000, 2)
            return _seconds(place.ingest)

        large, small = np.median([list(map(night, places)) for _ in range(rounds)], axis=0)
    work = f"10,000 rows past a cursor, on {rows:,}"
    return [
        Comparison(work, large, f"on {rows // 100:,}", small, target=1.5),
        Comparison(f"the first load of {rows:,} by a cursor", loads[0], "at a hundredth", loads[1]),
    ]


def _write_gzip(frame: pl.DataFrame, path: Path) -> None:
    path.write_bytes(gzip.compress(frame.write_csv().encode(), 1))


def _write_workbook(frame: pl.DataFrame, path: Path) -> None:
    frame.to_pandas().to_excel(path, index=False)


_WRITERS: dict[str, Callable[[pl.DataFrame, Path], Any]] = {
    "csv": pl.DataFrame.write_csv,
    "csv.gz": _write_gzip,
    "jsonl": pl.DataFrame.write_ndjson,
    "parquet": pl.DataFrame.write_parquet,
    "npy": lambda frame, path: np.save(path, frame.to_numpy(order="c")),
    "xlsx": _write_workbook,
}


def _each_verb(url: str | None, rows: int) -> Iterator[tuple[str, float]]:
    frame = pl.concat(_frames(rows))
    with tempfile.TemporaryDirectory() as folder:
        for kind, write in _WRITERS.items():
            file, count = Path(folder, f"rows.{kind}"), rows // (50 if kind == "xlsx" else 1)
            write(frame[:count], file)
            with _place(url) as place:
                ingest = partial(place.db.ingest, place.name, file)
                yield f"ingest {count:,} rows of {kind}", _seconds(ingest)
        with _place(url) as place:
            tree = place.db.tree(place.name)
            file = shutil.copy(f"{folder}/rows.csv", f"{folder}/growing.csv")
            tree.ingest(file)
            tree.cluster(K)
            yield f"label {rows:,} rows of csv", _seconds(tree.label)
            with open(file, "a") as growing:
                growing.write((frame[:1000] + 1).write_csv(include_header=False))
            yield f"ingest 1,000 rows appended to {rows:,}", _seconds(tree.ingest)
            for kind, data in {"an array": frame.to_numpy(order="c"), "a frame": frame}.items():
                for count, rounds in ((1, 99), (rows, 3)):
                    timing = take_turns({kind: partial(tree.predict, data[:count])}, rounds)
                    yield f"predict {count:,} rows of {kind}", timing[kind].median
        with _place(url) as place:
            tree, file = place.db.tree(place.name), Path(folder, "keyed.csv")
            keyed = frame.with_row_index("key").with_columns(pl.col("key").hash().cast(pl.String))
            keyed.write_csv(file)
            yield (
                f"ingest {rows:,} rows with text keys",
                _seconds(partial(tree.ingest, file, key="key")),
            )
            tree.cluster(K)
            yield f"label {rows:,} keyed rows", _seconds(tree.label)
            pl.concat([keyed[: rows // 100].with_columns(c0=0.0), keyed[rows // 100 :]]).write_csv(
                file
            )
            yield f"ingest {rows:,} with text keys, 1% changed", _seconds(tree.ingest)


def growth(url: str | None = None, rows: int = 1_000_000) -> list[Comparison]:
    """Each format, `label` and `predict`, against a tenth of the rows."""
    _load_compiled_code()
    pairs = zip(list(_each_verb(url, rows // 10)), _each_verb(url, rows), strict=True)
    return [Comparison(work, large, "at a tenth", small) for (_, small), (work, large) in pairs]


def main() -> None:
    parts: dict[str, tuple[Callable[..., list[Comparison]], int]] = {
        "run": (whole_run, 5_000_000),
        "bookkeeping": (bookkeeping, 5_000_000),
        "keyed": (keyed_change, 2_000_000),
        "cursor": (cursor_cost, 20_000_000),
        "growth": (growth, 1_000_000),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--url", help="a PostgreSQL database; new SQLite files by default")
    parser.add_argument("--scale", type=float, default=1, help="a factor on the numbers of rows")
    args = parser.parse_args()
    for name in args.parts:
        part, rows = parts[name]
        print(*part(args.url, round(rows * args.scale)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
