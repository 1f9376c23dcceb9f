"""What a partition costs a worker and the driver: python -m benchmarks.partitions"""

import argparse
import pickle
import tempfile
import time
from pathlib import Path

import polars as pl
from distributed import LocalCluster

import birchdb
from benchmarks.harness import stream
from birchdb.changes.dask import tasks, workers

FEATURES = 16


def _write(folder: Path, parts: int, rows: int) -> Path:
    folder.mkdir()
    for number, points in enumerate(
        stream("blobs", parts * rows, FEATURES).reshape(parts, rows, -1)
    ):
        pl.DataFrame(points).write_parquet(folder / f"part.{number:04}.parquet")
    return folder


def costs(db: birchdb.Database, folder: Path, parts: int) -> None:
    """In this process, where the time inside a worker's errand can be told from the driver's."""

    def timed(*arguments: object) -> tasks.Visit:
        start = time.process_time(), time.perf_counter()
        visit = tasks.perform(*arguments)
        spent.append((time.process_time() - start[0], time.perf_counter() - start[1]))
        visits.append(visit)
        return visit

    workers.perform = timed
    tree = db.create_tree("costs")
    for verb, work in {"ingest": tree.ingest, "label": tree.label}.items():
        spent, visits = [], []
        start = time.perf_counter()
        work(folder, scheduler="local")
        driver = time.perf_counter() - start - sum(wall for _, wall in spent)
        sent = sum(len(pickle.dumps(visit)) for visit in visits)
        print(
            f"{verb:7}a partition: worker {sum(cpu for cpu, _ in spent) / parts:.3f} s of CPU, "
            f"driver {driver / parts:.3f} s, {sent / parts / 1e6:.1f} MB sent"
        )
        tree.cluster(50)
    workers.perform = tasks.perform
    tree.drop()


def on_cluster(db: birchdb.Database, folder: Path, address: str, rows: int) -> None:
    start = time.perf_counter()
    db.run("spread", folder, k=50, scheduler=address)
    first = time.perf_counter()
    db.run("spread")
    print(
        f"run on two workers, {rows:,} rows: {first - start:.2f} s; "
        f"again {time.perf_counter() - first:.2f} s"
    )
    db.drop("spread")


def main(url: str | None = None, parts: int = 10, rows: int = 1_000_000) -> None:
    with tempfile.TemporaryDirectory() as name, birchdb.connect(url or Path(name, "a.db")) as db:
        small = _write(Path(name, "small"), parts, rows // 10)
        large = _write(Path(name, "large"), parts, rows)
        db.run("warm", small, k=50, scheduler="local")
        costs(db, large, parts)
        local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 60}
        with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
            db.tree("warm").predict(small, scheduler=cluster.scheduler_address)
            for folder, count in ((small, parts * rows // 10), (large, parts * rows)):
                on_cluster(db, folder, cluster.scheduler_address, count)
        db.drop("warm")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="a PostgreSQL database; a new SQLite file by default")
    parser.add_argument("--parts", type=int, default=10)
    parser.add_argument("--rows", type=int, default=1_000_000, help="in each partition")
    main(**vars(parser.parse_args()))
