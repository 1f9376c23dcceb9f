"""Each stated limit, at and past its bound, in a process with little memory and time to spare."""

import gzip
import resource
import sys

import numpy as np
import pytest

import birchdb
from birchdb import limits
from tests.durability.processes import Child, command, require_refusal
from tests.durability.scenarios import TREE, blobs, write_csv

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")


def capped(work, *arguments, megabytes=600, seconds=10):
    """Seconds of processor time, which a busy machine does not use up."""

    def limited():
        with open("/proc/self/statm") as sizes:
            most = int(sizes.read().split()[0]) * resource.getpagesize() + megabytes * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
        return work(*arguments)

    return Child(limited).result()


@pytest.fixture(scope="module", autouse=True)
def compiled(tmp_path_factory):
    """So that compiling does not count against the caps."""
    folder = tmp_path_factory.mktemp("warm")
    source = write_csv(folder / "rows.csv", blobs(60, 1))
    assert command("run", folder / "a.db", TREE, source, "-k", 3).code == 0
    assert command("run", folder / "a.db", "wide", np_file(folder, 40, 200), "-k", 3).code == 0


def np_file(folder, rows, features):
    np.save(folder / "rows.npy", np.random.default_rng(0).normal(size=(rows, features)))
    return folder / "rows.npy"


@pytest.mark.parametrize("features", [4096, limits.MAX_FEATURES])
def test_the_widest_rows_work(database_url, tmp_path, features):
    source = np_file(tmp_path, 12, features)
    result = capped(command, "run", database_url, TREE, source, "-k", 3, seconds=60)
    assert result.code == 0, result
    with birchdb.connect(database_url) as db:
        assert db.tree(TREE).entries().mean.shape == (12, features)


def test_the_longest_names_and_keys_work(database_url, tmp_path):
    name, column = "é" * limits.MAX_TREE_NAME_LENGTH, "c" * limits.MAX_COLUMN_NAME_LENGTH
    keys = [np.random.default_rng(row).bytes(limits.MAX_KEY_BYTES // 2).hex() for row in range(9)]
    lines = [f"id,{column}", *(f"{key},{row % 3}" for row, key in enumerate(keys))]
    (tmp_path / "rows.csv").write_text("\n".join(lines) + "\n")
    result = command("run", database_url, name, tmp_path / "rows.csv", "--key", "id", "-k", 3)
    assert result.code == 0, result


def wide_csv(features):
    header = ",".join(f"c{position}" for position in range(features))
    return f"{header}\n{','.join('1' * features)}\n{','.join('2' * features)}\n".encode()


PAST_A_LIMIT = {
    "features.csv": (lambda: wide_csv(limits.MAX_FEATURES + 1), "16,384"),
    "columns.csv": (lambda: wide_csv(500_000), "16,384"),
    "name.csv": (lambda: b"c" * (limits.MAX_COLUMN_NAME_LENGTH + 1) + b"\n1\n2\n", "1,000"),
    "vector.jsonl": (lambda: b'{"v": [' + b"1," * 1_000_000 + b"1]}\n", "16,384"),
    "line.csv": (lambda: b"a,b\n1,2\n3," + b"4" * (limits.MAX_LINE_BYTES + 1), "16 MiB"),
    "gigabytes.csv.gz": (lambda: gzip.compress(b"1" * 2**20) * 4000, "16 MiB"),
}


@pytest.mark.parametrize("file", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused(tmp_path, file):
    content, limit = PAST_A_LIMIT[file]
    (tmp_path / file).write_bytes(content())
    result = capped(command, "run", tmp_path / "a.db", TREE, tmp_path / file, "--quiet")
    require_refusal(result, limit)
    assert len(result.err) < 1000
    assert not (tmp_path / "a.db").exists()


def test_options_and_arrays_past_a_limit_are_refused(tmp_path):
    def attempts():
        (tmp_path / "keys.csv").write_text(f"id,a\n{'k' * (limits.MAX_KEY_BYTES + 1)},1\nb,2\n")
        with birchdb.connect(tmp_path / "a.db") as db:
            tree = db.create_tree(TREE)
            for limit, attempt in (
                ("16,384", lambda: tree.insert(np.broadcast_to(0.0, (2, 10**9)))),
                ("1,000", lambda: tree.ingest(tmp_path / "keys.csv", key="id")),
                ("48", lambda: db.create_tree("n" * 10**7)),
                ("10,000", lambda: tree.run(blobs(9, 1), k=limits.MAX_CLUSTERS + 1)),
                ("10,000", lambda: tree.run(blobs(9, 1), k=range(2, 10**12))),
            ):
                with pytest.raises(birchdb.InvalidValueError, match=limit):
                    attempt()
            assert tree.n == 0

    capped(attempts)
