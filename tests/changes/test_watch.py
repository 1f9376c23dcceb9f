"""--watch: only logged keys are read, and whatever the log cannot tell is compared in full."""

import logging
from contextlib import closing

import pytest

import birchdb
from birchdb.changes.keyed.tracker import Sync
from birchdb.errors import InvalidValueError, SourceError
from tests.changes.helpers import (
    add_rows,
    assert_holds,
    before_write,
    changes,
    make_table,
    points,
    table_rows,
    write_csv,
)
from tests.sql import execute_many, is_postgres, open_plain, query, scalar
from tests.store.conftest import new_role  # noqa: F401

ROWS = points(60)
AB = "a double precision, b double precision"
MOVE = "UPDATE c SET a = a + 1 WHERE id = 20"


@pytest.fixture
def night(monkeypatch):
    """Sends statements and ingests. Checks the tree, and returns whether the log was enough."""
    in_full, read_in_place = [], Sync._read_in_place
    monkeypatch.setattr(
        Sync, "_read_in_place", lambda *given: in_full.append(1) or read_in_place(*given)
    )

    def run(url, *statements, tree="t", table="c", **options):
        if statements:
            query(url, *statements)
        in_full.clear()
        with birchdb.connect(url) as db:
            run.report = db.ingest(tree, table=table, max_delete=1, **options)
            assert_holds(db.tree(tree), table_rows(url, table))
        return not in_full

    return run


def leftovers(url):
    if not is_postgres(url):
        names = "name GLOB 'birchdb_watch_*' OR name GLOB 'birchdb_changes_*'"
        return query(url, f"SELECT name FROM sqlite_master WHERE {names}")
    here = "current_schema()::regnamespace"
    return query(
        url,
        f"""SELECT proname FROM pg_proc WHERE pronamespace = {here} UNION
        SELECT relname FROM pg_class
        WHERE relnamespace = {here} AND relname ~ '^birchdb_changes'""",
    )


@pytest.mark.parametrize("key", ["id", "shop,id"])
def test_a_watched_tree_is_the_same_as_one_that_is_compared(db, url, key):
    make_table(url, "c", points(3000))
    query(url, "ALTER TABLE c ADD shop text DEFAULT 'north'")
    for name, watch in ("watched", True), ("compared", None):
        db.run(name, table="c", key=key, k=3, max_entries=200, watch=watch)
    moves = [(row[0], row[1], 1 + 7 * i % 3000) for i, row in enumerate(points(900).tolist())]
    execute_many(url, "UPDATE c SET a = ?, b = ? WHERE id = ?", moves[::-1])
    entries = []
    for name in "watched", "compared":
        assert db.run(name).ingested.updated > 800
        entries.append(query(url, f"SELECT n, a_mean, b_mean FROM {name}_entries ORDER BY 1, 2"))
    assert entries[0] == entries[1]


def test_every_kind_of_write_and_alteration(url, night):
    make_table(url, "c", ROWS)
    night(url, watch=True, columns=["a", "b"])
    assert night(url)
    assert night(
        url,
        "UPDATE c SET a = a + 1 WHERE id <= 5",
        "UPDATE c SET b = NULL WHERE id = 6",
        "UPDATE c SET id = 100 WHERE id = 7",
        "DELETE FROM c WHERE id IN (8, 9)",
        "INSERT INTO c VALUES (10, 1, 2), (200, 3, 4) ON CONFLICT (id) DO UPDATE SET a = 9",
        "INSERT INTO c VALUES (201, 5, 6)",
        "DELETE FROM c WHERE id = 201",
        *("BEGIN", "DELETE FROM c", "ROLLBACK"),
    )
    assert changes(night.report) == (2, 6, 4, 1)
    assert scalar(url, "SELECT count(*) FROM birchdb_changes_1") == 0
    empty = "TRUNCATE c" if is_postgres(url) else "DELETE FROM c"
    night(
        url,
        "CREATE TABLE old AS SELECT * FROM c",
        empty,
        "INSERT INTO c VALUES (1, 1, 1), (2, 3, 4)",
    )
    refill = "INSERT INTO c SELECT * FROM old"
    assert not night(url, "DROP TABLE c", f"CREATE TABLE c (id bigint PRIMARY KEY, {AB})", refill)
    assert night(url, MOVE)
    assert not night(url, "ALTER TABLE c DROP b", "ALTER TABLE c ADD b double precision DEFAULT 2")
    renamed = (
        "ALTER TABLE c RENAME id TO other",
        "UPDATE c SET b = other",
        "ALTER TABLE c RENAME other TO id",
    )
    assert not night(url, *renamed)
    assert not night(url, "ALTER TABLE c RENAME TO away", "ALTER TABLE old RENAME TO c")
    assert night(url, MOVE, "DELETE FROM away")
    with birchdb.connect(url) as db:
        db.tree("t").forget(keys=[1])
    assert not night(url)
    query(url, "INSERT INTO c VALUES (NULL, 1, 1)")
    with pytest.raises(SourceError, match="null"):
        night(url)
    night(url, "DELETE FROM c WHERE id IS NULL")
    assert night(url, MOVE)


