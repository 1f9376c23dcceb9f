"""Append-only tables: ties, late commits and rows that return all count once."""

import shutil
from contextlib import ExitStack, closing
from datetime import datetime, timedelta

import numpy as np
import pytest

import birchdb
from birchdb.changes.cursor import bands, gaps, window
from birchdb.errors import ConflictError, InvalidValueError, SourceError
from tests.changes.helpers import (
    add_rows,
    assert_holds,
    interrupted,
    make_table,
    n_labels,
    points,
    table_rows,
    write_csv,
)
from tests.sql import execute_many, is_postgres, open_plain, query, scalar

ROWS = points(400)


@pytest.fixture(autouse=True)
def small_window(monkeypatch):
    monkeypatch.setattr(window, "WINDOW_ROWS", 25)
    monkeypatch.setattr(bands, "BAND_ROWS", 50)


def minute(number):
    return str(datetime(2024, 1, 1) + timedelta(minutes=int(number)))


def follow(db, url, **options):
    """Run, and hold the tree and its labels to the table."""
    report = db.run("t", k=2, **options).ingested
    rows = table_rows(url, "e")
    assert_holds(db.tree("t"), rows)
    assert (n_labels(url), report.late) == (len(rows), 0)
    return report


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
@pytest.mark.parametrize("column", ["id", "at"])
def test_concurrent_transactions_commit_late(postgres_url, column, key):
    url, random = postgres_url, np.random.default_rng(1)
    query(url, f"CREATE TABLE e (id bigserial {key}, at timestamptz, a float8, b float8)")
    # Each transaction's rows tie in time, and without a key many are equal in every way.
    insert = """INSERT INTO e (at, a, b) SELECT now(), %s + i %% 3, i %% 2
        FROM generate_series(1, %s) i"""
    with birchdb.connect(url) as db, ExitStack() as stack:
        writers = [stack.enter_context(closing(open_plain(url))) for _ in range(3)]
        writers[0].execute(insert, (0, 30))
        follow(db, url, table="e", cursor=column, mode="append")
        for writer in writers:
            writer.execute("BEGIN")
        for step in range(1, 13):
            for writer in random.permutation(writers):
                writer.execute(insert, (step, int(random.choice([1, 7, 150]))))
            ending = "ROLLBACK" if step % 5 == 0 else "COMMIT"
            writers[step % 2].execute(f"{ending} AND CHAIN")
            follow(db, url)
        for writer in reversed(writers):
            writer.execute("COMMIT")
            assert follow(db, url).added or writer is writers[0]
        assert db.tree("t").check() == []
        if key:
            assert scalar(url, "SELECT count(DISTINCT id) FROM t_labels") == db.tree("t").n


@pytest.mark.parametrize("kind", ["integer", "float8", "numeric", "timestamp", "date", "text"])
def test_ties_count_once(db, url, kind):
    value = {
        "timestamp": lambda day: minute(1440 * day),
        "date": lambda day: minute(1440 * day)[:10],
        "text": lambda day: f"day {day}",
        "integer": int,
    }.get(kind, lambda day: day + 0.1)
    query(url, f"CREATE TABLE e (at {kind}, a float8, b float8)")
    for day in (1, 1, 2, 3, 3):
        add_rows(url, "e", [value(day)] * 40, [*ROWS[:20]] * 2)
        assert follow(db, url, table="e", cursor="at", batch_size=15).added == 40


