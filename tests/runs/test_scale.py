"""The default scale gives the same answer however the rows arrive."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score


def three_groups(rows, seed=0):
    random = np.random.default_rng(seed)
    groups = random.integers(0, 3, rows)
    points = np.array([[0, 0], [10, 0], [0, 10]])[groups] + random.standard_normal((rows, 2))
    return pd.DataFrame(points * [1, 1000], columns=["x", "y"]), groups


def agreement(db, rows, truth, name="t"):
    return adjusted_rand_score(truth, db.tree(name).predict(rows))


@pytest.mark.parametrize("first", [1, 100])
def test_a_tree_that_starts_small_ends_as_one_loaded_at_once(db, first):
    rows, groups = three_groups(10_000)
    order = np.argsort(groups, kind="stable")
    db.run("t", rows.iloc[order[:first]], k=1)
    grown, whole = db.run("t", rows.iloc[order[first:]], k=3), db.run("whole", rows, k=3)
    assert grown.squared_error == pytest.approx(whole.squared_error, rel=0.03)
    assert grown.n_entries > 4000
    assert agreement(db, rows, groups) > 0.99


def test_a_column_that_starts_to_vary_separates_the_clusters(db):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"x": random.standard_normal(4000), "discount": 0})
    rows.loc[2000:, "discount"] = random.choice([0, 50], 2000)
    db.run("t", rows[:2000], k=2)
    db.run("t", rows[2000:], k=2)
    assert agreement(db, rows, rows.discount) == 1


def test_a_column_of_zeros_does_not_take_over(db):
    rows, groups = three_groups(6000)
    rows["refund"] = np.random.default_rng(1).lognormal(4, 1, 6000) * (rows.index % 100 == 0)
    db.run("t", rows, k=3)
    assert agreement(db, rows, groups) > 0.99


def test_distances_hold_from_night_to_night_on_steady_data(db):
    db.run("t", three_groups(20_000)[0], k=3)
    with db.tree("t")._tree.reading() as access:
        factors = access.published_run().factors
    for night in range(1, 6):
        run = db.run("t", three_groups(500, night)[0])
        assert {link["event"] for link in run.lineage} == {"continued"}
    with db.tree("t")._tree.reading() as access:
        assert access.published_run().factors == factors


def test_birch1_from_its_first_hundred_rows(db, shared_data, tmp_path):
    rows = pd.read_csv(shared_data / "benchmarks" / "birch1.csv.gz")
    truth, path = rows.pop("label"), tmp_path / "rows.csv"
    for count, k in ((100, 3), (len(rows), 100)):
        rows[:count].to_csv(path, index=False)
        db.run("t", path, k=k)
    assert agreement(db, rows, truth) > 0.97