def test_two_trees_and_the_end_of_each_watch(url, night, cli):
    make_table(url, "c", ROWS)
    assert "(snapshot, watched" in cli("run", url, "t", "--table", "c", "--watch", "-k", 3).out
    night(url, MOVE, tree="u", watch=True)
    assert "1 updated (dry run" in cli("ingest", url, "t", "--dry-run", "--no-watch").out
    assert night(url)
    assert night(url, MOVE, tree="u")
    assert cli("rebuild", url, "t", "--columns", "b,a").code == 0
    assert "Watched: table c" in cli("info", url, "t").out
    assert "watched" not in cli("run", url, "t", "--no-watch").out
    assert night(url, MOVE, tree="u")
    with birchdb.connect(url) as db:
        db.tree("u").drop()
    assert leftovers(url) == []
    assert not night(url, MOVE, tree="u")


def test_refusals_leave_nothing(db, url, tmp_path):
    make_table(url, "c", ROWS)
    make_table(url, "bare", ROWS, "n bigint")
    query(url, "CREATE VIEW v AS SELECT * FROM c", "UPDATE c SET a = NULL WHERE id > 30")
    for options, message in (
        ({"table": "v", "key": "id"}, "it is a view"),
        ({"query": "SELECT * FROM c", "key": "id"}, "own database"),
        ({"source": write_csv(tmp_path / "c.csv", ROWS)}, "own database"),
        ({"table": "bare"}, "no key"),
        ({"table": "c", "cursor": "b"}, "needs no cursor"),
        ({"table": "c"}, "max-missing"),
    ):
        with pytest.raises(InvalidValueError, match=message):
            db.run("t", watch=True, **options)
        assert (db.trees(), leftovers(url)) == ([], [])


def test_guards_count_the_whole_table(db, url):
    make_table(url, "c", ROWS)
    db.ingest("t", table="c", cursor="b", columns=["a", "b"])
    assert db.ingest("t", watch=True).mode == "snapshot"
    query(url, "UPDATE c SET a = NULL WHERE id <= 12")
    assert changes(db.ingest("t")) == (0, 0, 12, 12)
    query(url, "UPDATE c SET a = NULL WHERE id = 13")
    with pytest.raises(SourceError, match="13 of the 60 rows"):
        db.ingest("t")
    assert changes(db.ingest("t", missing="zero")) == (12, 1, 0, 0)
    query(url, "DELETE FROM c WHERE id > 47")
    with pytest.raises(SourceError, match="has 47 rows, and lacks 13 of the 60"):
        db.ingest("t")


def test_a_write_during_the_run_waits_for_the_next(url, night):
    make_table(url, "c", ROWS)
    with birchdb.connect(url) as db:
        for options in {"table": "c", "watch": True}, {}:
            with before_write(2, lambda: query(url, MOVE)):
                db.ingest("t", **options)
            assert night(url)
            assert changes(night.report) == (0, 1, 0, 0)
            query(url, MOVE)


