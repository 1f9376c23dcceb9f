"""A cursor that is not the key: updates move their rows, and `maintain` finds the deletions."""

from contextlib import closing
from datetime import datetime, timedelta

import numpy as np
import pytest

import birchdb
from birchdb.changes.cursor import bands, window
from birchdb.changes.parsed import ParsedRows
from birchdb.errors import InvalidValueError, SourceError
from tests.changes.helpers import assert_holds, changes, interrupted, n_labels, points, table_rows
from tests.sql import execute_many, open_plain, query, scalar

ROWS = points(400)
BY_CURSOR = {"table": "e", "cursor": "updated_at"}


@pytest.fixture(autouse=True)
def small_window(monkeypatch):
    monkeypatch.setattr(window, "WINDOW_ROWS", 25)
    monkeypatch.setattr(bands, "BAND_ROWS", 50)


def day(number):
    return str(datetime(2024, 1, 1) + timedelta(days=number))


def make(url, when=day, key="integer", name="e", first=0):
    query(
        url, f"CREATE TABLE {name} (id {key} PRIMARY KEY, updated_at timestamp, a float8, b float8)"
    )
    rows = [(first + i, when(i), *row) for i, row in enumerate(ROWS[:300].tolist())]
    execute_many(url, f"INSERT INTO {name} VALUES (?, ?, ?, ?)", rows)


def update(url, which, when):
    query(url, f"UPDATE e SET a = a + 0.5, updated_at = '{day(when)}' WHERE {which}")


def assert_in_step(db, url):
    assert_holds(db.tree("t"), table_rows(url, "e"))
    assert n_labels(url) == scalar(url, "SELECT count(*) FROM e JOIN t_labels USING (id)")
    assert n_labels(url) == db.tree("t").n


def test_updates_move_their_rows_and_maintain_finds_the_rest(db, url, cli):
    make(url)
    assert db.run("t", k=3, **BY_CURSOR).ingested.mode == "upsert"
    for _ in range(2):  # The second time, the cursor's value stays tied.
        update(url, "id < 40", 400)
        assert changes(db.run("t").ingested) == (0, 40, 0, 0)
    query(url, "INSERT INTO e VALUES (300, NULL, 1, 2)")
    assert changes(db.run("t").ingested) == (1, 0, 0, 0)
    assert_in_step(db, url)
    query(url, "DELETE FROM e WHERE id BETWEEN 100 AND 199", "UPDATE e SET a = 3 WHERE id = 50")
    refused = cli("maintain", url, "t")
    assert (refused.code, db.tree("t").n) == (1, 301)
    assert "--max-delete" in refused.out
    planned = cli("maintain", url, "t", "--max-delete", 1, "--dry-run")
    assert "would take out 100 rows that have left table e" in planned.out
    assert cli("maintain", url, "t", "--max-delete", 1).code == 0
    assert_in_step(db, url)
    query(url, "DELETE FROM e WHERE id < 100")
    assert not db.tree("t").maintain().ok


@pytest.mark.parametrize(
    "unseen", ["DELETE FROM e WHERE id < 3", f"INSERT INTO e VALUES (300, '{day(100)}', 1, 2)"]
)
def test_the_clusters_show_what_maintain_finds(db, url, unseen):
    make(url)
    db.run("t", k=3, **BY_CURSOR)
    query(url, unseen)
    assert not db.run("t").is_new
    assert "recluster" not in str(db.tree("t").maintain().actions)
    assert_in_step(db, url)
    shown = query(url, "SELECT cluster_id, n, a_mean FROM t_clusters ORDER BY 1")
    true = query(
        url,
        """SELECT cluster_id, count(*), avg(a) FILTER (WHERE NOT is_outlier)
        FROM e JOIN t_labels USING (id) GROUP BY 1 ORDER BY 1""",
    )
    np.testing.assert_allclose(np.array(shown, float), np.array(true, float))


@pytest.mark.parametrize("when", [day, lambda _: day(0)], ids=["spread", "tied"])
def test_a_night_reads_about_the_rows_that_changed(db, url, when, monkeypatch):
    make(url, when)
    db.ingest("t", **BY_CURSOR)
    read, counts = ParsedRows.read, []
    monkeypatch.setattr(ParsedRows, "read", lambda r, b: (read(r, b), counts.append(r.n_rows)))
    for night in range(400, 404):
        update(url, f"id % 100 = {night % 100}", night)
        assert db.ingest("t").updated == 3
    assert max(counts[2:]) <= 30


