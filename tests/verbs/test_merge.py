import json
import shutil

import numpy as np
import pandas as pd
import pytest

import birchdb
from birchdb.errors import ConflictError, CorruptionError, InvalidValueError
from tests.sql import execute_many, query, scalar
from tests.verbs.samples import add_events, frame, points


def fed(db, name, rows, **options):
    db.ingest(name, rows, **options)
    return db.tree(name)


@pytest.fixture(params=["to postgres", "to sqlite"])
def move(request, tmp_path, postgres_url):
    """The addresses that a tree moves from and to."""
    pair = str(tmp_path / "local.db"), postgres_url
    return pair if request.param == "to postgres" else pair[::-1]


def test_columns_are_matched_by_name_and_a_repeat_adds_nothing(db, cli, database_url, tmp_path):
    first, second, elsewhere = frame(300), frame(200, 1) * [1, 3], tmp_path / "other.db"
    tree = fed(db, "all", first, max_entries=50)
    with birchdb.connect(elsewhere) as other:
        other.ingest("part", second[["y", "x"]])
    command = "merge", database_url, "all", "--from", elsewhere, "part", "--json"
    assert json.loads(cli(*command).out) == {"added": 200, "merged": ["part"], "already_merged": []}
    assert json.loads(cli(*command).out)["already_merged"] == ["part"]
    both, total = pd.concat([first, second]), tree.entries().total()
    assert tree.n == 500
    np.testing.assert_allclose(total.mean[0], both.mean())
    np.testing.assert_allclose(total.variance[0], both.var(ddof=0))


def test_a_refusal_of_one_tree_merges_none(db):
    good, bad = fed(db, "good", frame(50)), fed(db, "bad", frame(50).rename(columns={"y": "z"}))
    with pytest.raises(InvalidValueError, match="'z'"):
        db.merge("all", good, bad)
    assert "all" not in db
    with pytest.raises(InvalidValueError, match="itself"):
        good.merge(good)


def test_a_new_tree_keeps_the_options_that_it_was_created_with(db):
    tree = db.create_tree("all", max_entries=20)
    tree.merge(fed(db, "part", frame(300)))
    assert tree.n == 300
    assert len(tree.entries()) <= 20


def test_a_damaged_tree_is_not_spread(database_url):
    with birchdb.connect(database_url) as db:
        part = fed(db, "part", frame(300))
        query(database_url, "DELETE FROM birchdb_entries WHERE entry_id = 7")
        with pytest.raises(CorruptionError, match="--repair"):
            db.merge("all", part)


def test_trees_that_hold_the_same_tree_are_refused(db):
    part = fed(db, "part", frame(60))
    left, right = db.create_tree("left"), db.create_tree("right")
    for seed, tree in enumerate([left, right], 1):
        tree.insert(frame(60, seed))
    part.insert(frame(10, 3))
    left.merge(part)
    right.merge(part)
    for target, other in [(left, right), (part, left)]:
        with pytest.raises(ConflictError, match="twice"):
            target.merge(other)
    db.merge("copy", left)
    assert db.tree("copy").merge(part).already_merged == ["part"]
    part.insert(frame(1, 4))
    with pytest.raises(ConflictError, match="has changed"):
        left.merge(part)
    assert left.n == right.n == 130


@pytest.mark.parametrize("second", ["log.csv", "copy.csv"])
@pytest.mark.parametrize("columns", ["x,y", "y,x"])
def test_trees_that_read_one_file_at_different_lengths_are_refused(db, tmp_path, second, columns):
    frame(100).to_csv(tmp_path / "log.csv", index=False)
    early = fed(db, "early", tmp_path / "log.csv")
    frame(150).to_csv(tmp_path / second, index=False)
    late = fed(db, "late", tmp_path / second, columns=columns)
    with pytest.raises(ConflictError, match="twice"):
        early.merge(late)


def test_different_files_that_had_one_name_can_be_merged(db, tmp_path):
    for seed in range(2):
        frame(100, seed).to_csv(tmp_path / "today.csv", index=False)
        db.ingest(f"day {seed}", tmp_path / "today.csv")
    assert db.merge("all", db.tree("day 0"), db.tree("day 1")).added == 200
    assert db.ingest("all", tmp_path / "today.csv").added == 0


def test_a_merged_trees_file_is_read_on_from_its_mark(db, tmp_path):
    tree, log = fed(db, "all", frame(40, 1)), tmp_path / "log.csv"
    frame(100).to_csv(log, index=False)
    tree.merge(fed(db, "part", log))
    frame(130).to_csv(log, index=False)
    assert tree.ingest(log).added == 30


