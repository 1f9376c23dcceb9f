"""Whole processes beside bare imports, and the first run ever."""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import stream, take_turns


def _python(*arguments: object, **variables: str) -> Callable[[], str]:
    # An installed package has its bytecode, so these processes may write theirs.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", **variables}
    command = [sys.executable, *map(str, arguments)]
    return lambda: (
        subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stderr
    )


def _compare(baseline: str, commands: dict[str, Callable[[], str]], rounds: int) -> Iterator[str]:
    timings = take_turns({baseline: _python("-c", baseline), **commands}, rounds)
    reference = timings.pop(baseline)
    for name, timing in timings.items():
        yield (
            f"{name:<28}{timing.median * 1e3:7.0f} ms, {reference.times_faster_than(timing):5.2f} "
            f"times `{baseline}` ({reference.median * 1e3:.0f} ms) {timing.result.strip()}"
        )


def comparisons() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        file, database = folder / "small.csv", folder / "small.db"
        np.savetxt(file, stream("blobs", 10_000, 4), "%.4f", ",", header="a,b,c,d", comments="")
        light = {
            "run, unchanged": _python("-m", "birchdb", "run", database, "t", file, "-k", 8),
            "info": _python("-m", "birchdb", "info", database, "t"),
            "--help": _python("-m", "birchdb", "--help"),
        }
        take_turns(light, 2)
        yield from _compare("import sqlalchemy, numpy", light, 15)
        numbers = itertools.count()

        def new_run(**variables: str) -> str:
            new = folder / f"{next(numbers)}.db"
            return _python("-m", "birchdb", "run", new, "t", file, "-k", 8, **variables)()

        heavy = {
            "first run, compiling": lambda: new_run(NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=folder)),
            "run on a new database": new_run,
        }
        yield from _compare("import sklearn.cluster", heavy, 3)