def test_late_commits_and_an_interrupted_night(postgres_url):
    url = postgres_url
    make(url)
    with birchdb.connect(url) as db, closing(open_plain(url)) as slow:
        db.run("t", k=3, batch_size=10, **BY_CURSOR)
        slow.execute(f"BEGIN; UPDATE e SET a = 7, updated_at = '{day(399.99)}' WHERE id = 299")
        update(url, "id < 100", 400)
        with interrupted(at_write=4):
            db.run("t")
        db.run("t")
        slow.execute("COMMIT")
        assert db.run("t").ingested.updated == 1
        assert_in_step(db, url)


def test_a_longer_lookback_finds_late_rows(db, url):
    make(url)
    db.ingest("t", **BY_CURSOR)
    query(url, f"INSERT INTO e VALUES (300, '{day(100)}', 1, 2)")
    assert [db.ingest("t", lookback=span).added for span in ("100d", "400d", None)] == [0, 1, 0]


@pytest.mark.parametrize("options", [{}, {"cursor": "updated_at"}])
def test_a_keyed_table_that_is_renamed(db, url, options):
    make(url, name="old")
    db.run("t", table="old", k=3, **options)
    query(url, "DELETE FROM old WHERE id < 40", "ALTER TABLE old RENAME TO e")
    assert db.run("t", table="e", **options).ingested.added == 0
    assert db.tree("t").maintain().ok
    assert_in_step(db, url)


def test_maintain_keeps_the_rows_of_another_table_and_of_a_given_upsert(db, url):
    make(url)
    make(url, name="shard", first=1000)
    db.ingest("t", **BY_CURSOR)
    db.ingest("t", table="shard", cursor="updated_at")
    db.ingest("u", mode="upsert", **BY_CURSOR)
    query(url, "DELETE FROM e WHERE id < 9")
    assert all(report.ok for report in db.maintain(max_delete=1))
    assert (db.tree("t").n, db.tree("u").n) == (600, 300)


def forget_hashes(url):
    """As format 0001 left a tree."""
    query(url, "DELETE FROM birchdb_bands")


@pytest.mark.parametrize(
    ("key", "which", "is_old"),
    [("integer", 7, False), ("text", 7, False), ("integer", 298, False), ("text", 7, True)],
)
def test_an_appending_tree_stops_at_a_key_met_again_and_converts(db, url, cli, key, which, is_old):
    make(url, key=key)
    before = db.run("t", k=3, mode="append", **BY_CURSOR)
    query(url, "CREATE VIEW mine AS SELECT id, cluster_id FROM t_labels")
    labels = dict(query(url, "SELECT * FROM mine"))
    if is_old:
        forget_hashes(url)
    update(url, f"id = '{which}'", 400)
    for options in ({}, {"as_new": True}):
        with pytest.raises(SourceError, match=r"1 rows of table e have changed.*--mode upsert"):
            db.run("t", **options)
    assert_holds(db.tree("t"), ROWS[:300])
    assert cli("run", url, "t", "--mode", "upsert").code == 0
    assert_in_step(db, url)
    assert dict(query(url, "SELECT * FROM mine")) == labels
    assert scalar(url, "SELECT count(*) FROM t_rows") == 300
    update(url, "id = '8'", 401)
    query(url, "DELETE FROM e WHERE id = '9'")
    assert db.run("t").run_id > before.run_id
    assert db.tree("t").maintain().ok
    assert_in_step(db, url)


def test_many_new_keys_are_not_taken_for_old_ones(db, url):
    make(url, key="text")
    make(url, lambda i: day(300 + i), "text", "more", 1000)
    db.ingest("t", mode="append", **BY_CURSOR)
    query(url, "INSERT INTO e SELECT * FROM more")
    assert db.ingest("t", batch_size=40).added == 300


def test_an_old_tree_without_labels_asks_whether_rows_moved(db, url):
    make(url, key="text")
    db.ingest("t", mode="append", **BY_CURSOR)
    forget_hashes(url)
    query(url, "DELETE FROM e WHERE id = '1'", f"INSERT INTO e VALUES ('x', '{day(400)}', 1, 2)")
    with pytest.raises(SourceError, match="--as-new once"):
        db.ingest("t")
    assert [db.ingest("t", as_new=True).added, db.ingest("t").added] == [1, 0]


