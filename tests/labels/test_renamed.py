"""Labels follow a source that is renamed."""

from contextlib import nullcontext

import pytest

from birchdb.changes.append import counting
from birchdb.changes.cursor.tracker import _Follow
from tests.labels.truth import (
    assert_all_published,
    rows,
    saved,
    table_rows,
    wrong_by_key,
    wrong_by_number,
)
from tests.sql import execute_many, query

RENAME, PURGE = "ALTER TABLE {} RENAME TO e", "DELETE FROM {} WHERE id <= 100"


def grow(url, table, night, key=""):
    query(url, f"CREATE TABLE IF NOT EXISTS {table} (id integer {key}, a float8, b float8)")
    frame = rows(200, night, first=200 * night + 1)
    execute_many(url, f"INSERT INTO {table} VALUES (?, ?, ?)", frame.itertuples(index=False))


def sources(url):
    return dict(query(url, "SELECT source, count(*) FROM t_labels GROUP BY 1"))


def assert_labelled(url, tree, table, key="", cursor=None):
    frame = table_rows(url, table)
    assert key or sources(url).keys() == {f"table {table}"}
    if key or cursor:
        assert not wrong_by_key(url, tree, frame)
    else:
        assert not wrong_by_number(url, tree, frame, f"table {table}")
    assert_all_published(url)


@pytest.mark.parametrize("key", ["", "PRIMARY KEY"])
@pytest.mark.parametrize("cursor", [None, "id"])
@pytest.mark.parametrize(
    "nights",
    [[[RENAME], [PURGE]], [[PURGE], [RENAME]], [[PURGE, RENAME]]],
    ids=["rename first", "purge first", "at once"],
)
def test_a_table_is_renamed_and_purged(db, database_url, caplog, key, cursor, nights):
    url, table, options = database_url, "e_old", {"cursor": cursor, "mode": "append"}
    grow(url, table, 0, key)
    db.run("t", table=table, k=5, **options)
    tree = db.tree("t")
    for night, statements in enumerate(nights, 1):
        query(url, *(each.format(table) for each in statements))
        table = "e" if RENAME in statements else table
        grow(url, table, night)
        assert db.run("t", table=table, **options).ingested.added == 200
        assert_labelled(url, tree, table, key, cursor)
    for step in (lambda: tree.cluster(k=3), tree.rollback, lambda: tree.run(k=2, relabel="all")):
        step()
        assert_labelled(url, tree, table, key, cursor)
    assert tree.n == 200 + 200 * len(nights)
    # With a key and no cursor, the purged rows keep labels that cannot be renewed.
    assert (key and not cursor) or "cannot be read again" not in caplog.text


@pytest.mark.parametrize("cursor", [None, "id"])
def test_a_rename_alone_labels_nothing_and_spares_a_rollback(db, database_url, cursor):
    url = database_url
    grow(url, "old", 0)
    db.run("t", table="old", cursor=cursor, k=5)
    db.tree("t").cluster(k=3)
    query(url, RENAME.format("old"))
    db.ingest("t", table="e", cursor=cursor, dry_run=True)
    assert sources(url) == {"table old": 200}
    assert db.run("t", table="e", cursor=cursor).labelled.labelled == 0
    db.tree("t").rollback()
    assert_labelled(url, db.tree("t"), "e", cursor=cursor)


@pytest.mark.parametrize("cursor", [None, "id"])
def test_a_table_that_was_labelled_under_its_new_name_first(db, database_url, cursor):
    url = database_url
    grow(url, "old", 0)
    db.run("t", table="old", cursor=cursor, k=5)
    query(url, RENAME.format("old"), PURGE.format("e"))
    grow(url, "e", 1)
    db.tree("t").label(table="e")
    db.run("t", table="e", cursor=cursor)
    assert_labelled(url, db.tree("t"), "e", cursor=cursor)


@pytest.mark.parametrize("cursor", [None, "id"])
def test_a_new_table_takes_the_old_name(db, database_url, cursor):
    url = database_url
    grow(url, "e", 0)
    db.run("t", table="e", cursor=cursor, k=5)
    query(url, "ALTER TABLE e RENAME TO e_2023")
    grow(url, "e", 1)
    for table in ("e_2023", "e"):
        db.run("t", table=table, cursor=cursor)
    db.tree("t").cluster(k=3)
    assert (db.tree("t").n, sources(url)) == (400, {"table e_2023": 200, "table e": 200})
    for table in ("e_2023", "e"):
        assert not wrong_by_number(url, db.tree("t"), table_rows(url, table), f"table {table}")


