"""Living beside a host application: its tables, its Engine, its text and its passwords."""

import csv
import io
import logging
import uuid
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from sqlalchemy import StaticPool, create_engine, event, make_url, text

import birchdb
from birchdb.store.db.addresses import parse_address
from birchdb.store.db.transaction import quote
from tests.durability.processes import Child, command, require_refusal
from tests.durability.scenarios import TREE, blobs, write_csv
from tests.durability.trials import require_totals
from tests.postgres_server import PostgresServer, find_binaries
from tests.sql import execute_many, is_postgres, query, scalar

HOSTILE = ['a"; drop table t', "'); drop table t; --", "100% :x ? $1 %(y)s", "[red]\x1b[2J", "=1+1"]


def engine_url(url):
    return url.replace("ql:", "ql+psycopg:", 1) if is_postgres(url) else f"sqlite:///{url}"


def test_a_hosts_tables_and_alembic_history_are_left_alone(database_url):
    query(
        database_url,
        "CREATE TABLE alembic_version (version_num text)",
        "INSERT INTO alembic_version VALUES ('host')",
        "CREATE TABLE points (id integer PRIMARY KEY, a float, b float)",
        "CREATE TABLE taken_labels (x integer)",
    )
    rows = [(key, *row) for key, row in enumerate(blobs(60, 1).tolist())]
    execute_many(database_url, "INSERT INTO points VALUES (?, ?, ?)", rows)
    with birchdb.connect(database_url) as db:
        db.run(TREE, table="points", k=3)
        with pytest.raises(birchdb.ConflictError, match="taken_labels"):
            db.run("taken", table="points", k=3)
        db.maintain()
        db.drop(TREE)
    assert query(database_url, "SELECT * FROM alembic_version") == [("host",)]
    assert query(database_url, "SELECT * FROM points ORDER BY id") == rows
    assert query(database_url, "SELECT x FROM taken_labels") == []
    assert is_postgres(database_url) or scalar(database_url, "PRAGMA journal_mode") == "delete"


def test_two_schemas_on_one_search_path_keep_their_own_trees(postgres_url):
    behind, front = scalar(postgres_url, "SELECT current_schema()"), f"Front {uuid.uuid4().hex}"
    path = f'"{front}",{behind}'.replace(" ", "\\ ")
    url = make_url(postgres_url).update_query_dict({"options": f"-csearch_path={path}"})
    keyed = pd.DataFrame(blobs(30, 1), columns=["a", "b"]).assign(id=range(30))
    query(postgres_url, f'CREATE SCHEMA "{front}"')
    try:
        with birchdb.connect(postgres_url) as first, birchdb.connect(url) as second:
            first.run(TREE, keyed, key="id", k=3)
            assert second.trees() == []
            second.run(TREE, blobs(50, 2), k=3)
            require_totals(second.tree(TREE), blobs(50, 2))
            second.drop(TREE)
            require_totals(first.tree(TREE), blobs(30, 1))
    finally:
        query(postgres_url, f'DROP SCHEMA "{front}" CASCADE')


def test_drop_stops_at_a_users_view(database_url):
    with birchdb.connect(database_url) as db:
        db.run(TREE, blobs(60, 1), k=3)
    query(database_url, f"CREATE VIEW mine AS SELECT * FROM {TREE}_labels")
    require_refusal(command("drop", database_url, TREE), "nothing was dropped", "view mine")
    assert scalar(database_url, "SELECT count(*) FROM mine") == 60
    assert scalar(database_url, f"SELECT count(*) FROM {TREE}_clusters") == 3


@pytest.mark.parametrize("style", ["plain", "autocommit", "own begin"])
def test_a_borrowed_engine_is_atomic_and_comes_back_as_it_was(database_url, style):
    options = {"isolation_level": "AUTOCOMMIT"} if style == "autocommit" else {}
    engine = create_engine(engine_url(database_url), **options)
    if style == "own begin" and not is_postgres(database_url):
        event.listen(engine, "connect", lambda driver, _: setattr(driver, "isolation_level", None))
        event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    rows = blobs(70, 1)
    with birchdb.connect(engine) as db:
        db.run(TREE, rows[:60], k=3)
        tree = db.tree(TREE)
        with pytest.raises(KeyError), tree._tree.writing() as writer:
            with writer.summary() as summary:
                summary.insert(rows)
            raise KeyError
        Child(tree.insert, rows[60:]).result()
        assert tree.maintain().ok
        require_totals(tree, rows)
    query(database_url, "CREATE TABLE host (x integer)")
    with engine.connect() as connection:
        connection.execute(text("INSERT INTO host VALUES (1)"))
        connection.rollback()
    assert scalar(database_url, "SELECT count(*) FROM host") == (style == "autocommit")
    engine.dispose()


@pytest.mark.parametrize("is_static", [False, True])
def test_an_engine_in_memory_keeps_its_owners_open_transaction(is_static):
    shared = {"poolclass": StaticPool, "connect_args": {"check_same_thread": False}}
    engine, rows = create_engine("sqlite://", **(shared if is_static else {})), blobs(80, 1)
    with birchdb.connect(engine, lock_timeout=10) as db:
        db.run(TREE, rows[:40], k=3)
        tree, other = db.tree(TREE), db.create_tree("other")
        with ThreadPoolExecutor(4) as pool:
            list((pool.map if is_static else map)(other.insert, rows[40:].reshape(8, 5, 2)))
        tree.merge(other)
        require_totals(tree, rows)
        with engine.connect() as connection:
            connection.execute(text("CREATE TABLE host (x)"))
            connection.execute(text("INSERT INTO host VALUES (1)"))
            with pytest.raises(birchdb.ConflictError, match="commit that first"):
                tree.insert(rows)
            assert connection.scalar(text("SELECT count(*) FROM host")) == 1
            connection.rollback()
            assert connection.scalar(text("SELECT count(*) FROM host")) == 0
    engine.dispose()