@pytest.mark.parametrize("name", ["log.csv", "log.csv.gz", "log.parquet"])
def test_a_file_is_read_on_after_merges_that_reorder_its_columns(tmp_path, name):
    log, rows = tmp_path / name, frame(160).assign(z=np.arange(160) / 8)
    write = pd.DataFrame.to_parquet if "parquet" in name else pd.DataFrame.to_csv
    with birchdb.connect(":memory:") as db:
        write(rows[:100], log, index=False)
        tree = fed(db, "part", log, columns="y,z,x")
        for seed, columns in enumerate(["x,y,z", "x,z,y"], 1):
            larger = fed(db, columns, frame(40, seed).assign(z=0.5), columns=columns)
            larger.merge(tree)
            tree = larger
        for stop, added in [(130, 30), (160, 30), (100, 0)]:
            write(rows[:stop], log, index=False)
            assert tree.ingest(log).added == added
        assert tree.n == 240


@pytest.mark.parametrize("options", [{"cursor": "id"}, {"mode": "append"}])
def test_trees_on_one_table_are_refused(db, database_url, tmp_path, options):
    add_events(database_url, 0, 100)
    db.ingest("here", table="events", cursor="id")
    query(database_url, "DELETE FROM events WHERE id < 50")
    with birchdb.connect(tmp_path / "other.db") as other:
        other.ingest("there", table="events", source_db=database_url, **options)
        with pytest.raises(ConflictError, match="table events"):
            db.merge("here", other.tree("there"))
        with pytest.raises(ConflictError, match="table events"):
            other.merge("there", db.tree("here"))


def test_shards_with_tables_of_one_name_keep_their_own_cursors(db, database_url, tmp_path):
    shards = [str(tmp_path / f"shard{number}.db") for number in range(2)]
    for seed, shard in enumerate(shards):
        add_events(shard, 0, 100, seed)
        with birchdb.connect(shard) as other:
            other.ingest("events", table="events", cursor="id")
        db.merge("all", (shard, "events"))
    for seed, shard in enumerate(shards):
        add_events(shard, 100, 7, seed)
        assert db.ingest("all", table="events", source_db=shard, cursor="id").added == 7
    assert db.tree("all").n == 214


@pytest.mark.parametrize("options", [{"columns": "y,x"}, {"key": "id", "mode": "append"}, {}])
def test_a_merged_cursor_is_followed_whatever_columns_its_tree_had(db, database_url, options):
    tree = fed(db, "all", frame(40, 1, first_id=1000), exclude="id", **options)
    add_events(database_url, 0, 100)
    db.ingest("part", table="events", cursor="id", columns="y,x" if "key" in options else "x,y")
    tree.merge(db.tree("part"))
    for first_id in (100, 107):
        add_events(database_url, first_id, 7)
        assert db.run("all", table="events", cursor="id", k=3).ingested.added == 7
    both = pd.concat([frame(40, 1), frame(114)])[tree.columns]
    np.testing.assert_allclose(tree.entries().total().mean[0], both.mean())
    assert scalar(database_url, "SELECT count(*) FROM all_labels") == 114


def test_keyed_trees_merge_by_key_and_only_with_each_other(db):
    tree = fed(db, "all", frame(100, first_id=0), key="id", max_entries=30)
    other = fed(db, "part", frame(100, 1, first_id=60), key="id")
    assert tree.merge(other).added == 60
    both = pd.concat([frame(60), frame(100, 1)])
    np.testing.assert_allclose(tree.entries().total().mean[0], both.mean())
    tree.forget(keys=[70])
    other.condense(10)
    assert tree.merge(other).already_merged == ["part"]
    keyless = fed(db, "keyless", frame(30, 2))
    for target, source in [(tree, keyless), (keyless, tree)]:
        with pytest.raises(InvalidValueError, match="same key"):
            target.merge(source)


def test_ageing_is_no_change_and_is_applied_before_adding(db, calendar):
    tree, part = fed(db, "all", frame(100)), fed(db, "part", frame(100, 1))
    part.maintain(half_life="1d")
    calendar.wait(days=1)
    assert tree.merge(part).added == pytest.approx(50)
    calendar.wait(days=1)
    part.maintain()
    assert tree.merge(part).already_merged == ["part"]
    assert tree.n == pytest.approx(150)


def test_a_backup_that_went_its_own_way_is_not_taken_for_its_original(db, tmp_path):
    with birchdb.connect(tmp_path / "a.db") as first:
        first.ingest("t", frame(50))
    shutil.copy(tmp_path / "a.db", tmp_path / "b.db")
    for seed, name in enumerate(["a.db", "b.db"], 1):
        with birchdb.connect(tmp_path / name) as each:
            each.tree("t").insert(frame(5, seed))
    db.merge("all", (tmp_path / "a.db", "t"))
    with pytest.raises(ConflictError, match="has changed"):
        db.merge("all", (tmp_path / "b.db", "t"))