@pytest.mark.parametrize("cursor", [None, "id"])
@pytest.mark.parametrize("statements", [[], [PURGE]])
def test_labels_that_an_earlier_release_left_under_the_old_name(
    db, database_url, monkeypatch, cursor, statements
):
    url = database_url
    grow(url, "old", 0)
    db.run("t", table="old", cursor=cursor, k=5)
    query(url, RENAME.format("old"))
    with monkeypatch.context() as patch:
        patch.setattr(counting, "_has_moved", lambda *_: False)
        patch.setattr(_Follow, "_rename", lambda *_: nullcontext())
        db.run("t", table="e", cursor=cursor)
    assert sources(url) == {"table old": 200}
    query(url, "SELECT 1", *(each.format("e") for each in statements))
    db.run("t", k=3)
    assert_labelled(url, db.tree("t"), "e", cursor=cursor)


def test_a_table_takes_the_name_of_one_that_was_dropped(db, database_url):
    url = database_url
    for night, table in enumerate(["e", "staging"]):
        grow(url, table, night)
        db.run("t", table=table, k=5)
    query(url, "DROP TABLE e", RENAME.format("staging"))
    assert db.run("t", table="e").ingested.added == 0
    assert_labelled(url, db.tree("t"), "e")


def test_a_renamed_table_is_emptied_and_filled(db, database_url):
    url = database_url
    grow(url, "old", 1)
    db.run("t", table="old", k=5)
    query(url, RENAME.format("old"))
    db.run("t", table="e")
    query(url, "DELETE FROM e")
    grow(url, "e", 2)
    assert db.run("t").ingested.added == 200
    assert_labelled(url, db.tree("t"), "e")


def test_a_table_that_is_still_there_keeps_the_labels_of_its_other_rows(db, database_url):
    url = database_url
    grow(url, "old", 0)
    db.run("t", table="old", k=5)
    query(url, "CREATE TABLE e AS SELECT * FROM old WHERE id > 50")
    grow(url, "e", 1)
    db.run("t", table="e")
    assert sources(url) == {"table old": 50, "table e": 350}


def test_a_file_is_moved_and_then_rolls(db, database_url, tmp_path):
    url, frame = database_url, rows(400)
    old = saved(frame[:200], tmp_path / "old.csv")
    db.run("t", old, k=5)
    db.run("t", copy := saved(frame[:200], tmp_path / "copy.csv"))
    assert sources(url) == {str(old): 200}
    copy.unlink()
    new = old.rename(tmp_path / "new.csv")
    assert db.run("t", new).labelled.labelled == 0
    assert sources(url) == {str(new): 200}
    db.run("t", saved(frame[100:], new), k=3)
    assert (db.tree("t").n, sources(url)) == (400, {str(new): 300})
    assert not wrong_by_number(url, db.tree("t"), frame[100:], new)


def test_a_file_is_renamed_in_its_folder(db, database_url, tmp_path):
    (folder := tmp_path / "in").mkdir()
    first = saved(rows(200), folder / "a.csv")
    db.run("t", folder, k=5)
    first = first.rename(folder / "a_done.csv")
    second = saved(rows(100, 1, first=201), folder / "b.csv")
    db.run("t", k=3)
    assert sources(database_url) == {str(first): 200, str(second): 100}
    assert not wrong_by_number(database_url, db.tree("t"), rows(200), first)


def test_a_copy_takes_over_the_labels_when_the_original_goes(db, database_url, tmp_path):
    (folder := tmp_path / "in").mkdir()
    first = saved(rows(200), folder / "a.csv")
    db.run("t", folder, k=5)
    copy = saved(rows(200), folder / "b.csv")
    for _ in range(2):
        db.run("t")
    assert sources(database_url) == {str(first): 200}
    first.unlink()
    assert db.run("t").ingested.added == 0
    assert sources(database_url) == {str(copy): 200}
    assert not wrong_by_number(database_url, db.tree("t"), rows(200), copy)


@pytest.mark.parametrize("cursor", [None, "id"])
def test_as_new_does_not_count_a_renamed_table_again(db, database_url, cursor):
    url = database_url
    grow(url, "old", 0)
    db.run("t", table="old", cursor="id", k=5)
    query(url, "DELETE FROM old WHERE id BETWEEN 20 AND 60")
    grow(url, "old", 1)
    query(url, RENAME.format("old"))
    assert db.run("t", table="e", cursor=cursor, as_new=True).ingested.added == 200
    assert db.tree("t").n == 400
