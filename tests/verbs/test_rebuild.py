import numpy as np
import pandas as pd
import pytest

import birchdb
from birchdb import ConflictError, InvalidValueError, SourceError
from birchdb.verbs import rebuild as verb
from tests.durability.trials import require_totals
from tests.sql import execute_many, query, scalar
from tests.store import released

CENTERS = np.array([[0, 0, 9], [20, 0, 0], [0, 20, 30]])
AB = {"columns": ["a", "b"], "k": 3}


def people(count=300, seed=0, first=1):
    """Three groups, which show in any two of a, b and c."""
    random = np.random.default_rng(seed)
    groups = random.choice(3, count, p=[0.2, 0.3, 0.5])
    frame = pd.DataFrame(CENTERS[groups] + random.normal(size=(count, 3)), columns=[*"abc"])
    frame.insert(0, "id", first + np.arange(count))
    return frame.round(4)


def fill(url, frame, key="PRIMARY KEY"):
    query(url, f"CREATE TABLE IF NOT EXISTS p (id integer {key}, a float, b float, c float)")
    execute_many(url, "INSERT INTO p VALUES (?, ?, ?, ?)", list(frame.itertuples(index=False)))


def save(path, frame):
    frame.to_csv(path, index=False)
    return path


def labels(url):
    return [
        row[0] for row in query(url, "SELECT cluster_id, t_labels.* FROM t_labels ORDER BY 2, 3")
    ]


def holds(tree, frame):
    require_totals(tree, frame[tree.columns].to_numpy())


def is_at_rest(tree):
    run = tree.run()
    return not (run.is_new or run.ingested.added or run.ingested.updated)


@pytest.fixture
def sqlite(tmp_path):
    with birchdb.connect(tmp_path / "only.db") as db:
        yield db


def test_stored_rows_need_no_source_and_the_ids_last(db, database_url):
    fill(database_url, rows := people())
    db.run("t", table="p", k=7)
    tree, first = db.tree("t"), db.run("t", k=3, fresh=True)
    before = labels(database_url)
    query(database_url, "ALTER TABLE p RENAME TO away")
    rebuilt = tree.rebuild(columns=["c", "a"], max_entries=50, scale="none")
    assert (tree.columns, rebuilt.n, rebuilt.run.run_id) == (["c", "a"], 300, first.run_id + 1)
    assert 3 < rebuilt.n_entries <= 50
    holds(tree, rows)
    assert labels(database_url) == before
    assert {(link["event"], link["n"]) for link in rebuilt.run.lineage} == {
        ("continued", n) for n in first.sizes
    }
    history = "SELECT a_mean, c_mean FROM t_history WHERE run_id = 2 ORDER BY cluster_id"
    np.testing.assert_allclose(query(database_url, history), first.centers[:, [0, 2]])
    query(database_url, "ALTER TABLE away RENAME TO p")
    assert is_at_rest(tree)


def test_a_new_column_comes_from_the_table_with_its_changes(db, database_url):
    fill(database_url, people())
    db.run("t", table="p", columns=["a", "b"], k=6)
    db.run("t", k=3, fresh=True)
    other_handle, before = db.tree("t"), labels(database_url)
    other_handle.forget(keys=[1])
    fill(database_url, people(20, 1, 301))
    query(database_url, "UPDATE p SET a = a + 0.5 WHERE id < 9", "DELETE FROM p WHERE id = 320")
    db.tree("t").rebuild(columns=[*"abc"])
    assert labels(database_url)[:300] == before
    history = "SELECT run_id, count(a_mean), count(c_mean) FROM t_history GROUP BY 1 ORDER BY 1"
    assert query(database_url, history) == [(1, 6, 0), (2, 3, 0), (3, 3, 3)]
    other_handle.insert(people(1, 2, 400))
    other_handle.forget(keys=[400])
    require_totals(other_handle, np.array(query(database_url, "SELECT a, b, c FROM p")))
    assert other_handle.run(k=9).k == 9


