"""`rebuild` beside a first `run` on the same rows: python -m benchmarks.rebuild --help"""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import birchdb
from benchmarks.harness import places, stream

NAMES = [f"c{column}" for column in range(8)]


def _timed(work: Any) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(url: str | None, count: int, key: list[str] | None) -> list[float]:
    """A first run, a rebuild with another budget, and one with another column."""
    with places(url) as (place, folder):
        (address, name), path = place(), Path(folder, "rows.parquet")
        frame = pl.DataFrame(stream("blobs", count, len(NAMES)), NAMES)
        frame.with_columns(id=np.arange(count)).write_parquet(path)
        with birchdb.connect(address) as db:
            first = _timed(lambda: db.run(name, path, columns=NAMES[:-1], key=key, k=8))
            changes: list[dict[str, Any]] = [{"max_entries": 4000}, {"columns": NAMES}]
            return [first, *(_timed(partial(db.tree(name).rebuild, **each)) for each in changes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--url", help="A PostgreSQL database. By default, SQLite.")
    arguments = parser.parse_args()
    measure(arguments.url, 20_000, ["id"])  # Loads the kernels.
    print("tree     first run  other budget  new column")
    for title, key in (("keyless", None), ("keyed", ["id"])):
        seconds = measure(arguments.url, arguments.rows, key)
        print(f"{title:8}" + "".join(f"{each:10.2f} s" for each in seconds))


if __name__ == "__main__":
    main()
