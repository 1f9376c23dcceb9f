"""Missing values, modes, dry runs, options that contradict the tree, and the real tables."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import birchdb
from birchdb.errors import InvalidValueError, SourceError
from tests.changes.helpers import (
    add_rows,
    append_text,
    assert_holds,
    before_write,
    changes,
    lines,
    make_table,
    n_labels,
    points,
    write_csv,
)
from tests.sql import is_postgres, query

ROWS = points(100)


@pytest.mark.parametrize("kind", ["file", "table"])
@pytest.mark.parametrize("missing", ["skip", "mean", "zero"])
def test_missing_values(db, url, tmp_path, kind, missing):
    holed = [*ROWS.tolist(), [None, 1.0], [None, 2.0]]
    make_table(url, "c", holed)
    source = {"table": "c"} if kind == "table" else {"source": write_csv(tmp_path / "c", holed)}
    with pytest.raises(SourceError, match=r"(row|key) 101, column 'a'"):
        db.run("t", **source, missing="error")
    report = db.run("t", **source, k=3, missing=missing).ingested
    filling = {"mean": ROWS[:, 0].mean(), "zero": 0}.get(missing)
    filled = [] if filling is None else [[filling, 1], [filling, 2]]
    assert (report.missing, report.skipped) == ({"a": 2}, 2 - len(filled))
    assert not db.run("t").is_new
    assert_holds(db.tree("t"), [*ROWS, *filled])
    assert query(url, "SELECT count(*), count(cluster_id) FROM t_labels") == [(102, report.added)]
    assert (db.tree("t").predict(np.array([[np.nan, 1.0]]))[0] == -1) == (missing == "skip")


def test_a_tail_of_missing_rows_counts_against_the_whole_file(lite, path, tmp_path):
    file = write_csv(tmp_path / "c.csv", ROWS)
    lite.run("t", file, k=3)
    append_text(file, "NA,NA\n" * 20)
    assert [changes(lite.run("t").ingested) for _ in range(2)] == [(0, 0, 0, 20), (0, 0, 0, 0)]
    append_text(file, "NA,NA\n" * 20 + "1,2\n")
    with pytest.raises(SourceError, match=r"40 of the 141 rows .* --max-missing 0\.2"):
        lite.run("t")
    assert changes(lite.run("t", max_missing=0.5).ingested) == (1, 0, 0, 20)
    assert n_labels(path) == 141


@pytest.mark.parametrize("identity", ["id integer", "id integer PRIMARY KEY"])
def test_tables_and_views_in_append_mode(db, url, identity):
    make_table(url, "c", ROWS[:50], identity)
    query(url, "CREATE INDEX by_value ON c (a, b)", "CREATE VIEW v AS SELECT * FROM c ORDER BY id")
    db.run("t", table="c", mode="append", k=3)
    add_rows(url, "c", range(51, 101), ROWS[50:])
    assert [db.run("t", table=name).ingested.added for name in "cvc"] == [50, 0, 0]
    assert n_labels(url) == 100
    query(url, "DELETE FROM c WHERE id = 70")
    for name in "cv":
        assert db.run("t", table=name).ingested.added == 0
    assert_holds(db.tree("t"), ROWS)


@pytest.mark.parametrize("at_write", [1, 2])
@pytest.mark.parametrize("kind", ["file", "cursor", "keyed"])
def test_two_first_loads_at_once(db, url, tmp_path, kind, at_write):
    file = write_csv(tmp_path / "c.csv", ROWS[:60])
    make_table(url, "c", ROWS[:60])
    source = {"table": "c", "cursor": "id" if kind == "cursor" else None}
    source = {"source": file} if kind == "file" else source

    def overtake():
        append_text(file, lines(ROWS[60:]))
        add_rows(url, "c", range(61, 101), ROWS[60:])
        with birchdb.connect(url) as other:
            other.ingest("t", **source)

    with before_write(at_write, overtake):
        db.ingest("t", **source, batch_size=20)
    assert_holds(db.tree("t"), ROWS)


def _everything(url):
    if not is_postgres(url):
        return {file.name: file.read_bytes() for file in Path(url).parent.iterdir()}
    tables = query(url, "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
    return {name: query(url, f"SELECT xmin::text, t::text FROM {name} t") for (name,) in tables}


def test_a_dry_run_writes_nothing(url, cli, tmp_path):
    file = write_csv(tmp_path / "c.csv", ROWS)
    sources = {"f": [file], "g": [file, "--key", "a"]}

    def rehearse_then_run(added):
        for name, source in sources.items():
            before = _everything(url)
            rehearsal = cli("ingest", url, name, *source, "--dry-run", "--json")
            assert _everything(url) == before
            assert json.loads(rehearsal.out)["added"] == added[name]
            assert (
                json.loads(cli("ingest", url, name, *source, "--json").out)["added"] == added[name]
            )

    rehearse_then_run({"f": 100, "g": 100})
    make_table(url, "c", ROWS)
    sources |= {"k": ["--table", "c"], "e": ["--table", "c", "--cursor", "id"]}
    rehearse_then_run({"f": 0, "g": 0, "k": 100, "e": 100})
    append_text(file, lines(points(5, 1)))
    add_rows(url, "c", range(200, 205), points(5, 1))
    rehearse_then_run(dict.fromkeys(sources, 5))


@pytest.mark.parametrize(
    "option",
    [
        {"columns": "a"},
        {"exclude": "B"},
        {"key": "a"},
        {"weight": "b"},
        {"max_entries": 10},
        {"max_entries": None},
        {"threshold": 1},
        {"scale": "none"},
        {"absorb": "diameter"},
        {"page_size": 4096},
        {"categorical": True},
        {"mode": "upsert"},
        {"cursor": "a"},
        {"lookback": 5},
    ],
    ids=str,
)
def test_an_option_that_contradicts_the_tree_is_an_error(lite, tmp_path, option):
    file = write_csv(tmp_path / "c.csv", ROWS)
    lite.ingest("t", file)
    assert lite.ingest("t", columns="B,a", max_entries=5000, scale="standard").added == 0
    for _ in range(2):
        with pytest.raises(InvalidValueError, match=next(iter(option))):
            lite.ingest("t", **option)
        append_text(file, "1,2\n")


def test_a_frame_in_another_order_with_weights(db):
    frame = pd.DataFrame({"a": ROWS[:, 0], "w": np.arange(100) % 4, "b": ROWS[:, 1]})
    db.run("t", frame[:50], weight="w", k=3)
    tree = db.tree("t")
    tree.ingest(frame[50:][["b", "w", "a"]])
    assert_holds(tree, ROWS, frame.w)
    assert tree.predict(frame[["b", "a"]]).tolist() == tree.predict(ROWS).tolist()


def test_a_fraction_after_many_integers(lite, tmp_path):
    file = tmp_path / "c.csv"
    file.write_text("a\n" + "1\n" * 100_000 + "1.5\n")
    lite.ingest("t", file)
    assert_holds(lite.tree("t"), [[1]] * 100_000 + [[1.5]])


@pytest.mark.parametrize(
    "name",
    [
        "credit_card_customers.csv.gz",
        "flights.csv.gz",
        "penguins.csv.gz",
        "penguins_raw.csv.gz",
        "winequality-red.csv",
    ],
)
def test_real_tables_need_only_k(path, cli, shared_data, name):
    file = shared_data / "tables" / name
    result = cli("run", path, "t", file, "-k", 4)
    assert result.code == 0, result.err
    assert ("Skipped: Sample Number" in result.out) == ("raw" in name)
    frame = pd.read_csv(file, sep=";" if "wine" in name else ",")
    with birchdb.connect(path) as db:
        assert_holds(db.tree("t"), frame[db.tree("t").columns].dropna())
    assert n_labels(path) == len(frame)
