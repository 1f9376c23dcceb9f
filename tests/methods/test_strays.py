"""A bad night takes no cluster, and a cluster that comes back has its own id."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import adjusted_rand_score

import birchdb
from birchdb.errors import InvalidValueError
from birchdb.methods.registry import METHOD_NAMES, find_method
from tests.methods.blobs import GRID, around, same_partition
from tests.methods.cases import points, predict, run
from tests.sql import query

WITH_K = [name for name in METHOD_NAMES if find_method(name).takes_k]


@pytest.fixture
def local(tmp_path):
    with birchdb.connect(tmp_path / "a.db") as db:
        yield db


@pytest.mark.parametrize("name", WITH_K)
@pytest.mark.parametrize(("count", "weight"), [(1, 1000), (12, 1), (25, 1e-3)])
def test_glitches_take_no_cluster_whatever_the_weights(name, count, weight):
    random = np.random.default_rng(count)
    rows, truth = around(GRID[:4], 1200, random)
    glitches = np.column_stack([np.full(count, 9999), random.normal(size=count)])
    weights = weight * (random.lognormal(size=1200 + count) if count == 12 else 1)
    entries = points(np.vstack([rows, glitches]), np.broadcast_to(weights, 1200 + count))
    clustering = run(name, entries, k=4)
    assert adjusted_rand_score(clustering.labels[:1200], truth) > 0.99
    assert clustering.is_outlier[1200:].all()
    assert predict(clustering, glitches)[1].all()


def test_one_heavy_row_takes_not_even_a_spare_cluster():
    rows = np.vstack([around(GRID[:3], 900, np.random.default_rng(0))[0], [(500, 500)]])
    plain, heavy = (run("kmeans", points(rows, np.full(901, w)), k=4) for w in (1, 1000))
    assert heavy.is_outlier[-1]
    assert np.array_equal(plain.labels, heavy.labels)


@pytest.mark.parametrize("name", ["kmeans", "ward", "single", "gmm", "leader"])
def test_min_size_overrides_either_way(name, caplog):
    random = np.random.default_rng(0)
    rows, truth = around(GRID[:3], 900, random)
    entries = points(np.vstack([rows, random.normal(300, 1, (60, 2))]))
    assert not run(name, entries, k=3).is_outlier[900:].any()
    strict = run(name, entries, k=3, options={"min_size": 61})
    assert same_partition(strict.labels[:900], truth)
    assert strict.is_outlier[900:].all()
    few = run(name, entries[:903], k=4, options={"min_size": 3})
    assert same_partition(few.labels, [*truth, 3, 3, 3])
    fewer = run(name, entries, k=5, options={"min_size": 250})
    assert np.bincount(fewer.labels[~fewer.is_outlier]).min() >= 250
    assert "not 5, so that each weighs min_size" in caplog.text
    with pytest.raises(InvalidValueError, match="no group weighs min_size"):
        run(name, entries, k=2, options={"min_size": 1000})


def test_min_size_is_stored_and_may_be_a_share(db):
    random = np.random.default_rng(0)
    tree = db.create_tree("t", scale="none")
    tree.insert(np.vstack([around(GRID[:3], 900, random)[0], random.normal(300, 1, (60, 2))]))
    assert tree.cluster(method="average", distance_threshold=10, min_size=0.1).k == 3
    assert tree.cut(distance_threshold=9).k == tree.cluster().k == 3
    assert tree.cluster(min_size=0).k == 4


@pytest.mark.parametrize("glitch", [400, 9999])
def test_a_night_of_glitched_charges_changes_no_segment(local, shared_data, glitch):
    good = pl.read_csv(shared_data / "tables" / "telco_churn.csv.gz", null_values=" ").drop_nulls()
    charges = good["MonthlyCharges"].clone().scatter(range(0, 6000, 500), glitch)
    nights = []
    for frame in (good, good.with_columns(charges), good):
        run = local.run("t", frame, key="customerID", k=5)
        nights.append(next(iter(local.tree("t").predict_labels(frame))))
        assert run.cluster_ids.tolist() == [0, 1, 2, 3, 4]
    assert nights[1]["is_outlier"][:6000:500].all()
    for night in nights[1:]:
        assert (night["cluster_id"] != nights[0]["cluster_id"]).mean() < 0.01


def test_a_cluster_that_comes_back_has_its_own_id_and_a_stranger_has_not(db, database_url):
    def night(centres, first_key):
        rows = around(np.array(centres), 300 * len(centres), np.random.default_rng(first_key))[0]
        frame = pl.DataFrame({"id": first_key + np.arange(len(rows)), "a": rows[:, 0]})
        frame = frame.with_columns(b=rows[:, 1])
        db.run("t", frame, key="id", mode="snapshot", max_delete=1, k=len(centres), scale="none")
        return db.tree("t").predict(np.array(centres, float)).tolist()

    steady = [(0, 0), (30, 0), (0, 30)]
    first = night([*steady, (60, 60)], 0)
    assert night(steady, 10_000) == first[:3]
    assert night([*steady, (-60, 60)], 20_000) == [*first[:3], 4]
    assert night([*steady, (60, 60), (-60, 60), (0, -60)], 30_000) == [*first, 4, 5]
    events = "SELECT event, to_cluster FROM t_lineage WHERE run_id = 4 AND from_cluster IS NULL"
    assert sorted(query(database_url, events)) == [("born", 5), ("returned", first[3])]
    assert db.tree("t").check() == []
    assert f"Cluster {first[3]} is back" in db.tree("t").report()


@pytest.mark.parametrize("method", ["average", "leader", "hdbscan"])
def test_a_distance_finer_than_the_entries_is_refused_with_advice_that_works(local, method):
    random = np.random.default_rng(0)
    rows, truth = around(random.normal(size=(500, 32)), 1500, random, spread=0.02)
    asked = {"method": method, "distance_threshold": 0.5}
    with pytest.raises(InvalidValueError, match=r"finer than .* --max-entries"):
        local.run("coarse", rows, max_entries=300, **asked)
    local.run("fine", rows, max_entries=1500, min_size=2, **asked)
    assert same_partition(local.tree("fine").predict(rows), truth)


@pytest.mark.parametrize("seed", range(10))
def test_rock_gives_no_cluster_to_one_row(local, seed):
    random = np.random.default_rng(seed)
    profiles, truth = random.integers(5, size=(4, 8)), np.arange(600) % 4
    cells = np.where(
        random.random((600, 8)) < 0.2, random.integers(5, size=(600, 8)), profiles[truth]
    )
    frame = pl.DataFrame(np.char.add("v", cells.astype(str)))
    found = local.run("t", frame, categorical=True, k=4)
    assert found.k == 4
    assert found.sizes.min() > 100
    assert adjusted_rand_score(truth, local.tree("t").predict(frame)) > 0.85
