"""PostgreSQL as it is really run: under a role's settings, timeouts, schemas and row security."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import Column, Integer, MetaData, Table, make_url

import birchdb
from birchdb.store.db import job_locks
from birchdb.store.db.connection import Duty, Store
from tests.durability.processes import Child, command, require_refusal
from tests.durability.scenarios import TREE, blobs, fill_table
from tests.durability.taps import tapped
from tests.durability.trials import require_totals
from tests.sql import open_plain, query, scalar
from tests.store.readers import reader_arriving

ODD_SETTINGS = {
    "DateStyle": "'SQL, DMY'",
    "TimeZone": "'Asia/Kathmandu'",
    "IntervalStyle": "sql_standard",
    "extra_float_digits": -10,
    "bytea_output": "escape",
    "standard_conforming_strings": "off",
    "default_transaction_isolation": "serializable",
}


def timeouts(url, span):
    limits = "^(statement|transaction|idle_session|idle_in_transaction_session)_timeout"
    names = [row[0] for row in query(url, f"SELECT name FROM pg_settings WHERE name ~ '{limits}'")]
    return dict.fromkeys(names, f"'{span}'")


def points(url):
    return np.array(query(url, "SELECT a, b FROM points"))


def test_a_roles_settings_change_nothing(postgres_url, new_role):
    _, odd_url = new_role(**ODD_SETTINGS)
    rows = """SELECT timestamptz '2024-03-01 00:00+00' + i * interval '7 hours' AS at,
        i / 7.0::float8 + 0.1234567890123 AS code, (i % 3) * 10 + sin(i) AS a
        FROM generate_series({}, {}) i"""
    query(odd_url, f"CREATE TABLE events AS {rows.format(1, 90)}")
    trees = {"keyed": ["--key", "at,code"], "log": ["--cursor", "at", "--columns", "a"]}
    for name, options in trees.items():
        assert command("run", odd_url, name, "--table", "events", "-k", 3, *options).code == 0
    for url, first in (postgres_url, 91), (odd_url, 101):
        query(postgres_url, f"INSERT INTO events {rows.format(first, first + 9)}")
        with birchdb.connect(url) as db:
            for name in trees:
                counts = db.run(name).ingested
                assert (counts.added, counts.updated, counts.deleted) == (10, 0, 0)
    for arguments in (["info", "log"], ["maintain"], ["check"], ["report", "log"]):
        assert command(arguments[0], odd_url, *arguments[1:]).code == 0
    joined = "SELECT count(*) FROM events JOIN keyed_labels USING (at, code)"
    assert scalar(postgres_url, joined) == 110


def test_a_job_outlasts_every_timeout_of_its_role(postgres_url, new_role):
    role, url = new_role()
    fill_table(url, blobs(60, 1))
    for name, span in timeouts(postgres_url, "400ms").items():
        query(postgres_url, f"ALTER ROLE {role} SET {name} = {span}")
    pauses = [0.6, 0.6]

    def dawdle(statement):
        if statement.is_commit and pauses:
            statement.driver.execute("SELECT pg_sleep(0.5)")
            time.sleep(pauses.pop())
        return statement.send()

    with tapped(True) as tap, birchdb.connect(url) as db:
        db.ingest(TREE, table="points")
        query(postgres_url, "UPDATE points SET a = a + 1")
        tap.listener = dawdle
        db.run(TREE, k=3)
        tap.listener = None
        require_totals(db.tree(TREE), points(postgres_url))
    assert not pauses


def test_a_wait_ends_by_lock_timeout_and_not_statement_timeout(postgres_url, new_role):
    _, url = new_role(statement_timeout="'300ms'")
    with birchdb.connect(url) as db:
        db.run(TREE, blobs(60, 1), k=3)
    with closing(open_plain(postgres_url)) as rival:
        rival.execute("BEGIN; SELECT FROM birchdb_trees FOR UPDATE")
        require_refusal(command("cluster", url, TREE, "--lock-timeout", 0.6), "busy for 0.6 s")


def test_a_reader_that_comes_during_a_rebuilds_commit_waits_for_it(postgres_url):
    fill_table(postgres_url, blobs(60, 1))
    assert command("run", postgres_url, "t", "--query", "TABLE points", "-k", 3).code == 0
    reading = "SELECT count(*) FROM t_clusters JOIN t_labels USING (cluster_id)"
    with reader_arriving(postgres_url, "DELETE FROM birchdb_labels", reading) as answers:
        result = command("rebuild", postgres_url, "t", "--key", "id", "--columns", "a")
    assert result.code == 0, result
    assert answers == [60]


def test_a_lock_is_renewed_with_no_transaction_open(postgres_url, monkeypatch):
    monkeypatch.setattr(job_locks, "LIFE_SECONDS", 1.0)
    name = uuid.uuid4().hex
    url = f"{postgres_url}&application_name={name}"
    with birchdb.connect(url) as db, birchdb.connect(postgres_url, lock_timeout=1.5) as rival:
        db.run(TREE, blobs(60, 1), k=3)
        with db.tree(TREE)._tree.exclusive(Duty.PUBLISH), ThreadPoolExecutor(1) as pool:
            with pytest.raises(birchdb.LockTimeoutError):
                pool.submit(rival.tree(TREE).cluster).result()
            waiting = f"""SELECT count(*) FROM pg_stat_activity
                WHERE application_name = '{name}' AND state = 'idle in transaction'"""
            assert scalar(postgres_url, waiting) == 0
        assert rival.tree(TREE).cluster(2).k == 2
    assert scalar(postgres_url, "SELECT count(*) FROM birchdb_locks") == 0


def test_the_lock_of_a_job_that_vanished_elsewhere_lapses(postgres_url):
    with birchdb.connect(postgres_url, lock_timeout=20) as db:
        db.run(TREE, blobs(60, 1), k=3)
        row = f"1, {int(Duty.PUBLISH)}, 7, now() + interval '0.5 s', NULL, 'far away', 1"
        query(postgres_url, f"INSERT INTO birchdb_locks VALUES ({row})")
        started = time.monotonic()
        assert db.tree(TREE).cluster(2).k == 2
        assert time.monotonic() - started > 0.3


def test_a_schema_is_made_and_kept_apart(postgres_url):
    schema = f'Odd "{uuid.uuid4().hex}" %s ?'
    fill_table(postgres_url, blobs(60, 1))
    with birchdb.connect(postgres_url) as db:
        db.run(TREE, blobs(30, 2), k=3)
    try:
        require_refusal(command("info", postgres_url, TREE, "--schema", schema), "has none")
        for arguments in (
            ["run", TREE, "--table", "points", "-k", 3],
            ["merge", "copy", "--from", postgres_url, TREE],
            ["maintain"],
        ):
            result = command(arguments[0], postgres_url, *arguments[1:], "--schema", schema)
            assert result.code == 0, result
        with birchdb.connect(make_url(postgres_url).update_query_dict({"schema": schema})) as db:
            require_totals(db.tree("copy"), blobs(60, 1))
            db.drop(TREE)
        with birchdb.connect(postgres_url) as db:
            assert db.trees() == [TREE]
            require_totals(db.tree(TREE), blobs(30, 2))
    finally:
        query(postgres_url, 'DROP SCHEMA IF EXISTS "{}" CASCADE'.format(schema.replace('"', '""')))


def test_a_schema_that_cannot_be_used_is_named(
    postgres_url, other_postgres_url, new_role, tmp_path
):
    (_, url), closed = new_role(), scalar(other_postgres_url, "SELECT current_schema()")
    fill_table(url, blobs(30, 1))
    run = ["run", url, TREE, "--table", "points", "--quiet"]
    require_refusal(command(*run, "--schema", closed), "permission denied", closed)
    require_refusal(command(*run, "--schema", "absent"), "permission denied", "--schema")
    require_refusal(command("info", tmp_path / "a.db", "--schema", "x"), "PostgreSQL")


def test_a_readers_own_schema_does_not_hide_the_trees(postgres_url, new_role):
    (reader, url), home = new_role(), scalar(postgres_url, "SELECT current_schema()")
    with birchdb.connect(postgres_url) as db:
        db.run(TREE, blobs(60, 1), k=3)
    query(
        postgres_url,
        f"CREATE SCHEMA AUTHORIZATION {reader}",
        f'ALTER ROLE {reader} SET search_path = "$user", {home}',
        f"GRANT SELECT ON ALL TABLES IN SCHEMA {home} TO {reader}",
    )
    with birchdb.connect(make_url(url).difference_update_query(["options"])) as db:
        assert len(set(db.tree(TREE).predict(blobs(60, 1)))) == 3


@pytest.mark.parametrize("source", [("--table", "seen"), ("--query", "SELECT * FROM points")])
def test_a_source_that_row_security_filters_is_reported(postgres_url, new_role, source):
    role, url = new_role()
    fill_table(postgres_url, blobs(90, 1))
    query(
        postgres_url,
        "ALTER TABLE points ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY few ON points USING (id <= 60)",
        f"GRANT SELECT ON points TO {role}",
    )
    query(url, "CREATE VIEW seen AS SELECT * FROM points")
    result = command("run", url, TREE, *source, "--key", "id", "-k", 3, "--quiet")
    assert (result.code, result.err.count("row security")) == (0, 1), result
    assert scalar(url, f"SELECT count(*) FROM {TREE}_labels") == 60


def test_a_pgvector_column_is_a_vector_of_features(postgres_server_url, postgres_url):
    if not query(postgres_url, "SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
        pytest.skip("this server has no pgvector")
    name = f"vectors_{uuid.uuid4().hex}"  # An extension belongs to a whole database.
    url = make_url(postgres_server_url).set(database=name).render_as_string(False)
    query(postgres_server_url, f"CREATE DATABASE {name}")
    try:
        query(
            url,
            "CREATE EXTENSION vector",
            """CREATE TABLE items AS SELECT i AS id,
                ARRAY[(i % 3 = 0)::int, (i % 3 = 1)::int, i / 1024.0]::real[]::vector AS v
            FROM generate_series(1, 90) i""",
        )
        with birchdb.connect(url, schema="analytics") as db:
            db.run(TREE, table="items", key="id", k=3)
        groups = f"SELECT DISTINCT id % 3, cluster_id FROM analytics.{TREE}_labels"
        assert len(found := query(url, groups)) == len({row[1] for row in found}) == 3
    finally:
        query(postgres_server_url, f"DROP DATABASE {name} WITH (FORCE)")


def test_a_hosts_autogenerate_passes_over_birchdbs_tables(db, database_url):
    db.run(TREE, blobs(60, 1), k=3)
    query(database_url, "CREATE TABLE outdated (x integer)")
    wanted = MetaData()
    Table("orders", wanted, Column("x", Integer))
    with closing(Store(database_url)) as store, store.read() as tx:
        options = {"include_name": birchdb.include_name}
        changes = compare_metadata(MigrationContext.configure(tx.connection, opts=options), wanted)
    proposed = {(change, table.name) for change, table in changes}
    assert proposed == {("add_table", "orders"), ("remove_table", "outdated")}


def test_an_old_sqlite_is_told_the_version_that_is_needed(tmp_path):
    def with_old_sqlite():
        import sqlite3

        sqlite3.sqlite_version_info = (3, 34, 1)
        return command("info", tmp_path / "a.db")

    require_refusal(Child(with_old_sqlite).result(), "3.35", "3.34.1")