def picture(url):
    relations = {
        "labels": "id, cluster_id, distance, CAST(is_outlier AS int), run_id",
        "history": "run_id, cluster_id, n, n_labelled, radius",
        "lineage": "run_id, from_cluster, to_cluster, n, event",
        "entries": "entry_id, node_id, cluster_id, n",
    }
    return [
        sorted(query(url, f"SELECT {fields} FROM t_{name}"), key=repr)
        for name, fields in relations.items()
    ]


@pytest.mark.parametrize(
    ("options", "table_moves"),
    [
        ([], "before"),
        ([], "never"),
        (["--cursor", "id"], "after"),
        (["--cursor", "id"], "never"),
        (["--mode", "append"], "after"),
    ],
)
def test_a_moved_tree_carries_on_where_it_stopped(cli, move, options, table_moves):
    old, new = move
    for first_id in (0, 100):
        add_events(old, first_id, 100)
        command = "run", old, "t", "--table", "events", "-k", 3, "--max-entries", 40, *options
        assert cli(*command).code == 0
    if table_moves == "before":
        add_events(new, 0, 200)
    assert cli("merge", new, "t", "--from", old, "t").code == 0
    assert picture(new) == picture(old)
    runs = [json.loads(cli("info", url, "t", "--json").out)["run"] for url in move]
    assert runs[0] == runs[1]
    assert not json.loads(cli("run", new, "t", "--json").out)["is_new"]

    if table_moves == "after":
        add_events(new, 0, 200)
    add_events(old if table_moves == "never" else new, 200, 30)
    source = ["--table", "events", *options] if table_moves == "after" else []
    run = json.loads(cli("run", new, "t", *source, "--json").out)
    assert (run["run_id"], run["n"], run["ingested"]["added"]) == (3, 230, 30)
    assert {link["event"] for link in run["lineage"]} == {"continued"}
    assert query(new, "SELECT count(*), count(DISTINCT id) FROM t_labels") == [(230, 230)]

    if table_moves != "never":
        add_events(old, 200, 30)
    assert cli("merge", old, "back", "--from", new, "t").code == 0
    assert json.loads(cli("run", old, "back", "--json").out)["n"] == 230
    assert cli("check", new).code == cli("check", old).code == 0


def test_a_moved_tree_knows_its_file_its_hierarchy_and_its_policy(move, tmp_path, calendar):
    log, wide = tmp_path / "log.npy", np.tile(points(100), 40)
    np.save(log, wide)
    with birchdb.connect(move[0]) as old, birchdb.connect(move[1]) as new:
        old.run("t", log, k=3, method="ward")
        old.maintain(half_life="1d")
        calendar.wait(days=1)
        new.merge("t", old.tree("t"))
        tree = new.tree("t")
        assert tree.ingest().added == 0
        assert np.array_equal(tree.entries().ssd, old.tree("t").entries().ssd)
        assert np.array_equal(tree.predict(wide), old.tree("t").predict(wide))
        assert tree.cut(2).k == 2
        assert tree.maintain().ok
        assert tree.n == pytest.approx(50)


def test_a_cursor_of_times_survives_its_tables_move(move):
    old, new = move
    rows = [(f"2030-01-01T10:{row // 2:02}:00.000000", row % 7, 1.5 * row) for row in range(100)]
    for url, count in ((old, 91), (new, 100)):
        query(url, "CREATE TABLE events (at timestamp, x float8, y float8)")
        execute_many(url, "INSERT INTO events VALUES (?, ?, ?)", rows[:count])
    with birchdb.connect(old) as before, birchdb.connect(new) as after:
        before.run("t", table="events", cursor="at", k=2)
        after.merge("t", before.tree("t"))
        assert after.run("t").n == 100
    assert scalar(new, "SELECT count(*) FROM t_labels") == 100


def test_four_quarters_of_birch1_cluster_as_well_as_the_whole(db, shared_data):
    rows = pd.read_csv(shared_data / "benchmarks" / "birch1.csv.gz").drop(columns="label")
    values = rows.to_numpy(float)

    def squared_error(tree):
        run = tree.cluster(100)
        centres = run.centers[np.searchsorted(run.cluster_ids, tree.predict(rows))]
        return ((values - centres) ** 2).sum()

    parts = [fed(db, f"part {n}", rows[n * 25_000 : (n + 1) * 25_000]) for n in range(4)]
    assert db.merge("merged", *parts).added == len(rows)
    assert squared_error(db.tree("merged")) < 1.01 * squared_error(fed(db, "whole", rows))