@pytest.mark.parametrize("at_write", [2, 4, 8])
def test_an_interrupted_read_resumes(db, url, at_write):
    query(url, "CREATE TABLE e (id integer, a float8, b float8)")
    add_rows(url, "e", [i // 9 * 2 for i in range(200)], ROWS[:200])
    with interrupted(at_write):
        db.run("t", table="e", cursor="id", batch_size=30, k=2)
    add_rows(url, "e", [1, 1, 3, 44, 45], ROWS[200:205])
    follow(db, url)


def test_rows_beyond_the_lookback_are_counted_once(url, cli):
    query(url, "CREATE TABLE e (at timestamp, a float8, b float8)")
    add_rows(url, "e", map(minute, range(150)), ROWS[:150])
    options = ("--table", "e", "--cursor", "at", "--lookback", "10m", "--batch-size", 25)
    assert cli("ingest", url, "t", *options).code == 0
    add_rows(url, "e", map(minute, [140, 120, 125]), ROWS[150:153])
    query(url, f"DELETE FROM e WHERE at < '{minute(30)}'")  # Clearing old rows must not hide them.
    assert "3 added" in cli("ingest", url, "t").out
    assert "nothing new" in cli("ingest", url, "t").out


def test_rows_in_forgotten_gaps_are_counted(db, url, monkeypatch):
    monkeypatch.setattr(gaps, "MAX_HOLES", 110)
    query(url, "CREATE TABLE e (id integer PRIMARY KEY, a float8, b float8)")
    add_rows(url, "e", range(0, 800, 2), ROWS)
    db.ingest("t", table="e", cursor="id", batch_size=25)
    add_rows(url, "e", [-500, 1, 301, 601], ROWS[:4])
    reports = [db.ingest("t") for _ in range(4)]
    assert [sum(each.added for each in reports), sum(each.late for each in reports)] == [4, 0]


def test_gaps_are_the_integers_not_yet_seen(monkeypatch):
    monkeypatch.setattr(gaps, "MAX_SPANS", 3)
    random = np.random.default_rng(0)
    seen = np.cumsum(random.choice([0, 1, 2, 5, 300], 200)) + 2**62
    unseen = np.setdiff1d(np.arange(seen[0], seen[-1]), seen)
    filled = random.choice(unseen, 50)
    left = gaps.Gaps(np.empty((0, 2), np.int64)).with_those_between(seen).without(filled)
    probed = [*left.holes(), *(i for low, high in left.spans() for i in range(low, high + 1))]
    assert len(left.spans()) == 3
    assert sorted(probed) == np.setdiff1d(unseen, filled).tolist()


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_a_changed_row_is_not_counted_again(db, url, key, caplog):
    make_table(url, "e", ROWS[:50], f"id integer {key}")
    db.ingest("t", table="e", cursor="id")
    query(url, "UPDATE e SET a = 99 WHERE id = 45", "DELETE FROM e WHERE id IN (3, 50)")
    add_rows(url, "e", [51], ROWS[50:51])
    assert db.ingest("t").added == 1
    assert "1 rows of table e have changed" in caplog.text
    assert_holds(db.tree("t"), ROWS[:51])


@pytest.mark.parametrize("count", [5, 100])
def test_a_table_that_starts_again_is_refused_and_a_cleared_one_is_not(db, url, count):
    make_table(url, "e", ROWS[:count], "id integer")
    db.run("t", table="e", cursor="id", k=2)
    query(url, "DELETE FROM e")
    add_rows(url, "e", [1, 2, 3], ROWS[200:203])
    with pytest.raises(SourceError, match="--as-new"):
        db.run("t")
    assert [db.run("t", as_new=True).ingested.added for _ in range(2)] == [3, 0]
    query(url, "DELETE FROM e")
    assert db.run("t").ingested.added == 0
    add_rows(url, "e", [4], ROWS[203:204])
    db.run("t")
    assert_holds(db.tree("t"), [*ROWS[:count], *ROWS[200:204]])
    assert n_labels(url) == count + 4


def test_a_table_is_known_under_another_name(db, url):
    make_table(url, "e", ROWS[:100])
    make_table(url, "shard", ROWS[200:300])
    query(url, "CREATE VIEW v AS SELECT * FROM e", "CREATE VIEW w AS SELECT * FROM e WHERE id < 50")
    follow(db, url, table="e", cursor="id")
    for id_, options in enumerate([{"table": "V"}, {"table": "e"}, {"table": "v"}], 101):
        add_rows(url, "e", [id_], [ROWS[id_]])
        assert follow(db, url, **options).added == 1
    for options in ({"cursor": "id"}, {}):
        assert db.ingest("t", table="w", **options).added == 0
    assert follow(db, url, table="e").added == 0
    assert db.ingest("t", table="shard", cursor="id").added == 100


def test_a_table_is_known_at_another_address(db, url, tmp_path):
    old, new = str(tmp_path / "old.db"), str(tmp_path / "new.db")
    for each in (old, url):
        query(each, "CREATE TABLE e (at timestamp, a numeric, b float8)")
        times = [minute(i * 10).replace(" ", "T") for i in range(100)]
        add_rows(each, "e", times, ROWS[:100].round())
    db.run("t", table="e", source_db=old, cursor="at", k=2)
    shutil.move(old, new)
    assert db.run("t", table="e", source_db=new, cursor="at").ingested.added == 0
    execute_many(url, "INSERT INTO e VALUES (?, 1, 2)", [(times[-1],)])
    assert follow(db, url, table="e", cursor="at").added == 1


def test_a_table_whose_export_was_loaded_is_refused(db, url, tmp_path):
    make_table(url, "e", ROWS[:100], "id integer")
    db.ingest("t", write_csv(tmp_path / "export.csv", ROWS[:80]))
    with pytest.raises(SourceError, match=r"same rows as .*export\.csv"):
        db.ingest("t", table="e", cursor="id")
    assert db.ingest("t", table="e").added == 20


def test_an_export_of_a_followed_table_is_refused(db, url, tmp_path):
    make_table(url, "e", ROWS[:100], "id integer")
    db.ingest("t", table="e", cursor="id")
    with pytest.raises(SourceError, match="same rows as table e"):
        db.ingest("t", write_csv(tmp_path / "export.csv", ROWS[60:20:-1]))
    assert db.ingest("t", write_csv(tmp_path / "other.csv", ROWS[100:200])).added == 100
    assert db.ingest("t", tmp_path / "export.csv", as_new=True).added == 40


def test_missing_values_add_up_over_the_nights(db, url):
    make_table(url, "e", ROWS[:80])
    db.run("t", table="e", cursor="id", k=2)
    add_rows(url, "e", range(81, 96), [[None, None]] * 15)
    assert [db.run("t").ingested.skipped for _ in range(2)] == [15, 0]
    assert n_labels(url) == 95
    add_rows(url, "e", range(96, 106), [[None, None]] * 10)
    with pytest.raises(SourceError, match="25 of the 105 rows"):
        db.run("t")
    assert db.run("t", missing="mean").ingested.added == 10
    assert_holds(db.tree("t"), [*ROWS[:80], *[ROWS[:80].mean(axis=0)] * 10])


def test_cursors_that_cannot_work(db, url):
    make_table(url, "e", ROWS[:50], "id integer")
    db.ingest("t", table="e", cursor="id")
    with pytest.raises(SourceError, match="by the cursor 'id'"):
        db.ingest("t", cursor="a")
    with pytest.raises(InvalidValueError, match="a cursor only appends"):
        db.ingest("u", table="e", cursor="id", key="id", mode="snapshot")
    add_rows(url, "e", [50], ROWS[:1])
    with pytest.raises(SourceError, match="more than once"):
        db.ingest("u", table="e", cursor="id", key="id")
    add_rows(url, "e", [None], ROWS[:1])
    with pytest.raises(SourceError, match="is null"):
        db.ingest("t")


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_a_table_that_loses_its_oldest_rows_is_known_when_renamed(db, url, key, monkeypatch):
    monkeypatch.setattr(window, "WINDOW_ROWS", 10_000)
    make_table(url, "old", ROWS[:250], f"id integer {key}")
    db.run("t", table="old", cursor="id", k=2)
    query(url, "DELETE FROM old WHERE id <= 100", "ALTER TABLE old RENAME TO e")
    add_rows(url, "e", [251], ROWS[250:251])
    assert db.run("t", table="e", cursor="id").ingested.added == 1
    assert_holds(db.tree("t"), ROWS[:251])


def test_a_table_that_may_be_a_counted_one_is_refused(db, url):
    dice = np.random.default_rng(0).integers(0, 2, (2, 100, 2))
    for name, rows in zip("ef", dice, strict=True):
        make_table(url, name, rows)
    db.ingest("t", table="e", cursor="id")
    with pytest.raises(SourceError, match=r"may be chance.*--as-new"):
        db.ingest("t", table="f", cursor="id")
    assert [db.ingest("t", table="f", cursor="id", as_new=True).added for _ in "12"] == [100, 0]


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_months_late_rows_are_counted_and_labelled(db, url, key, monkeypatch):
    monkeypatch.setattr(bands, "COUNTED_ROWS", 10)
    query(url, f"CREATE TABLE e (id integer {key}, at timestamp, a float8, b float8)")
    rows = [(day, minute(1440 * day), *row) for day, row in enumerate(ROWS.tolist())]
    late = rows[100:300:40]
    execute_many(url, "INSERT INTO e VALUES (?, ?, ?, ?)", [r for r in rows if r not in late])
    follow(db, url, table="e", cursor="at", mode="append", batch_size=25)
    execute_many(url, "INSERT INTO e VALUES (?, ?, ?, ?)", late)
    assert [follow(db, url, lookback="400d").added for _ in range(2)] == [5, 0]


def test_a_deletion_does_not_hide_a_late_row(db, url):
    query(url, "CREATE TABLE e (at timestamp, a float8, b float8)")
    add_rows(url, "e", map(minute, range(0, 1000, 10)), ROWS[:100])
    db.ingest("t", table="e", cursor="at")
    query(url, f"DELETE FROM e WHERE at = '{minute(100)}'")
    add_rows(url, "e", [minute(115)], ROWS[100:101])
    with pytest.raises(SourceError, match=r"1 counted rows of table e have gone.*--as-new"):
        db.ingest("t")
    assert [db.ingest("t", as_new=True).added, db.ingest("t").added] == [1, 0]


@pytest.mark.parametrize("count", [20, 200])
def test_a_table_that_is_read_while_empty(db, url, count):
    make_table(url, "e", ROWS[:count])
    db.run("t", table="e", cursor="id", k=2)
    for rows in (ROWS[:count], ROWS[300:310]):  # Loaded again, and then filled anew.
        assert db.ingest("t").added == 0
        query(url, "DELETE FROM e")
        assert db.ingest("t").added == 0
        add_rows(url, "e", range(1, len(rows) + 1), rows)
    with pytest.raises(SourceError, match="--as-new"):
        db.run("t")
    assert [db.run("t", as_new=True).ingested.added for _ in range(2)] == [10, 0]
    assert_holds(db.tree("t"), [*ROWS[:count], *ROWS[300:310]])


def test_rows_that_come_and_go_count_once(lite, path):
    """Whatever part of the rows so far the table shows each night."""
    random, shown = np.random.default_rng(3), set()
    query(path, "CREATE TABLE e (at float8, a float8, b float8)")
    for night in range(1, 13):
        ids = [i for i in range(30 * night) if random.random() < 0.8]
        query(path, "DELETE FROM e")
        add_rows(path, "e", [i + 0.5 for i in ids], ROWS[ids])
        lookback = 1000 if night == 12 else None
        lite.ingest("t", table="e", cursor="at", lookback=lookback, as_new=True)
        shown.update(ids)
        assert lite.tree("t").n <= len(shown)
    query(path, "DELETE FROM e")
    add_rows(path, "e", [i + 0.5 for i in range(360)], ROWS[:360])
    lite.ingest("t")
    assert_holds(lite.tree("t"), ROWS[:360])


CURSORS = {
    "sqlite": {
        "text COLLATE NOCASE": lambda i: f"{'kK'[i % 2]}{i // 7:03}",
        "blob": lambda i: bytes([i // 7, 255]),
    },
    "postgres": {
        "extensions.citext": lambda i: f"{'kK'[i % 2]}{i // 7:03}",
        "bytea": lambda i: bytes([i // 7, 255]),
        "money": lambda i: f"{i // 7 * 100}.25",
        "pg_lsn": lambda i: f"{i // 7:X}/A",
    },
}


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_cursors_are_compared_in_their_own_type(db, url, key):
    if is_postgres(url):  # Off the search path, where its operators are not found by name.
        extension = "CREATE EXTENSION IF NOT EXISTS citext SCHEMA extensions"
        query(url, "CREATE SCHEMA IF NOT EXISTS extensions", extension)
    for n, (kind, value) in enumerate(
        CURSORS["postgres" if is_postgres(url) else "sqlite"].items()
    ):
        query(url, f"CREATE TABLE e{n} (id integer {key}, at {kind}, a float8, b float8)")
        for start, stop in ((0, 100), (100, 100), (100, 130), (130, 130)):
            rows = [(i, value(i), *ROWS[i].tolist()) for i in range(start, stop)]
            execute_many(url, f"INSERT INTO e{n} VALUES (?, ?, ?, ?)", rows)
            assert db.ingest(f"t{n}", table=f"e{n}", cursor="at").added == len(rows), kind


@pytest.mark.parametrize("kind", ["integer", "timestamp", "float8"])
def test_labels_carry_the_cursor_of_rows_without_a_key(db, url, kind, tmp_path):
    value = {"integer": int, "timestamp": minute, "float8": lambda i: 1767225600 + i / 1e6}[kind]
    query(url, f"CREATE TABLE e (id {kind}, a float8, b float8)")
    for ids in (range(0, 300, 2), range(300, 310), [7]):
        add_rows(url, "e", map(value, ids), ROWS[list(ids)])
        follow(db, url, table="e", cursor="id")
    joined = query(url, "SELECT a, b, cluster_id FROM e JOIN t_labels USING (id)")
    assert len(joined) == 161
    assert db.tree("t").predict([row[:2] for row in joined]).tolist() == [row[2] for row in joined]
    db.tree("t").label(write_csv(tmp_path / "other.csv", points(300, seed=5)))
    assert scalar(url, "SELECT count(*) FROM t_labels WHERE id IS NULL") == 300


def test_a_table_as_wide_as_sqlite_allows(lite, path):
    rows = np.random.default_rng(0).normal(size=(12, 1999))
    query(path, f"CREATE TABLE e (id integer, {', '.join(f'v{i} real' for i in range(1999))})")
    for part in (range(8), range(8, 12)):
        values = [(i // 2, *rows[i].tolist()) for i in part]
        execute_many(path, f"INSERT INTO e VALUES ({','.join('?' * 2000)})", values)
        lite.ingest("t", table="e", cursor="id")
    assert_holds(lite.tree("t"), rows)


def test_trees_that_followed_one_table_under_two_names_do_not_merge(db, url):
    make_table(url, "e", ROWS[:100])
    query(url, "CREATE VIEW v AS SELECT * FROM e WHERE id BETWEEN 30 AND 60")
    for tree in "ev":
        db.ingest(tree, table=tree, cursor="id", key="id")
    with pytest.raises(ConflictError, match="count twice"):
        db.merge("e", db.tree("v"))