def test_maintain_reports_what_the_log_lacks(db, url):
    make_table(url, "c", ROWS)
    tree = db.run("t", table="c", watch=True, k=3) and db.tree("t")
    query(url, MOVE, "DELETE FROM c WHERE id = 1", "DELETE FROM birchdb_changes_1")
    query(url, "UPDATE c SET b = 0 WHERE id = 2")
    assert "make up for 2 changes to table c that its triggers missed" in tree.maintain().actions
    assert_holds(tree, table_rows(url, "c"))
    query(url, MOVE)
    assert "missed" not in str(tree.maintain().actions)


@pytest.mark.parametrize(
    ("columns", "index", "is_logged"),
    [
        ("id integer PRIMARY KEY, mail text UNIQUE COLLATE NOCASE, {})", "", True),
        (
            "id text PRIMARY KEY, mail text, {}, UNIQUE (mail COLLATE NOCASE)) WITHOUT ROWID",
            "",
            True,
        ),
        ("id real PRIMARY KEY, mail text, {})", "(lower(mail))", False),
        ("id integer PRIMARY KEY, mail text, {})", "(mail COLLATE NOCASE) WHERE a < 99", False),
    ],
)
def test_sqlite_replaces_rows_through_other_indexes(path, night, columns, index, is_logged):
    query(path, f"CREATE TABLE c ({columns.format(AB)}")
    query(path, f"CREATE UNIQUE INDEX mails ON c {index}" if index else "SELECT 1")
    rows = [(i, f"m{i}", *row) for i, row in enumerate(ROWS.tolist())]
    execute_many(path, "INSERT INTO c VALUES (?, ?, ?, ?)", rows)
    night(path, watch=True)
    assert night(path, "REPLACE INTO c VALUES (1, 'new', 5, 5)", "DELETE FROM c WHERE id = 9")
    assert night(path, "REPLACE INTO c VALUES (100, 'M2', 5, 5)") == is_logged
    assert night(path, "UPDATE OR REPLACE c SET mail = 'M3' WHERE id = 4") == is_logged
    assert night(path, "UPDATE OR REPLACE c SET id = 5 WHERE id = 6")


def test_sqlite_rowids_collations_and_triggers_made_again(path, night, caplog):
    query(path, f"CREATE TABLE c (id text PRIMARY KEY COLLATE NOCASE, {AB})")
    add_rows(path, "c", [f"k{i}" for i in range(60)], ROWS)
    night(path, watch=True)
    assert night(
        path, "REPLACE INTO c VALUES ('K1', 1, 1)", "UPDATE c SET id = 'K2' WHERE id = 'k2'"
    )
    assert night(path, "REPLACE INTO c (rowid, id, a, b) VALUES (9, 'x', 2, 2)")
    assert night(path, "UPDATE OR REPLACE c SET oid = 20 WHERE id = 'x'")
    again = scalar(path, "SELECT sql FROM sqlite_master WHERE name = 'birchdb_watch_1_update'")
    assert not night(path, "DROP TRIGGER birchdb_watch_1_update", "UPDATE c SET a = -a", again)
    stops = "CREATE TRIGGER stops AFTER UPDATE ON c BEGIN SELECT RAISE(IGNORE); END"
    night(path, stops)
    assert not night(path, "UPDATE c SET a = -a")
    assert "can no longer be watched" in caplog.text