@pytest.mark.parametrize("is_labelled", [True, False])
def test_late_rows_behind_an_old_mark_are_recovered(db, url, is_labelled, caplog):
    make(url)
    (db.run if is_labelled else db.ingest)("t", mode="append", **BY_CURSOR)
    forget_hashes(url)
    query(url, f"INSERT INTO e VALUES (300, '{day(5.5)}', 1, 2)")
    report = db.ingest("t")
    assert (report.added, report.late) == ((1, 0) if is_labelled else (0, 1))
    if not is_labelled:
        assert "--mode upsert" in caplog.text
        db.ingest("t", mode="upsert")
    assert_holds(db.tree("t"), table_rows(url, "e"))


@pytest.mark.parametrize("options", [{}, {"categorical": True}])
def test_a_conversion_that_would_lose_much_is_refused(db, url, options):
    make(url)
    db.ingest("t", mode="append", columns="a,b", **BY_CURSOR, **options)
    query(url, "DELETE FROM e WHERE id < 200")
    with pytest.raises(SourceError, match="--max-delete"):
        db.ingest("t", mode="upsert")
    assert (db.tree("t").n, db.ingest("t").mode) == (300, "append")
    assert db.ingest("t", mode="upsert", max_delete=1).mode == "upsert"
    assert db.tree("t").n == 100


def test_an_ageing_tree_converts_once_it_stops_ageing(db, url):
    make(url)
    db.ingest("t", mode="append", **BY_CURSOR)
    db.tree("t").maintain(half_life="30d")
    with pytest.raises(InvalidValueError, match="--half-life 0"):
        db.ingest("t", mode="upsert")
    db.tree("t").maintain(half_life=0)
    db.ingest("t", mode="upsert")
    assert_holds(db.tree("t"), ROWS[:300])


REALS = [*(1767225600 + np.arange(150) * 1.000001), *np.random.default_rng(0).normal(size=150)]


@pytest.mark.parametrize("options", [{}, {"cursor": "id"}, {"mode": "upsert"}])
@pytest.mark.parametrize("is_old", [False, True])
def test_real_keys_keep_their_digits(lite, path, options, is_old):
    query(path, "CREATE TABLE e (id real PRIMARY KEY, a real, b real)")
    rows = [(float(key), *row) for key, row in zip(REALS, ROWS.tolist(), strict=False)]
    execute_many(path, "INSERT INTO e VALUES (?, ?, ?)", rows)
    lite.run("t", table="e", k=3, **options)
    if is_old:
        uncast = "layout = json_set(layout, '$.keys[0].cast', NULL), revision = revision + 1"
        query(path, f"UPDATE birchdb_trees SET {uncast}")
        for table in ["birchdb_labels_1"] + ["birchdb_rows_1"] * ("cursor" not in options):
            query(path, f"UPDATE {table} SET k0 = printf('%!.15g', CAST(k0 AS real))")
    query(path, "INSERT INTO e VALUES (1767225900.000001, 1, 2), (1767225900.000002, 1, 2)")
    assert changes(lite.run("t").ingested) == (2, 0, 0, 0)
    assert_in_step(lite, path)


@pytest.mark.parametrize("options", [{}, {"cursor": "id"}, {"cursor": "updated_at"}])
def test_a_key_repeated_through_inheritance_is_named(postgres_url, options):
    url = postgres_url
    make(url)
    query(url, "CREATE TABLE child () INHERITS (e)")
    with birchdb.connect(url) as db:
        db.ingest("t", table="e", **options)
        query(url, f"INSERT INTO child VALUES (299, '{day(299)}', 1, 2)")
        for tree in "tu":
            with pytest.raises(SourceError, match="key 299 more than once"):
                db.ingest(tree, table="e", **options)


def test_a_sparse_vector_is_read_like_a_dense_one(postgres_url):
    url = postgres_url
    if not query(url, "SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
        pytest.skip("pgvector is not installed")
    extension = "CREATE EXTENSION IF NOT EXISTS vector SCHEMA extensions"
    query(url, "CREATE SCHEMA IF NOT EXISTS extensions", extension)
    query(url, "CREATE TABLE e (id integer PRIMARY KEY, v extensions.sparsevec)")
    query(url, "INSERT INTO e VALUES (1, '{1:1}/3'), (2, '{2:1}/3'), (3, '{3:1}/3')")
    with birchdb.connect(url) as db:
        db.ingest("t", table="e", columns="v")
        assert_holds(db.tree("t"), np.eye(3))
