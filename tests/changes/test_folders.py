"""Folders, patterns and lists of files: each file is tracked by itself."""

import shutil

import pandas as pd
import pytest

from birchdb.changes import inputs
from birchdb.changes.parsed import ParsedRows
from birchdb.errors import SourceError
from tests.changes.helpers import append_text, assert_holds, changes, lines, n_labels, points
from tests.changes.test_records import assert_labels_true, save
from tests.sql import query

ROWS = pd.DataFrame(points(1000), columns=["a", "b"])


@pytest.fixture
def read(monkeypatch):
    """The name of each file that is parsed."""
    names, read = [], ParsedRows.read

    def noting(self, batches, name=None, *others):
        names.append((name or self.encoder.source).rpartition("/")[2])
        read(self, batches, name, *others)

    monkeypatch.setattr(ParsedRows, "read", noting)
    return names


def test_a_parquet_folder_gains_and_loses_partitions(db, url, tmp_path):
    folder = tmp_path / "sales"
    places = ["region=b/month=9", "region=b/month=10", "region=a/month=9", "region=a/month=11"]
    for number, place in enumerate(places):
        part = save(ROWS[250 * number : 250 * (number + 1)], folder / place / "part-0.parquet")
        if number == 3:
            shutil.rmtree(folder / places[0])
        run = db.run("t", folder, k=3)
        assert (run.ingested.added, run.columns) == (250, ["a", "b"])
        assert_labels_true(db, url, part)
    for source in (part, shutil.copy(part, tmp_path / "alone.parquet"), ROWS):
        assert db.ingest("t", source).added == 0
    assert_holds(db.tree("t"), ROWS)


@pytest.mark.parametrize("rest", [0, 1000])
def test_only_new_and_changed_files_are_parsed(db, url, tmp_path, read, monkeypatch, rest):
    monkeypatch.setattr(inputs, "_REST_SECONDS", rest)
    folder = tmp_path / "logs"
    for number, name in enumerate(["1.csv", "2.jsonl", "old/3.csv.gz", "4.parquet"]):
        save(ROWS[100 * number : 100 * (number + 1)], folder / name)
    for name in ("README.txt", "_SUCCESS", ".hidden.csv", "5.csv.tmp", "notes.md"):
        (folder / name).write_text("not rows\n")
    (folder / "begun.csv").touch()
    assert db.run("t", folder, k=3).ingested.added == 400
    assert len(read) == 4
    read.clear()
    assert not db.run("t").is_new
    append_text(folder / "1.csv", lines(ROWS[400:500]))
    save(ROWS[500:][["b", "a"]].rename(columns=str.upper), folder / "6.csv")
    assert db.run("t").labelled.labelled == 600
    assert read == ["1.csv", "6.csv"]
    assert_holds(db.tree("t"), ROWS)
    assert n_labels(url) == len(db.tree("t").predict()) == 1000


def test_a_pattern_is_stored_and_a_path_that_exists_is_no_pattern(
    db, url, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(save(ROWS[:100], tmp_path / "[logs]" / "a1.csv").parent)
    save(ROWS[900:], tmp_path / "[logs]" / "b[1].csv")
    assert "100 added" in cli("run", url, "t", "a*.csv", "-k", 3).out
    save(ROWS[100:300], tmp_path / "[logs]" / "a2.csv")
    monkeypatch.chdir(tmp_path)
    assert "200 added" in cli("run", url, "t").out
    assert "100 added" in cli("run", url, "t", "[logs]/a1.csv", "[logs]/b[1].csv").out
    assert "nothing new" in cli("run", url, "t").out
    assert len(cli("predict", url, "t").out.splitlines()) == 201
    assert "matches no files" in cli("run", url, "t", "c*.csv").err
    assert db.tree("t").forget([tmp_path / "[logs]/a1.csv", tmp_path / "[logs]/a2.csv"]) == 300
    assert_holds(db.tree("t"), ROWS[900:])


def test_a_bad_file_is_named_and_nothing_is_added(db, tmp_path):
    db.ingest("t", save(ROWS[:100], tmp_path / "in" / "1.csv").parent)
    save(ROWS[100:200], tmp_path / "in" / "2.csv")
    append_text(save(ROWS[200:300], tmp_path / "in" / "3.csv"), "1,oops\n")
    with pytest.raises(SourceError, match=r"3\.csv, row 101"):
        db.ingest("t")
    assert db.tree("t").n == 100


def test_a_dry_run_sees_that_files_overlap(db, tmp_path):
    for number in range(3):
        save(ROWS[100 * number : 100 * number + 200], tmp_path / "in" / f"{number}.csv")
    assert db.ingest("t", tmp_path / "in", dry_run=True).added == 400
    assert db.trees() == []


def test_keyed_files_are_upserted_in_order_and_once(db, url, tmp_path, read):
    rows, folder = ROWS.assign(id=range(1000)), tmp_path / "deltas"
    save(rows[:500], folder / "day9.csv")
    moved = rows[400:600].assign(a=lambda frame: frame.a + 1)
    save(moved, folder / "day10.csv")
    assert changes(db.run("t", folder, key="id", k=3).ingested) == (600, 100, 0, 0)
    read.clear()
    save(rows[600:], folder / "day11.parquet")
    assert changes(db.run("t").ingested) == (400, 0, 0, 0)
    assert not db.run("t").is_new
    assert read == ["day11.parquet"]
    assert_holds(db.tree("t"), pd.concat([rows[:400], moved, rows[600:]])[["a", "b"]])
    (folder / "day9.csv").unlink()
    assert db.run("t", mode="snapshot", max_delete=1).ingested.deleted == 400
    assert query(url, "SELECT min(id), count(*) FROM t_labels") == [("400", 600)]
