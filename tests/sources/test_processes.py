"""What reading does to its process: imports, memory and forks."""

import subprocess
import sys

import pytest

from tests.sources.reading import saved

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and fork")

PRELUDE = """
import sys
from birchdb.sources.columns import choose_columns
from birchdb.sources.interface import Selection
from birchdb.sources.open import open_source

def count(source):
    source = open_source(source)
    names = tuple(column.name for column in choose_columns(source.columns()).used)
    return sum(map(len, source.batches(Selection(names))))
"""


def run(code, *arguments):
    command = [sys.executable, "-c", PRELUDE + code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_arrays_and_pandas_need_neither_polars_nor_arrow():
    code = """
print("numpy" in sys.modules)
sys.modules["pyarrow"] = sys.modules["polars"] = None
import pandas
print(count([[1, 2]]), count(pandas.DataFrame({"a": [1, 2], "b": ["x", None]})))
"""
    assert run(code) == ["False", "1 2"]


@linux_only
def test_memory_does_not_grow_with_the_file(tmp_path):
    code = """
count(sys.argv[1])
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""
    line = b",".join([b"12.345678"] * 16) + b"\n"
    peaks = []
    for n_rows in (200_000, 2_000_000):
        path = saved(tmp_path, line * n_rows)
        peaks.append(int(run(code, path)[0]))
        path.unlink()
    assert peaks[1] < 1.25 * peaks[0]


@linux_only
def test_a_forked_child_reads_or_explains_and_never_hangs(tmp_path):
    code = """
import os, signal, polars
polars.read_csv(sys.argv[1]).write_parquet(sys.argv[2])
if os.fork() == 0:
    signal.alarm(30)
    print(count(sys.argv[1]))
    try:
        count(sys.argv[2])
    except ValueError as error:
        print(error)
else:
    os.wait()
"""
    rows, message = run(code, saved(tmp_path, "a,b\n" + "1,2\n" * 5000), tmp_path / "a.parquet")
    assert rows == "5000"
    assert "'spawn'" in message


@linux_only
def test_commands_in_a_child_forked_before_birchdb_has_read_anything(tmp_path):
    code = """
import os, signal, sys, birchdb, polars
database, file = sys.argv[1:]
polars.read_csv(file)
if os.fork() == 0:
    signal.alarm(100)
    from birchdb.cli.main import execute
    codes = [execute([verb, database, "t", file, "--quiet"]) for verb in ("run", "predict")]
    print(codes)
else:
    os.wait()
"""
    file = saved(tmp_path, "a,b\n" + "".join(f"{i},{i % 7}\n" for i in range(5000)))
    command = [sys.executable, "-c", code, tmp_path / "a.db", file]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.splitlines()[-1] == "[0, 1]"
    assert "cannot print labels in a process forked" in done.stderr