def test_every_file_that_was_read_is_read_again(db, database_url, tmp_path):
    rows = people(400)
    (folder := tmp_path / "logs").mkdir()
    db.run("t", save(tmp_path / "first.csv", rows[:100]), columns=["a", "b"], k=5)
    save(folder / "1.csv", rows[100:200]), save(folder / "2.csv", rows[150:300])
    db.run("t", folder, k=3, fresh=True)
    tree = db.tree("t")
    ids = tree.predict(rows)
    save(folder / "3.csv", rows[300:])
    assert tree.rebuild(columns=["b", "c"]).run.labelled.labelled == 400
    holds(tree, rows)
    assert (tree.predict(rows) == ids).all()
    assert is_at_rest(tree) and not tree.ingest(tmp_path / "first.csv").added
    assert scalar(database_url, "SELECT count(*) FROM t_labels") == 400


@pytest.mark.parametrize("cause", ["inserted", "found", "forgotten", "corrected", "aged", "merged"])
def test_no_row_is_lost_or_comes_back_in_silence(sqlite, tmp_path, cause, calendar):
    rows, more = people(), people(10, 1, 301)
    sqlite.run("t", save(tmp_path / "old.csv", rows[:100]), **AB)
    sqlite.run("t", save(tmp_path / "new.csv", rows[100:]))
    tree = sqlite.tree("t")
    if cause in ("forgotten", "corrected"):
        tree.forget(rows[:10])
    if cause in ("inserted", "corrected"):
        tree.insert(more)
    if cause == "found":
        (tmp_path / "old.csv").unlink()
    if cause == "aged":
        tree.maintain(half_life="1d")
        calendar.wait(days=1)
        tree.maintain()
    if cause == "merged":
        sqlite.create_tree("u").insert(more[["a", "b"]])
        tree.merge(sqlite.tree("u"))
    n, named = tree.n, cause.replace("corrected", "other values")
    for options in ({"max_entries": 99}, {"columns": ["c"]}, {"key": ["id"]}):
        with pytest.raises(InvalidValueError, match=f"{named}.*--sources-only"):
            tree.rebuild(**options)
    assert (tree.n, tree.columns) == (n, ["a", "b"])
    tree.rebuild(columns=["c"], sources_only=True)
    holds(tree, rows[100:] if cause == "found" else rows)


def test_rows_from_python_can_be_given_again(sqlite):
    rows, tree = people()[[*"abc"]].to_numpy(), sqlite.create_tree("t")
    tree.insert(rows)
    tree.cluster(8)
    ids = tree.cluster(3, fresh=True).cluster_ids
    with pytest.raises(InvalidValueError, match=r"inserted from Python.*SOURCE"):
        tree.rebuild(max_entries=20)
    with pytest.raises(InvalidValueError, match="299 rows"):
        tree.rebuild(rows[1:], max_entries=20)
    rebuilt = sqlite.tree("t").rebuild(rows, columns=["x0", "x2"])
    assert (rebuilt.run.cluster_ids == ids).all() and rebuilt.ingested.scale == "none"
    tree.insert(rows[:5, [0, 2]])  # Its handle last saw three columns.
    require_totals(tree, np.vstack([rows, rows[:5]])[:, [0, 2]])


def test_keyed_rows_that_the_source_lacks_are_kept_or_refused(sqlite, tmp_path):
    rows = people(310)
    sqlite.run("t", save(tmp_path / "p.csv", rows[:300]), key=["id"], **AB)
    tree = sqlite.tree("t")
    tree.insert(rows[300:])
    with pytest.raises(InvalidValueError, match=r"300 rows.*310"):
        tree.rebuild(columns=[*"abc"])
    assert tree.rebuild(columns=["a"]).n == 310
    tree.rebuild(save(tmp_path / "all.csv", rows), columns=[*"abc"])
    holds(tree, rows)


def test_a_row_that_was_skipped_counts_once_its_column_is_gone(sqlite, tmp_path):
    rows = people()
    rows.loc[:9, "c"] = None
    for name, key in (("keyed", ["id"]), ("keyless", None)):
        assert sqlite.run(name, save(tmp_path / "p.csv", rows), key=key, k=3).n == 290
        sqlite.tree(name).rebuild(exclude=["c"])
        holds(sqlite.tree(name), rows)
        assert sqlite.tree(name).rebuild(columns=[*"abc"]).ingested.skipped == 10


