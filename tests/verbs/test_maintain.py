import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import birchdb
from birchdb.errors import InvalidValueError
from tests.sql import query, scalar
from tests.verbs.samples import add_events, dump, frame, points


def test_ageing_depends_on_the_time_and_not_on_the_jobs(db, calendar):
    trees = [db.create_tree(name) for name in ("often", "once")]
    for tree in trees:
        tree.insert(points(60))
        tree.maintain(half_life="2d")
    for hour in range(6, 97, 6):
        calendar.wait(hours=6)
        trees[0].maintain()
        for tree in trees if hour == 48 else []:
            tree.insert(points(40, 1))
    trees[1].maintain()
    assert trees[1].n == pytest.approx(60 / 4 + 40 / 2, rel=1e-12)
    np.testing.assert_allclose(trees[0].entries().n, trees[1].entries().n, rtol=1e-12)


def test_a_new_half_life_applies_from_then_on(db, calendar):
    tree = db.create_tree("t")
    tree.insert(points(64))
    for half_life, weight in [("1d", 64), ("6h", 32), (0, 2), ("1d", 2), (None, 1)]:
        tree.maintain(half_life=half_life)
        assert tree.n == pytest.approx(weight)
        calendar.wait(days=1)
    calendar.wait(days=-9)
    tree.maintain()
    assert tree.n == pytest.approx(1)


@pytest.mark.parametrize("half_lives", [60, 400, 1060, 1e6])
def test_a_tree_wakes_from_any_idleness(db, calendar, half_lives):
    db.run("t", frame(90), k=3)
    tree = db.tree("t")
    tree.maintain(half_life=1)
    calendar.wait(seconds=half_lives)
    assert tree.maintain().ok
    assert tree.n < 1e-15
    assert sorted(tree.run(frame(90, 1)).sizes) == pytest.approx([30] * 3)
    assert tree.maintain().ok


def test_keyed_trees_do_not_age_and_aged_rows_need_their_weights_to_be_forgotten(db, calendar):
    db.ingest("keyed", frame(30, first_id=0), key="id")
    db.ingest("stream", frame(30))
    keyed, stream = db.maintain(half_life="1d")
    assert "no key" in keyed.faults[0]
    assert stream.ok
    calendar.wait(days=1)
    with pytest.raises(InvalidValueError, match="weigh less"):
        db.tree("stream").forget(frame(10))
    db.tree("stream").forget(frame(10), [0.5] * 10)
    assert db.tree("stream").n == pytest.approx(10)


def test_reclustering_waits_for_enough_change_and_relabels(db, database_url):
    db.run("t", frame(300, first_id=0), key="id", k=3)
    tree = db.tree("t")
    tree.insert(frame(9, 1, first_id=300))
    assert tree.maintain().actions == []
    tree.insert(frame(12, 2, first_id=0))
    assert tree.maintain(recluster_change=0.5).actions == ["store the policy"]
    assert "recluster" in tree.maintain(recluster_change=0.05).actions[-1]
    assert query(database_url, "SELECT count(*), min(run_id) FROM t_labels") == [(309, 2)]
    assert tree.maintain().actions == []


def test_drift_in_scale_and_fit_is_reported_until_it_is_renewed(db, cli, database_url):
    db.run("t", frame(300).assign(z=1.0), k=3)
    query(database_url, "UPDATE birchdb_heads SET scale_frozen = 1, version = version + 1")
    tree = db.tree("t")
    steady = tree.maintain(recluster_change=9)
    assert (steady.scale_drift, steady.fit_drift) == ({}, pytest.approx(1, abs=0.05))
    later = frame(300, 1) * [10, 1]
    tree.insert(later.assign(z=2.0))
    report = tree.maintain()
    ratio = np.concatenate([frame(300).x, later.x]).std() / frame(300).x.std(ddof=0)
    assert report.scale_drift == {"x": pytest.approx(ratio), "z": None}
    assert report.fit_drift > 10
    assert "--rescale" in cli("maintain", database_url).out
    assert cli("condense", database_url, "t", "--rescale").code == 0
    assert tree.maintain().scale_drift == {}


