"""The default clustering from end to end: rows in, cluster ids out."""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import birchdb
from tests.methods.blobs import GRID, around, reference_kmeans, same_partition


@pytest.fixture
def db(tmp_path):
    with birchdb.connect(tmp_path / "clusters.db") as database:
        yield database


def tree_of(db, rows, name="points", **options):
    tree = db.create_tree(name, **options)
    tree.insert(rows)
    return tree


def read(shared_data, name):
    table = pd.read_csv(shared_data / "benchmarks" / f"{name}.csv.gz")
    return table.iloc[:, :-1].to_numpy(float), table["label"].to_numpy()


def sizes_and_errors(rows, labels):
    clusters = [rows[labels == label] for label in np.unique(labels)]
    return np.array([(len(group), len(group) * group.var(axis=0).sum()) for group in clusters]).T


@pytest.mark.parametrize("name", ["birch1", "s1", "s3", "a1", "a3", "r15", "unbalance"])
def test_benchmark_sets_reach_the_optimum_and_reveal_their_k(db, shared_data, name):
    rows, truth = read(shared_data, name)
    k = truth.max() + 1
    centers = np.array([rows[truth == label].mean(axis=0) for label in range(k)])
    optimum = reference_kmeans(rows, k, init=centers).inertia_
    for order, given in (("given", rows), ("shuffled", np.random.default_rng(0).permutation(rows))):
        tree = tree_of(db, given, order, scale="none")
        tree.cluster(k=k)
        assert sizes_and_errors(rows, tree.predict(rows))[1].sum() <= 1.005 * optimum
    assert tree.cluster(k="auto", fresh=True).k == pytest.approx(k, rel=0.05)


@pytest.mark.parametrize("name", ["letter", "digits"])
def test_real_sets_match_ten_restarts(db, shared_data, name):
    rows, truth = read(shared_data, name)
    tree = tree_of(db, rows, scale="none")
    k = tree.cluster(k=truth.max() + 1).k
    peer = reference_kmeans(rows, k, n_init=10).inertia_
    assert sizes_and_errors(rows, tree.predict(rows))[1].sum() <= 1.01 * peer


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(("shape", "target"), [("grid", 1.88), ("sine", 2.01)])
def test_the_birch_papers_sets(db, shape, target, shuffled):
    random, steps = np.random.default_rng(1), np.arange(100)
    centers = {
        "grid": 4 * np.column_stack(np.divmod(steps, 10)),
        "sine": np.column_stack([2 * np.pi * steps, 25 * np.sin(2 * np.pi * steps / 25)]),
    }[shape]
    rows = centers.repeat(1000, axis=0) + random.normal(size=(100_000, 2))
    tree = tree_of(db, random.permutation(rows) if shuffled else rows)
    tree.cluster(k=100)
    sizes, errors = sizes_and_errors(rows, tree.predict(rows))
    assert np.sqrt(2 * sizes @ errors / (sizes @ (sizes - 1))) <= target


@pytest.mark.parametrize(("shift", "factor"), [(1e9, 1), (0, 1e-9), (0, 1e9)])
def test_shifted_and_scaled_blobs(db, shift, factor):
    rows, truth = around(GRID, 5000, np.random.default_rng(0))
    tree = tree_of(db, rows * factor + shift)
    tree.cluster(k=10)
    assert same_partition(tree.predict(rows * factor + shift), truth)


@pytest.mark.parametrize("scale", ["none", "standard"])
@pytest.mark.parametrize("where", [(1e4, 1e4), (1e4, 0)])
@pytest.mark.parametrize("noise", [0, 250])
def test_five_far_points_are_flagged(db, tmp_path, scale, where, noise):
    random = np.random.default_rng(0)
    blobs, truth = around(GRID, 5000, random)
    thin = random.uniform((-5, -5), (85, 25), (noise, 2))
    rows = np.vstack([blobs, thin, random.normal(where, 1, (5, 2))])
    pd.DataFrame(rows, columns=["x", "y"]).to_csv(tmp_path / "rows.csv", index=False)
    tree = db.create_tree("points", scale=scale)
    tree.ingest(tmp_path / "rows.csv")
    tree.cluster(k=10)
    tree.label(tmp_path / "rows.csv")
    with closing(sqlite3.connect(tmp_path / "clusters.db")) as sql:
        query = "select cluster_id, is_outlier from points_labels order by row_number"
        labels, flagged = np.array(sql.execute(query).fetchall()).T
    assert same_partition(labels[:5000], truth)
    assert flagged[-5:].all()
    assert flagged[:5000].mean() < 0.002


def test_ids_hold_over_twenty_batches(database_url):
    random, seen = np.random.default_rng(0), set()
    with birchdb.connect(database_url) as db:
        tree = db.create_tree("points")
        for _ in range(20):
            tree.insert(around(GRID, 500, random)[0])
            tree.cluster(k=10)
            seen.add(tuple(tree.predict(GRID)))
    assert len(seen) == 1


@pytest.mark.parametrize("k", [9, "auto"])
def test_customers_keep_their_ids_and_a_new_group_is_born(db, tmp_path, shared_data, k):
    table = pd.read_csv(shared_data / "tables" / "credit_card_customers.csv.gz").dropna()
    key, random = table.columns[0], np.random.default_rng(0)
    features, tree = table.drop(columns=key), db.create_tree("customers")

    def night(rows, k):
        rows.to_csv(tmp_path / "night.csv", index=False)
        tree.ingest(tmp_path / "night.csv", key=key, mode="snapshot")
        tree.cluster(k=k, method="kmeans")
        return tree.predict(features)

    nights = [night(table[random.random(len(table)) > 0.02], 8) for _ in range(4)]
    group = features.mean().to_numpy() + features.std().to_numpy() * random.normal(
        12, 0.3, (300, features.shape[1])
    )
    group = pd.DataFrame(group, columns=features.columns)
    nights.append(night(pd.concat([table, group.assign(**{key: group.index.astype(str)})]), k))
    *steady, last = (np.diff(nights, axis=0) != 0).mean(axis=1)
    assert max(steady) < 0.02
    # The group is too large to be wild values, so the scale follows it, and borders move.
    assert last < 0.2 and set(nights[-1]) == set(nights[-2])

    (new_id,) = set(tree.predict(group))
    assert new_id > np.max(nights[:-1])
    with closing(sqlite3.connect(tmp_path / "clusters.db")) as sql:
        query = "select event from customers_lineage where to_cluster = ?"
        assert sql.execute(query, [int(new_id)]).fetchall() == [("born",)]