def test_a_rewritten_file_is_followed_by_its_key(db, database_url, tmp_path, cli):
    rows = people()
    db.run("t", path := save(tmp_path / "p.csv", rows), k=5)
    db.run("t", k=3, fresh=True)
    before = labels(database_url)
    rows.loc[5:9, "a"] += 0.5
    save(path, rows)
    assert "birchdb rebuild" in cli("run", database_url, "t").err
    result = cli("rebuild", database_url, "t", "--key", "id")
    assert result.code == 0 and "Rebuilt: 300 rows" in result.out and "changed" in result.err
    assert query(database_url, "SELECT CAST(id AS int), cluster_id FROM t_labels ORDER BY 1") == [
        *enumerate(before, 1)
    ]
    rows.loc[0, "b"] += 1
    assert db.run("t", save(path, rows)).ingested.updated == 1
    holds(db.tree("t"), rows)
    db.tree("t").rebuild(mode="append")
    holds(db.tree("t"), rows)


@pytest.mark.parametrize("options", [{"cursor": "id"}, {"mode": "append"}])
def test_an_appended_table_is_read_again_and_can_become_keyed(db, database_url, options):
    fill(database_url, people())
    db.run("t", table="p", **options, **AB)
    tree, before = db.tree("t"), labels(database_url)
    fill(database_url, people(10, 1, 301))
    assert tree.rebuild(columns=[*"abc"]).ingested.mode == "append"
    assert is_at_rest(tree) and tree.n == 310
    query(database_url, "UPDATE p SET a = a + 0.5 WHERE id < 9")
    assert tree.rebuild(mode="upsert").n == 310
    query(database_url, "UPDATE p SET b = b + 0.5 WHERE id < 4")
    assert tree.run().ingested.updated == 3 and labels(database_url)[:300] == before
    require_totals(tree, np.array(query(database_url, "SELECT a, b, c FROM p")))


def test_a_query_is_read_again_and_its_clusters_are_chosen_again(db, database_url):
    fill(database_url, rows := people())
    db.run("t", query="SELECT * FROM p WHERE id > 10", columns=["a", "b"])
    before = labels(database_url)
    assert db.tree("t").rebuild(columns=[*"abc"]).run.method == "auto"
    holds(db.tree("t"), rows[10:])
    assert labels(database_url) == before and is_at_rest(db.tree("t"))


def test_a_source_that_was_only_labelled_is_labelled_again(sqlite, tmp_path, caplog):
    sqlite.run("t", save(tmp_path / "p.csv", people()), **AB)
    tree = sqlite.tree("t")
    tree.label(save(tmp_path / "kept.csv", people(20, 1, 301)))
    tree.label(save(tmp_path / "narrow.csv", people(5, 2, 401).drop(columns="c")))
    assert tree.rebuild(columns=[*"abc"]).n == 300
    assert len(labels(str(tmp_path / "only.db"))) == 320 and "cannot be labelled" in caplog.text


@pytest.mark.parametrize("key", [["id"], None])
def test_feature_options_change_one_at_a_time(db, database_url, tmp_path, key):
    rows = people().assign(kind=lambda rows: np.where(rows.a > 10, "wide", "slim"))
    db.run("t", path := save(tmp_path / "p.csv", rows), key=key, k=3)
    tree, before = db.tree("t"), labels(database_url)
    tree.rebuild(mixed=True, profile=["c"])
    if key:
        path.unlink()
    tree.rebuild(feature_weights={"a": 2})
    tree.rebuild(max_entries=40)
    assert not tree.ingest(rows if key else path, mixed=True, profile=["c"]).added
    features = {each.columns[0]: each.weight for each in tree._tree.record.shape.features}
    assert features == {"a": 2, "b": 1, "c": 0, "kind": 1}
    shares = "SELECT value, count(*) FROM t_categories WHERE share > 0.99 GROUP BY 1 ORDER BY 1"
    assert query(database_url, shares) == [("slim", 2), ("wide", 1)]
    history = "SELECT run_id, count(c_mean), count(kind_mode) FROM t_history GROUP BY 1 ORDER BY 1"
    assert query(database_url, history) == [(1, 3, 0), (2, 3, 3), (3, 3, 3), (4, 3, 3)]
    tree.rebuild(columns=["b", "c"], scale="none")
    assert labels(database_url) == before
    means = query(database_url, "SELECT c_mean FROM t_history ORDER BY run_id, cluster_id")
    np.testing.assert_allclose(means, means[:3] * 5)
    holds(tree, rows)