def test_old_runs_jobs_and_abandoned_labels_are_pruned(db, database_url):
    db.run("t", frame(60), k=2)
    for k in (3, 4, 5):
        db.tree("t").cluster(k)
    columns = "(tree_id, generation, source, is_visible, counts, mark)"
    abandoned = f"birchdb_generations {columns} VALUES (1, 9, 'x', false, '{{}}', '{{}}')"
    query(database_url, f"INSERT INTO {abandoned}")
    query(database_url, "INSERT INTO birchdb_labels_1 (generation, row_number) VALUES (9, 1)")
    (report,) = db.maintain(keep_runs=2, keep_jobs=2)
    assert len(report.actions) == 3
    assert query(database_url, "SELECT DISTINCT run_id FROM t_history ORDER BY 1") == [(3,), (4,)]
    assert scalar(database_url, "SELECT count(*) FROM birchdb_labels_1") == 60
    assert scalar(database_url, "SELECT count(*) FROM t_labels JOIN t_runs USING (run_id)") == 60
    jobs = query(database_url, "SELECT verb, status FROM birchdb_jobs ORDER BY job_id")
    assert jobs[-1] == ("maintain", "ok")
    assert len(jobs) <= 3
    assert db.maintain()[0].actions == []


def test_set_aside_entries_are_retried_and_never_dropped(db):
    tree = db.create_tree("t", max_entries=100, set_aside_outliers=True)
    tree.insert(np.random.default_rng(0).standard_t(2, (5000, 2)))
    assert 0 < tree.info()["n_set_aside"] <= 10
    assert "retry" in tree.maintain().actions[0]
    assert tree.n == tree.entries().n.sum() == 5000


def test_a_dry_run_says_what_the_real_one_does_and_writes_nothing(db, cli, database_url, calendar):
    db.run("t", frame(300), k=3, max_entries=50)
    db.tree("t").cluster(2)
    db.tree("t").maintain(half_life="1d")
    calendar.wait(days=1)
    before = dump(database_url)
    command = "maintain", database_url, "--keep-runs", 1, "--json"
    (rehearsal,) = json.loads(cli(*command, "--dry-run").out)
    assert dump(database_url) == before
    (real,) = json.loads(cli(*command).out)
    assert len(real["actions"]) == 4
    assert rehearsal["actions"] == real["actions"]


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE birchdb_heads SET n = 1 WHERE tree_id = 1",
        "UPDATE birchdb_trees SET layout = '{\"kind\": 1}' WHERE tree_id = 1",
        'UPDATE birchdb_trees SET policy = \'{"half_life": "x"}\' WHERE tree_id = 1',
        "DROP TABLE birchdb_labels_1",
    ],
)
def test_one_bad_tree_does_not_stop_the_others(cli, database_url, damage):
    with birchdb.connect(database_url) as db:
        for name in ("a", "b"):
            db.run(name, frame(60), k=2)
        db.tree("b").insert(frame(60, 1))
    cascade = " CASCADE" * ("://" in database_url and damage.startswith("DROP"))
    query(database_url, damage + cascade)
    outcome = cli("maintain", database_url, "--json")
    bad, good = json.loads(outcome.out)
    assert outcome.code == 1
    assert bad["faults"]
    assert not good["faults"]
    assert scalar(database_url, "SELECT sum(n) FROM b_clusters") == 120


def test_overlapping_jobs_do_the_work_once(db, database_url, calendar):
    db.run("t", frame(300), k=3)
    db.maintain(half_life="1d")
    calendar.wait(days=1)

    def maintain(_):
        with birchdb.connect(database_url) as own:
            return own.maintain()[0]

    with ThreadPoolExecutor(4) as pool:
        assert all(report.ok for report in pool.map(maintain, range(4)))
    assert db.tree("t").n == pytest.approx(150)
    assert db.tree("t").last_run.run_id == 2


def test_labels_fade_with_their_rows(db, database_url, calendar):
    for night in range(16):
        add_events(database_url, 10 * night, 10)
        db.run("t", table="events", cursor="id", k=3)
        db.maintain(half_life="1d", keep_runs=2)
        calendar.wait(days=1)
    oldest, count = query(database_url, "SELECT min(id), count(*) FROM t_labels")[0]
    assert oldest in (40, 50)
    assert count == 160 - oldest == scalar(database_url, "SELECT sum(n_labelled) FROM t_clusters")


@pytest.mark.parametrize("is_shared", [False, True])
def test_an_emptied_sqlite_file_shrinks_unless_it_is_shared(tmp_path, is_shared):
    url = str(tmp_path / "test.db")
    with birchdb.connect(url) as db:
        db.ingest("t", frame(30))
        query(url, "CREATE TABLE mine AS SELECT zeroblob(8000000) AS x", "DELETE FROM mine")
        if not is_shared:
            query(url, "DROP TABLE mine")
        db.maintain()
    assert ((tmp_path / "test.db").stat().st_size > 8_000_000) == is_shared


def test_faded_entries_give_up_their_room(db, calendar):
    tree = db.create_tree("t")
    tree.insert(points(50) + 1000)
    tree.maintain(half_life="1d")
    for seed in (1, 2):
        calendar.wait(days=20)
        tree.insert(points(50, seed))
    calendar.wait(days=1)
    tree.maintain()
    assert len(tree.entries()) == 100