def test_cascades_and_composite_keys(url, night):
    query(
        url,
        "CREATE TABLE shops (shop text PRIMARY KEY)",
        "INSERT INTO shops VALUES ('x'), ('y'), ('z''\"\\')",
        f"""CREATE TABLE c ("the ""shop?" text REFERENCES shops ON DELETE CASCADE ON UPDATE CASCADE,
            k0 integer, {AB}, PRIMARY KEY ("the ""shop?", k0))""",
    )
    shops = ["x", "y", "z'\"\\"]
    rows = [(shops[i % 3], i // 3, *row) for i, row in enumerate(ROWS.tolist())]
    execute_many(url, "INSERT INTO c VALUES (?, ?, ?, ?)", rows)
    night(url, watch=True)
    enforce = "SELECT 1" if is_postgres(url) else "PRAGMA foreign_keys = on"
    cascades = "DELETE FROM shops WHERE shop = 'x'", "UPDATE shops SET shop = 'w' WHERE shop > 'z'"
    assert night(url, enforce, *cascades)
    assert changes(night.report) == (20, 0, 40, 0)


def test_postgres_late_commits_replicas_and_disabled_triggers(postgres_url, night, caplog):
    url = postgres_url
    make_table(url, "c", ROWS)
    with closing(open_plain(url)) as late:
        late.execute(f"BEGIN; {MOVE}")
        with birchdb.connect(url, lock_timeout=0.2) as db, pytest.raises(birchdb.LockTimeoutError):
            db.create_tree("t").ingest(table="c", watch=True)
        late.execute("COMMIT")
        night(url, watch=True)
        late.execute(f"BEGIN; SAVEPOINT s; {MOVE}; RELEASE s")
        assert night(url, "DELETE FROM c WHERE id = 1")
        late.execute("COMMIT")
    assert night(url, "VACUUM ANALYZE c")
    assert changes(night.report) == (0, 1, 0, 0)
    replica = "SET session_replication_role = replica"
    assert night(url, replica, "UPDATE c SET id = -id WHERE id < 5", "DELETE FROM c WHERE id = 9")
    off, on = (f"ALTER TABLE c {each} TRIGGER ALL" for each in ("DISABLE", "ENABLE"))
    assert not night(url, off, MOVE, on)
    assert night(url, replica, MOVE)
    assert not night(url, "ALTER TABLE c ALTER a TYPE float8 USING a * 2")
    away = "ALTER TABLE birchdb_changes_1 RENAME TO away", MOVE
    assert not night(url, *away, "ALTER TABLE away RENAME TO birchdb_changes_1")
    assert not night(url, "DROP TABLE birchdb_changes_1", MOVE)
    assert night(url, MOVE)
    assert not [each for each in caplog.records if each.levelno > logging.INFO]


def test_postgres_partitions(postgres_url, night):
    url = postgres_url
    query(
        url,
        f"CREATE TABLE c (id bigint PRIMARY KEY, {AB}) PARTITION BY RANGE (id)",
        "CREATE TABLE low PARTITION OF c FOR VALUES FROM (0) TO (30)",
        "CREATE TABLE high PARTITION OF c FOR VALUES FROM (30) TO (200)",
    )
    add_rows(url, "c", range(60), ROWS)
    night(url, watch=True)
    night(url, tree="u", table="low", watch=True)
    night(url)
    assert night(
        url, "UPDATE c SET id = id + 100 WHERE id < 3", "UPDATE high SET a = 0 WHERE id = 40"
    )
    assert night(url, MOVE, tree="u", table="low")
    more = "CREATE TABLE top PARTITION OF c FOR VALUES FROM (200) TO (300)"
    assert not night(url, more, "INSERT INTO top VALUES (200, 1, 1)")
    assert night(url, "INSERT INTO top VALUES (201, 1, 1)")
    assert not night(url, "ALTER TABLE c DETACH PARTITION high")


def test_postgres_other_roles_and_their_settings(postgres_url, night, new_role):  # noqa: F811
    url, (role, as_role) = postgres_url, new_role(TimeZone="'Asia/Tokyo'", DateStyle="German")
    query(
        url,
        f"CREATE TABLE c (at timestamptz PRIMARY KEY, {AB})",
        "INSERT INTO c SELECT to_timestamp(i * 1e5), i, i * i FROM generate_series(1, 30) i",
        f"GRANT ALL ON c TO {role}",
        *(
            f"ALTER DEFAULT PRIVILEGES IN SCHEMA {scalar(url, 'SELECT current_schema()')} "
            f"GRANT ALL ON {kind} TO {role}"
            for kind in ("TABLES", "FUNCTIONS")
        ),
    )
    night(url, watch=True)
    query(as_role, "DELETE FROM c WHERE a < 3", "UPDATE c SET b = 0 WHERE a = 9")
    assert night(url)
    assert changes(night.report) == (0, 1, 2, 0)
    rights = """SELECT has_table_privilege('birchdb_changes_1', 'SELECT, INSERT, DELETE'),
        has_function_privilege('birchdb_watch_1()', 'EXECUTE')"""
    assert query(as_role, rights) == [(False, False)]
