"""`auto` as the default, from night to night."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import adjusted_rand_score

import birchdb
from benchmarks.shapes import labelled_set, shape
from tests.api.data import save_csv


@pytest.fixture
def tree():
    with birchdb.connect(":memory:") as db:
        yield db.create_tree("t")


def around(*centres, count=150, seed=0):
    rows = np.repeat(np.array(centres, float), count, axis=0)
    return rows + np.random.default_rng(seed).normal(size=rows.shape)


THREE = (0, 0), (10, 0), (0, 10)


def events(run):
    return sorted(link["event"] for link in run.lineage if link["event"] != "continued")


@pytest.mark.parametrize("far", [[(60, 60), (-50, 70)], [(200, 0), (400, 5)]])
def test_far_groups_are_born_and_the_old_ones_keep_their_ids(db, far):
    tree, old = db.create_tree("t"), around(*THREE)
    tree.insert(old)
    assert (tree.cluster().method, tree.cluster().k) == ("auto", 3)
    before = tree.predict(old)
    tree.insert(around(*far, seed=1))
    assert events(tree.cluster()) == ["born", "born"]
    assert np.mean(tree.predict(old) != before) < 0.01


def test_a_group_that_goes_splits_no_other(tree):
    staying, leaving = around(*THREE), around((10, 10), seed=1)
    tree.insert(np.r_[staying, leaving])
    assert tree.cluster().k == 4
    before = tree.predict(staying)
    tree.forget(leaving)
    assert events(tree.cluster()) == ["retired"]
    assert np.array_equal(tree.predict(staying), before)


@pytest.mark.parametrize("method", ["auto", "graph"])
def test_a_new_group_beside_shapes(tree, method):
    old = shape("moons", 600)[0]
    tree.insert(old)
    assert tree.cluster(method=method).k == 2
    before = tree.predict(old)
    tree.insert(around((30, 20), count=100) / 10)
    assert events(tree.cluster()) == ["born"]
    assert np.array_equal(tree.predict(old), before)


def test_segments_stay_beside_a_group_that_arrives(tree):
    old = around((0, 0, 0), count=800)
    tree.insert(old)
    assert tree.cluster().structure == "segments"
    before = tree.predict(old)
    tree.insert(around((12, 12, 12), count=100, seed=1))
    assert events(tree.cluster()) == ["born"]
    tree.insert(around((0, 0, 0), count=50, seed=2))
    assert events(tree.cluster()) == []
    assert np.mean(tree.predict(old) != before) < 0.02


def test_segments_that_stay_as_they_are_claim_no_group(db):
    noise = np.random.default_rng(0).normal(size=(1500, 6))
    for gap in 0, 2:
        rows = noise + gap * np.eye(6)[np.arange(1500) % 6]
        columns = {f"c{number}": column for number, column in enumerate(rows.T)}
        run = db.run("t", pl.DataFrame(columns | {"id": range(1500)}), key="id")
    assert db.tree("t").cluster(fresh=True, dry_run=True).structure != "segments"
    assert (run.k, run.finding[:15]) == (5, "no clear groups")


def test_segments_of_a_given_number_are_carried_on(tree):
    old = around((0, 0, 0), count=600)
    tree.insert(old)
    tree.cluster(k=7)
    before = tree.predict(old)
    tree.insert(around((12, 12, 12), count=100, seed=1))
    run = tree.cluster(k="auto")
    assert (run.method, run.k, events(run)) == ("auto", 8, ["born"])
    assert np.mean(tree.predict(old) != before) < 0.05


def test_a_tree_that_starts_small_ends_with_the_true_groups(tree):
    rows, truth = shape("frame", 1500, seed=1)
    for batch in np.split(rows, [12, 60, 300]):
        tree.insert(batch)
        run = tree.cluster()
    assert run.k == 4
    assert adjusted_rand_score(truth, tree.predict(rows)) >= 0.98


@pytest.mark.parametrize("kind", ["segments", "round", "graph"])
def test_steady_data_keeps_its_ids(tree, kind):
    random = np.random.default_rng(2)
    rows = {
        "segments": random.lognormal(0, 0.5, (1600, 4)),
        "round": random.permutation(around((0, 0), (5, 0), (0, 5), (5, 5), count=400)),
        "graph": shape("rings", 1600, 0.02)[0],
    }[kind]
    first, *later = np.split(rows, [1200, 1330, 1460])
    tree.insert(first)
    tree.cluster()
    for batch in later:
        before = tree.predict(first)
        tree.insert(batch)
        assert tree.cluster().structure == kind
        assert np.mean(tree.predict(first) != before) < 0.02


def test_the_default_follows_whether_a_number_is_given(tree):
    tree.insert(around(*THREE, count=20))
    asked = [{"k": 4}, {}, {"k": "auto"}, {"k": (2, 6)}, {"k": 2}, {"method": "auto"}]
    runs = [tree.cluster(**options) for options in asked]
    assert [(run.method, run.k) for run in runs] == [
        *[("kmeans", 4)] * 2,
        *[("auto", 3)] * 2,
        ("kmeans", 2),
        ("auto", 3),
    ]
    assert runs[0].finding is None
    assert tree.cluster(k="auto", method="kmeans").method == "kmeans"
    assert tree.cluster(k=(2, 5)).method == "kmeans"


def test_the_finding_is_printed_stored_and_reported(cli, database_url, tmp_path):
    file = save_csv(tmp_path / "a.csv", around(*THREE, count=40))
    line = "3 round groups, very clear"
    assert line in cli("run", database_url, "t", file).out
    assert line in cli("run", database_url, "t").out
    assert cli("report", database_url, "t", "-o", tmp_path / "r.html").code == 0
    assert line in (tmp_path / "r.html").read_text()
    even = save_csv(tmp_path / "b.csv", np.random.default_rng(0).random((200, 2)))
    assert "only a division" in cli("run", database_url, "u", even).out


def test_maintain_stays_automatic(tree):
    tree.insert(around(*THREE, count=50))
    tree.cluster()
    tree.insert(around((40, 40), count=50))
    assert tree.maintain().ok
    assert len(set(tree.predict(np.array([*THREE, (40, 40)], float)))) == 4


def test_passes_keep_to_centres(tree):
    rows = shape("moons", 400)[0]
    assert tree.run(rows).structure == "graph"
    with pytest.raises(birchdb.InvalidValueError, match="run with --passes"):
        tree.label(rows, passes=1)
    assert tree.run(rows, passes=1).structure == "round"


def test_credit_cards_give_one_k_in_any_order(shared_data):
    pd = pytest.importorskip("pandas")
    table = pd.read_csv(shared_data / "tables/credit_card_customers.csv.gz").iloc[:, 1:].dropna()
    ks = []
    for rows in (table, table[::-1], table.sort_values("PURCHASES")):
        with birchdb.connect(":memory:") as db:
            db.create_tree("t").insert(rows)
            ks.append(db.tree("t").cluster().k)
    assert max(ks) - min(ks) <= 1


def test_digits_beat_kmeans_with_the_true_k(tree, shared_data):
    rows, truth = labelled_set(shared_data / "benchmarks", "digits")
    tree.insert(rows)
    tree.cluster()
    assert adjusted_rand_score(truth, tree.predict(rows)) >= 0.78
