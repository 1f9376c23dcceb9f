"""A SELECT as a source: read like a view, stored with the tree, and never able to write."""

import pytest

import birchdb
from birchdb.errors import BirchDBError, InvalidValueError, SourceError
from tests.changes.helpers import add_rows, assert_holds, changes, make_table, n_labels, points
from tests.sql import query, scalar

ROWS = points(120)
EVEN = "SELECT id, a, b * 2 AS b FROM e WHERE id % 2 = 0 AND 'a?' <> ':b' -- even\n;"


@pytest.mark.parametrize("options", [[], ["--key", "id"], ["--cursor", "id"]])
def test_a_stored_query_counts_each_row_once(db, url, cli, options):
    make_table(url, "e", ROWS[:100])
    assert cli("run", url, "t", "--query", EVEN, "-k", 2, *options).code == 0
    add_rows(url, "e", range(101, 121), ROWS[100:])
    assert [db.run("t").ingested.added for _ in range(2)] == [10, 0]
    assert db.run("t", query=EVEN.replace("even", "edited")).ingested.added == 0
    assert_holds(db.tree("t"), ROWS[1::2] * [1, 2])
    assert n_labels(url) == 60


def test_a_keyed_query_follows_changes_from_another_database(url, path):
    make_table(url, "e", ROWS)
    with birchdb.connect(path) as db:
        db.ingest("t", query=EVEN, key="id", source_db=url)
        query(url, "UPDATE e SET a = 0 WHERE id < 5", "DELETE FROM e WHERE id = 120")
        assert changes(db.ingest("t")) == (0, 2, 1, 0)
        assert_holds(db.tree("t"), query(url, EVEN.replace("id, ", "")))


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM e RETURNING *",
        "WITH gone AS (DELETE FROM e RETURNING *) SELECT * FROM gone",
        "SELECT * FROM e; DROP TABLE e",
        "SELECT nothing FROM e",
        "",
    ],
)
def test_anything_but_one_select_is_refused(db, url, sql):
    make_table(url, "e", ROWS)
    with pytest.raises(SourceError, match="one SELECT"):
        db.ingest("t", query=sql)
    assert (db.trees(), scalar(url, "SELECT count(*) FROM e")) == ([], 120)


def test_a_question_mark_is_no_parameter(postgres_url):
    make_table(postgres_url, "e", ROWS)
    sql = """SELECT * FROM e -- it's all\n WHERE '{"x": 1}'::jsonb ? 'x'"""
    with birchdb.connect(postgres_url) as db:
        assert [db.ingest("t", query=sql, cursor="id").added for _ in range(2)] == [120, 0]


def test_a_function_in_a_query_cannot_write(postgres_url):
    query(postgres_url, "CREATE SEQUENCE s")
    with birchdb.connect(postgres_url) as db:
        with pytest.raises(BirchDBError, match="read-only"):
            db.ingest("t", query="SELECT nextval('s') AS a")
        with pytest.raises(InvalidValueError, match="not both"):
            db.ingest("t", query="SELECT 1", table="s")
    assert not scalar(postgres_url, "SELECT is_called FROM s")