def test_a_pruned_table_is_refused(sqlite, tmp_path):
    fill(url := str(tmp_path / "only.db"), people())
    sqlite.run("t", table="p", cursor="id", **AB)
    query(url, "DELETE FROM p WHERE id <= 50")
    with pytest.raises(InvalidValueError, match=r"250 rows.*300"):
        sqlite.tree("t").rebuild(max_entries=99)


def test_ids_pass_by_the_labels_where_a_column_has_been_renamed(sqlite, tmp_path):
    rows, url = people(), str(tmp_path / "only.db")
    sqlite.run("t", path := save(tmp_path / "p.csv", rows), columns=["a", "b"], k=6)
    sqlite.run("t", k=3, fresh=True)
    before = labels(url)
    save(path, rows.rename(columns={"a": "x"}))
    with pytest.raises(InvalidValueError, match="cannot be compared"):
        sqlite.tree("t").rebuild(columns=["x", "b"])
    sqlite.tree("t").rebuild(columns=["x", "b"], sources_only=True)
    assert labels(url) == before


def test_what_is_written_meanwhile_is_not_lost(db, database_url, monkeypatch):
    rows = people(320)
    fill(database_url, rows[:300])
    db.run("t", table="p", cursor="id", **AB)
    tree, fill_new = db.tree("t"), verb.from_sources

    def meanwhile(action):
        def filled(*arguments, **options):
            new = fill_new(*arguments, **options)
            action()
            return new

        monkeypatch.setattr(verb, "from_sources", filled)

    if "://" not in database_url:
        query(database_url, "PRAGMA journal_mode = wal")
    meanwhile(lambda: fill(database_url, rows[300:310]))
    assert tree.rebuild(columns=["c"]).n == 300
    assert tree.ingest().added == 10
    meanwhile(lambda: db.tree("t").insert(rows[310:]))
    with pytest.raises(ConflictError, match="run again"):
        tree.rebuild(columns=["a"], sources_only=True)
    holds(tree, rows)


def test_a_refusal_of_the_options_changes_nothing(sqlite, tmp_path):
    sqlite.run("t", save(tmp_path / "p.csv", rows := people()), key=["id"], **AB)
    with pytest.raises(SourceError, match="nope"):
        sqlite.tree("t").rebuild(columns=["nope"])
    assert is_at_rest(sqlite.tree("t"))
    holds(sqlite.tree("t"), rows)


def test_the_released_trees_are_rebuilt_whole_or_refused(tmp_path):
    released.load(url := str(tmp_path / "old.db"), tmp_path)
    outcomes = {}
    with birchdb.connect(url) as db:
        for name in db.trees():
            tree = db.tree(name)
            n, columns, last = tree.n, tree.columns, tree.last_run
            try:
                run = tree.rebuild(max_entries=500).run
            except InvalidValueError as error:
                outcomes[name] = str(error)
            else:
                assert not last or set(run.cluster_ids) & set(last.cluster_ids)
            assert (tree.n, tree.columns, tree.check()) == (pytest.approx(n), columns, [])
    assert [*outcomes] == ["empty"]


def test_a_dask_collection_is_a_source(sqlite):
    frames = pytest.importorskip("dask.dataframe").from_pandas(rows := people(), npartitions=3)
    sqlite.run("t", frames, columns=["a", "b"], k=6)
    sqlite.run("t", frames, k=3, fresh=True)
    ids = (tree := sqlite.tree("t")).predict(rows)
    tree.rebuild(frames, columns=["b", "c"])
    assert (tree.predict(rows) == ids).all()
    holds(tree, rows)


def test_a_tree_of_numbers_becomes_one_of_categories(sqlite, tmp_path):
    rows = people().assign(x=lambda rows: rows.a > 10, y=lambda rows: rows.b > 10, z="z")
    sqlite.run("t", save(tmp_path / "p.csv", rows), **AB)
    ids = (tree := sqlite.tree("t")).predict(rows)
    run = tree.rebuild(categorical=True, columns=[*"xyz"], k=3, theta=0.9).run
    assert run.method == "rock" and (tree.predict() == ids).all()
    assert tree.rebuild(max_entries=100).n_entries == 100 and is_at_rest(tree)
