"""What users have built on a tree's views, through a rebuild."""

from contextlib import closing

import pytest

import birchdb
from birchdb import ConflictError
from tests.sql import is_postgres, open_plain, query, scalar
from tests.verbs.test_rebuild import fill, people


def start(db, url):
    fill(url, people())
    db.run("t", table="p", k=3)
    return db.tree("t")


@pytest.mark.parametrize("column", ["c_mean", '"c_mean"'])
def test_views_last_unless_they_need_what_goes(db, database_url, column):
    tree = start(db, database_url)
    query(
        database_url,
        """CREATE VIEW sizes AS SELECT cluster_id, a_mean, count(*) AS members
            FROM t_clusters JOIN t_labels USING (cluster_id) GROUP BY 1, 2""",
        "CREATE VIEW total AS SELECT sum(members) AS members FROM sizes",
        f"CREATE VIEW needy AS SELECT {column} FROM t_history",
    )
    with pytest.raises(ConflictError, match=r"view needy needs .*c_mean"):
        tree.rebuild(exclude=["c"])
    assert (tree.columns, tree.last_run.run_id) == ([*"abc"], 1)
    query(database_url, "DROP VIEW needy")
    for columns in ("ab", "cba"):
        tree.rebuild(columns=[*columns])
        assert scalar(database_url, "SELECT members FROM total") == 300
        means = query(database_url, "SELECT a_mean FROM sizes ORDER BY cluster_id")
        assert [mean for (mean,) in means] == [*tree.last_run.centers[:, columns.index("a")]]
    query(database_url, "CREATE VIEW held AS SELECT id FROM t_rows")
    with pytest.raises(ConflictError, match=r"view held needs .*t_rows"):
        tree.rebuild(mode="append")


def test_a_reader_sees_the_old_tree_whole(db, database_url):
    tree = start(db, database_url)
    if not is_postgres(database_url):
        query(database_url, "PRAGMA journal_mode = wal")
    everything = """SELECT (SELECT count(*) FROM t_entries), (SELECT count(*) FROM t_clusters),
        (SELECT count(*) FROM t_rows), count(*), max(run_id) FROM t_labels"""
    with closing(open_plain(database_url)) as reader:
        reader.execute("BEGIN" + " ISOLATION LEVEL REPEATABLE READ" * is_postgres(database_url))
        reader.execute("SELECT count(*) FROM p").fetchall()
        entries = tree.rebuild(max_entries=20, k=4).n_entries
        assert reader.execute(everything).fetchall() == [(300, 3, 300, 300, 1)]
    assert query(database_url, everything) == [(entries, 4, 300, 300, 2)]


def test_grants_and_materialized_views_last(postgres_url, new_role):
    (reader, reader_url), (_, stranger_url) = new_role(), new_role()
    with birchdb.connect(postgres_url) as db:
        tree = start(db, postgres_url)
        query(
            postgres_url,
            f"GRANT SELECT ON t_clusters, t_labels, t_rows TO {reader}",
            f"GRANT SELECT (run_id, c_mean) ON t_history TO {reader}",
            "COMMENT ON COLUMN t_clusters.n IS 'Why?'",
            "ALTER VIEW t_clusters SET (security_barrier = true)",
            """CREATE MATERIALIZED VIEW kept AS SELECT cluster_id, '{"a": 1}'::jsonb ? 'a' AS yes
                FROM t_clusters""",
            "CREATE UNIQUE INDEX kept_by_id ON kept (cluster_id)",
            "CREATE VIEW on_kept AS SELECT count(*) FROM kept",
            f"GRANT SELECT ON kept TO {reader}",
        )
        query(reader_url, "CREATE VIEW mine AS SELECT cluster_id, a_mean FROM t_clusters")
        tree.rebuild(columns=["a", "b"], k=4)
        for relation in ("t_clusters", "kept", "mine"):
            assert scalar(reader_url, f"SELECT count(*) FROM {relation}") == 4
            with pytest.raises(Exception, match="permission denied"):
                query(stranger_url, f"SELECT 1 FROM {relation}")
        assert scalar(reader_url, "SELECT max(run_id) FROM t_history") == 2
        assert scalar(reader_url, "SELECT count(*) FROM t_rows JOIN t_labels USING (id)") == 300
        query(postgres_url, "REFRESH MATERIALIZED VIEW CONCURRENTLY kept")
        attributes = """SELECT col_description(oid, 2), reloptions, (SELECT * FROM on_kept)
            FROM pg_class WHERE oid = 't_clusters'::regclass"""
        assert query(postgres_url, attributes) == [("Why?", ["security_barrier=true"], 4)]
        query(postgres_url, "DROP MATERIALIZED VIEW kept CASCADE", "DROP VIEW mine")
        tree.drop()


def test_another_roles_view_allows_a_new_column_but_not_a_lost_one(postgres_url, new_role):
    (_, owner_url), (analyst, analyst_url) = new_role(), new_role()
    with birchdb.connect(owner_url) as db:
        fill(owner_url, people())
        db.run("t", table="p", columns=["a", "b"], k=3)
        query(owner_url, f"GRANT SELECT ON t_clusters TO {analyst}")
        query(analyst_url, "CREATE VIEW mine AS SELECT n FROM t_clusters")
        db.tree("t").rebuild(columns=[*"cab"])
        assert scalar(analyst_url, "SELECT sum(n) FROM mine") == 300
        with pytest.raises(ConflictError, match=f"view mine .* belongs to {analyst}"):
            db.tree("t").rebuild(columns=["a"])