@pytest.mark.parametrize("is_table", [False, True])
def test_awkward_names_and_keys_stay_text(database_url, tmp_path, is_table):
    name, key = 'x"; drop table t; %s [b]', "distance"
    columns = ["n", "Age", "é" * 30, *HOSTILE, "cluster id"]
    if not is_table:
        columns += ["age", "w" * 70, "w" * 70 + "2"]
    keys = [*HOSTILE, "two\nlines", "@cmd", "-cmd", *(f"k{number}" for number in range(22))]
    rows = [
        (each, *[row[0]] * len(columns))
        for each, row in zip(keys, blobs(30, 1).tolist(), strict=True)
    ]
    query(database_url, "CREATE TABLE t (x integer)")
    source = [tmp_path / "rows.csv"]
    with source[0].open("w", newline="") as file:
        csv.writer(file).writerows([[key, *columns], *rows])
    if is_table:
        declared = ", ".join(f"{quote(column)} float" for column in columns)
        values = ", ".join(
            "('{}', {})".format(row[0].replace("'", "''"), ", ".join(map(str, row[1:])))
            for row in rows
        )
        table, source = quote(HOSTILE[2]), ["--table", HOSTILE[2]]
        query(database_url, f"CREATE TABLE {table} ({key} text, {declared})")
        query(database_url, f"INSERT INTO {table} VALUES {values}")
    results = [command("run", database_url, name, *source, "--key", key, "-k", 2) for _ in range(2)]
    results += [command("info", database_url, name), command("info", database_url)]
    results.append(command("cluster", database_url, "\x1b[2J"))
    assert [result.code for result in results] == [0, 0, 0, 0, 1], results
    assert not any("\x1b" in result.out + result.err for result in results)
    assert "[red]" in results[2].out
    assert scalar(database_url, "SELECT count(*) FROM t") == 0
    labels = query(database_url, "SELECT * FROM x_drop_table_t_s_b_labels")
    assert sorted(row[0] for row in labels) == sorted(keys)
    clusters = query(database_url, "SELECT * FROM x_drop_table_t_s_b_clusters")
    assert len(clusters[0]) >= 5 + 2 * len(columns)
    printed = list(csv.reader(io.StringIO(command("predict", database_url, name).out)))[1:]
    as_text = ["'" * (each[0] in "=@-") + each for each in keys]
    assert sorted(row[0] for row in printed) == sorted(as_text)


def test_tree_names_that_clash_are_refused_by_name(db):
    db.create_tree("Sales 2026")
    for name, words in (
        ("birchdb", "birchdb_"),
        ("sales-2026", "Sales 2026"),
        ("a\0", "printable"),
    ):
        with pytest.raises(birchdb.BirchDBError, match=words):
            db.create_tree(name)


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://user:hun@ter2@{host}/shop",
        "postgresql://user:a@hun?ter2@{host}/shop",
        "postgresql://user:hunter2@{host}x/shop",
        "postgresql:/user:hunter2@{host}/shop",
        "mysql://user:hunter2@{host}/shop",
        "host={host} password=hunter2",
    ],
)
def test_a_mistyped_address_does_not_show_its_password(address):
    with pytest.raises(birchdb.InvalidValueError) as caught:
        parse_address(address.format(host="127.0.0.1:1"))
    assert "hun" not in str(caught.value) and "ter2" not in str(caught.value)


@pytest.mark.skipif(not find_binaries(), reason="this takes PostgreSQL's programs")
def test_a_password_is_never_shown_or_stored(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("PGPASSFILE", str(tmp_path / "absent"))
    monkeypatch.delenv("PGPASSWORD", raising=False)
    home, source = tmp_path / "home.db", write_csv(tmp_path / "rows.csv", blobs(40, 1))
    with PostgresServer(password="hunter2") as server:
        url = server.url
        in_query = url.replace(":hunter2", "") + "?password=hunter2"
        query(url, "CREATE TABLE points (id integer PRIMARY KEY, a float)")
        query(url, "INSERT INTO points SELECT i, i % 3 FROM generate_series(1, 30) i")
        results = [
            command("run", home, TREE, "--table", "points", "--source-db", url, "-k", 3),
            command("run", in_query, "there", source, "-k", 3, "--json"),
            command("info", in_query, "there", "--json"),
            command("merge", home, "moved", "--from", url, "there"),
            command("report", url, "there"),
            command("run", home, TREE),
            command("run", home, "other", "--table", "absent", "--source-db", in_query),
            command("run", home, TREE, url),
            command("info", url.replace("hunter2", "hunter22")),
            command("info", home, TREE, url),
        ]
        assert [result.code for result in results] == [0] * 5 + [1] * 4 + [2], results
        assert "password" in results[5].err
        monkeypatch.setenv("PGPASSWORD", "hunter2")
        assert command("run", home, TREE).code == 0
        with birchdb.connect(url) as db:
            shown = [repr(db), repr(db.tree("there")), repr(db.info())]
    assert "hunter2" not in f"{results} {shown} {caplog.text}"
    assert b"hunter2" not in home.read_bytes()
