"""Through a real PgBouncer in transaction mode, which hands each transaction another session."""

import time

import numpy as np
import pytest
from sqlalchemy import create_engine

import birchdb
from birchdb.runs.clustering import draft_run
from tests.durability import rivals
from tests.durability.processes import command, require_refusal
from tests.durability.scenarios import TREE, blobs, fill_table, write_csv
from tests.durability.sites import open_site
from tests.durability.trials import require_totals
from tests.pooler import pooler
from tests.sql import query, scalar

pytestmark = pytest.mark.usefixtures("pgbouncer")
_LEFT_BEHIND = """SELECT current_setting('DateStyle'), current_setting('statement_timeout'),
    (SELECT count(*) FROM pg_prepared_statements),
    (SELECT count(*) FROM pg_cursors WHERE name <> ''),
    (SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory')"""


def points(url):
    return np.array(query(url, "SELECT a, b FROM points"))


def test_every_verb_works_on_a_pool_of_one_session_and_leaves_it_as_it_was(
    postgres_server_url, postgres_url, other_postgres_url, tmp_path
):
    home = scalar(other_postgres_url, "SELECT current_schema()")
    session = f"""SET search_path = {scalar(postgres_url, "SELECT current_schema()")};
        SET DateStyle = 'SQL, DMY'; SET statement_timeout = '30s'""".replace("\n", "")
    file = write_csv(tmp_path / "rows.csv", blobs(90, 3))
    with birchdb.connect(tmp_path / "other.db") as other:
        other.run(TREE, blobs(60, 4), k=3)
    with pooler(postgres_server_url, session, default_pool_size=1, query_wait_timeout=20) as url:

        def do(verb, *arguments):
            result = command(verb, url, *arguments, "--schema", home)
            assert result.code == 0, result
            return result.out

        fill_table(url, blobs(200, 1))
        do("run", TREE, "--table", "points", "-k", 3, "--batch-size", 20)
        do("run", "log", "--table", "points", "--cursor", "id", "-k", 3)
        fill_table(url, blobs(50, 2), 1001)
        do("run", "log")
        logged = points(url)
        query(url, "UPDATE points SET a = a + 1 WHERE id < 60", "DELETE FROM points WHERE id = 99")
        do("run", TREE)
        do("run", "file", file, "-k", 3, "--method", "ward")
        do("cut", "file", "-k", 2)
        do("label", "file")
        do("condense", "file", "--max-entries", 30)
        do("forget", TREE, "--keys", 5)
        do("ingest", TREE)
        do("cluster", TREE, "-k", 2)
        assert do("predict", TREE, "--table", "points").count("\n") == 250
        do("merge", "copy", "--from", tmp_path / "other.db", TREE)
        for verb, *arguments in (
            ["linkage", "file"],
            ["info"],
            ["maintain"],
            ["check", "--repair"],
            ["upgrade"],
            ["drop", "file"],
        ):
            do(verb, *arguments)
        assert query(url, _LEFT_BEHIND) == [("SQL, DMY", "30s", 0, 0, 0)]
        with birchdb.connect(url, schema=home) as db:
            require_totals(db.tree(TREE), points(url))
            require_totals(db.tree("log"), logged)
        assert scalar(postgres_url, "SELECT to_regclass('birchdb_trees')") is None
        refused = command("info", f"{url}?options=-csearch_path%3D{home}")
    if refused.code:  # Newer versions take some options.
        require_refusal(refused, "--schema")


def test_a_rebuilds_snapshot_outlasts_a_poolers_patience(
    postgres_server_url, postgres_url, monkeypatch
):
    def slowly(*arguments):
        time.sleep(2)
        return draft_run(*arguments)

    fill_table(postgres_url, blobs(60, 1))
    assert command("run", postgres_url, TREE, "--table", "points", "--cursor", "id").code == 0
    monkeypatch.setattr("birchdb.verbs.rebuild.draft_run", slowly)
    home = scalar(postgres_url, "SELECT current_schema()")
    with pooler(postgres_server_url, idle_transaction_timeout=1) as url:
        result = command("rebuild", url, TREE, "--max-entries", 20, "--schema", home)
    assert result.code == 0, result
    assert scalar(postgres_url, f"SELECT count(*) FROM {TREE}_labels") == 60


def test_rival_writers_share_a_pool(postgres_server_url, tmp_path):
    with open_site(tmp_path, postgres_server_url, pooled=True) as site:
        rivals.create_together(site.url)
        assert command("drop", site.url, TREE).code == 0
        rivals.compete(site.url, tmp_path, rounds=6)


def test_a_borrowed_engine_works_through_a_pooler(postgres_server_url, tmp_path):
    rows = blobs(100, 1)
    with open_site(tmp_path, postgres_server_url, pooled=True) as site:
        engine = create_engine(site.url.replace("ql:", "ql+psycopg:", 1))
        with birchdb.connect(engine) as db:
            tree = db.create_tree(TREE)
            for batch in rows.reshape(20, 5, 2):
                tree.insert(batch)
            db.merge("copy", (engine, TREE))
            require_totals(db.tree("copy"), rows)
        engine.dispose()
