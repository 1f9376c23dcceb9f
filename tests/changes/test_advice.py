"""The ways forward that refusals name lead to the right count."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from birchdb.changes.cursor import bands, window
from birchdb.changes.inputs import Input
from birchdb.errors import ConflictError, InvalidValueError, SourceError
from tests.changes.helpers import add_rows, assert_holds, make_table, points, table_rows, write_csv
from tests.sql import query

ROWS = points(200)
FRAME = pd.DataFrame(ROWS, columns=["a", "b"])


@pytest.fixture(autouse=True)
def small_window(monkeypatch):
    monkeypatch.setattr(window, "WINDOW_ROWS", 25)
    monkeypatch.setattr(bands, "BAND_ROWS", 50)


@pytest.mark.parametrize("name", ["first.csv", "second.csv"])
def test_a_corrected_file_is_rebuilt_with_a_key(url, cli, db, tmp_path, name):
    rows = FRAME.assign(order_id=range(200))
    rows[:150].to_csv(tmp_path / "first.csv", index=False)
    db.run("t", tmp_path / "first.csv", k=2)
    rows.loc[3, "a"] += 1
    rows.to_csv(file := tmp_path / name, index=False)
    assert "`birchdb rebuild` on this source with --key order_id" in cli("run", url, "t", file).err
    assert cli("rebuild", url, "t", file, "--key", "order_id").code == 0
    rows.loc[4, "a"] += 1
    rows.to_csv(file, index=False)
    assert db.run("t", file).ingested.updated == 1
    assert_holds(db.tree("t"), rows[["a", "b"]])


def test_corrections_are_seen_beside_a_deletion(lite, tmp_path):
    lite.ingest("t", file := write_csv(tmp_path / "log.csv", ROWS[:150]))
    edited = ROWS.copy()
    edited[[60, 90]] += 1
    with pytest.raises(SourceError, match=r"row 60 and 1 more.*--as-new"):
        lite.ingest("t", write_csv(file, np.delete(edited, 5, axis=0)))
    assert lite.ingest("t", as_new=True).added == 52


@pytest.mark.parametrize("step", [5, 40, 100])
def test_a_sorted_window_is_not_taken_for_corrections(lite, tmp_path, step):
    rows = points(200 + 3 * step)
    for start in range(0, 4 * step, step):
        lite.ingest("t", write_csv(tmp_path / "log.csv", sorted(rows[start:][:200].tolist())))
    assert_holds(lite.tree("t"), rows)


def test_a_file_that_changes_under_the_reader_is_read_again(lite, tmp_path, monkeypatch):
    file, check = write_csv(tmp_path / "log.csv", ROWS[:100]), Input.require_unchanged

    def rewritten(found):
        write_csv(file, ROWS[::-1])
        check(found)

    with monkeypatch.context() as patch:
        patch.setattr(Input, "require_unchanged", rewritten)
        with pytest.raises(SourceError, match="run again"):
            lite.ingest("t", file)
    assert lite.ingest("t", file).added == 200


def test_trees_that_overlap_are_ingested_into_one(lite):
    lite.ingest("t", FRAME[:120])
    lite.ingest("u", FRAME[100:])
    with pytest.raises(ConflictError, match="into one tree"):
        lite.merge("t", lite.tree("u"))
    lite.ingest("t", FRAME[100:])
    assert_holds(lite.tree("t"), ROWS)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_too_many_missing_values(lite, is_lazy):
    holed = FRAME.assign(c=np.where(np.arange(200) % 2, ROWS[::-1, 0], np.nan))
    source = dd.from_pandas(holed, npartitions=2) if is_lazy else holed
    with pytest.raises(SourceError, match=r"exclude those.*raise"):
        lite.ingest("t", source, columns="a,b,c")
    assert lite.ingest("t", source, exclude="c").added == 200
    assert lite.ingest("u", source, columns="a,b,c", max_missing=0.6).added == 100
    if is_lazy:
        with pytest.raises(InvalidValueError, match="fill the partitions"):
            lite.ingest("v", source, columns="a,b,c", missing="mean")
        source = source.fillna(holed.c.mean())
    options = {} if is_lazy else {"missing": "mean"}
    lite.ingest("v", source, columns="a,b,c", **options)
    assert_holds(lite.tree("v"), holed.fillna(holed.c.mean()))


def test_a_source_is_given_as_the_errors_say(lite, url):
    make_table(url, "e", ROWS)
    tree = lite.create_tree("t")
    with pytest.raises(InvalidValueError, match="give a file, - or --table"):
        tree.ingest()
    with pytest.raises(SourceError, match="use --source-db"):
        tree.ingest("postgresql:///shop")
    assert tree.ingest(table="e", source_db=url).added == 200


def test_a_table_and_its_export(lite, path, tmp_path):
    make_table(path, "e", ROWS[:100], "id integer")
    lite.ingest("t", table="e", cursor="id")
    add_rows(path, "e", range(101, 201), ROWS[100:])
    with pytest.raises(SourceError, match="Read the table instead"):
        lite.ingest("t", export := write_csv(tmp_path / "export.csv", ROWS))
    assert (lite.ingest("t", table="e").added, lite.tree("t").n) == (100, 200)
    lite.ingest("u", export)
    with pytest.raises(SourceError, match=r"without a cursor.*--as-new"):
        lite.ingest("u", table="e", cursor="id")
    assert [lite.ingest("u", table="e", cursor="id", as_new=True).added for _ in "12"] == [200, 0]


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
@pytest.mark.parametrize("is_all", [False, True])
def test_rows_that_change_behind_their_id_are_rebuilt_by_it(lite, path, key, is_all, caplog):
    make_table(path, "e", ROWS[:100], f"id integer {key}")
    lite.run("t", table="e", cursor="id", k=2)
    query(path, "UPDATE e SET a = a + 1" + " WHERE id = 95" * (not is_all))
    if is_all:
        with pytest.raises(SourceError, match=r"birchdb rebuild.*--key id$"):
            lite.run("t")
    else:
        lite.run("t")
        assert "`birchdb rebuild` on the tree with --key id" in caplog.text
    lite.tree("t").rebuild(key="id")
    query(path, "UPDATE e SET a = a + 1 WHERE id = 3")
    assert lite.run("t").ingested.updated == 1
    assert_holds(lite.tree("t"), table_rows(path, "e"))


def test_another_cursor_takes_a_rebuild(lite, path):
    make_table(path, "e", ROWS[:100], "id integer")
    lite.ingest("t", table="e", cursor="id")
    with pytest.raises(SourceError, match=r"keep to that.*birchdb rebuild.*--cursor a"):
        lite.ingest("t", cursor="a")
    add_rows(path, "e", [101], ROWS[100:101])
    assert lite.ingest("t").added == 1
    lite.tree("t").rebuild(cursor="a")
    add_rows(path, "e", [102], ROWS[101:102])
    assert (lite.ingest("t", cursor="a").added, lite.tree("t").n) == (1, 102)


def test_a_doubtful_table_is_loaded_by_its_key(lite, path):
    make_table(path, "e", np.random.default_rng(0).integers(0, 2, (100, 2)))
    lite.ingest("t", table="e", cursor="id")
    query(path, "ALTER TABLE e RENAME TO f", "UPDATE f SET a = 1 - a WHERE id = 99")
    with pytest.raises(SourceError, match="new tree with --key"):
        lite.ingest("t", table="f", cursor="id")
    lite.ingest("u", table="f", key="id")
    assert_holds(lite.tree("u"), table_rows(path, "f"))


def test_late_rows_behind_an_old_mark_without_a_key(lite, path, caplog):
    make_table(path, "e", ROWS[:100], "at float8")
    lite.ingest("t", table="e", cursor="at")
    query(path, "DELETE FROM birchdb_bands", "INSERT INTO e VALUES (5.5, 1, 2)")
    assert lite.ingest("t").late == 1
    assert "`birchdb rebuild --sources-only`" in caplog.text
    lite.tree("t").rebuild(sources_only=True)
    assert_holds(lite.tree("t"), table_rows(path, "e"))


@pytest.mark.parametrize("is_old", [False, True])
def test_updated_rows_of_an_appending_tree_are_converted(lite, path, is_old):
    """All of them, or one of which format 0001 kept no hash."""
    query(path, "CREATE TABLE e (id text PRIMARY KEY, at float8, a float8, b float8)")
    query(path, *(f"INSERT INTO e VALUES ('k{i}', {i}, {ROWS[i, 0]}, {i % 7})" for i in range(60)))
    lite.ingest("t", table="e", cursor="at", mode="append")
    if is_old:
        query(path, "DELETE FROM birchdb_bands")
    query(path, "UPDATE e SET a = a + 1, at = at + 100" + " WHERE id = 'k3'" * is_old)
    with pytest.raises(SourceError, match=r"--as-new.*--mode upsert"):
        lite.ingest("t")
    lite.ingest("t", mode="upsert")
    assert_holds(lite.tree("t"), table_rows(path, "e"))


def test_rounded_real_keys_are_mended_outside_a_dry_run(lite, path):
    make_table(path, "e", ROWS, "id real PRIMARY KEY")
    lite.ingest("t", table="e")
    uncast = "layout = json_set(layout, '$.keys[0].cast', NULL), revision = revision + 1"
    query(path, f"UPDATE birchdb_trees SET {uncast}")
    with pytest.raises(InvalidValueError, match="without --dry-run"):
        lite.ingest("t", dry_run=True)
    assert [lite.ingest("t", dry_run=each).added for each in (False, True)] == [0, 0]
    assert_holds(lite.tree("t"), ROWS)
