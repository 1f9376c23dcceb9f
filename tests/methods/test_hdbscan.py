import numpy as np
import polars as pl
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import DBSCAN, HDBSCAN
from sklearn.datasets import make_moons
from sklearn.metrics import adjusted_rand_score

import birchdb
from birchdb.errors import InvalidValueError
from birchdb.methods.density.reach import core_distances
from birchdb.methods.interface import Entries
from birchdb.methods.shared.districts import nearest_of_many
from birchdb.methods.shared.nearest import nearest
from birchdb.tree.engine import CFTree
from birchdb.tree.settings import TreeSettings
from tests.api.data import save_csv
from tests.methods.blobs import around
from tests.methods.cases import points, predict, run
from tests.sql import query


def noisy(count, seed=0):
    random = np.random.default_rng(seed)
    rows, truth = make_moons(count, noise=0.06, random_state=seed)
    blob, noise = random.normal(3, 0.2, (count // 4, 2)), random.uniform(-2, 4, (count // 10, 2))
    return np.vstack([rows, blob, noise]), np.r_[truth, [2] * len(blob), [-1] * len(noise)]


def with_noise(clustering):
    return np.where(clustering.is_outlier, -1, clustering.labels)


@pytest.mark.parametrize("weight", [1, 7, 60, 10_000])
def test_core_distances_equal_those_of_the_repeated_rows(weight):
    random = np.random.default_rng(weight)
    rows, weights = random.normal(size=(300, 3)), random.integers(1, 6, 300)
    gaps = np.sort(cdist(rows, rows.repeat(weights, axis=0)))
    expected = gaps[:, min(weight, weights.sum()) - 1]
    assert core_distances(points(rows, weights), weight) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("size", "samples"), [(5, None), (25, None), (60, 4)])
def test_single_rows_give_scikit_learns_clusters_and_noise(seed, size, samples):
    rows = noisy(800, seed)[0]
    ours = with_noise(
        run("hdbscan", points(rows), options={"min_size": size, "min_samples": samples})
    )
    theirs = HDBSCAN(min_cluster_size=size, min_samples=samples, copy=True).fit_predict(rows)
    assert adjusted_rand_score(theirs, ours) > 0.99  # Tied edges may fall either way.


def test_a_distance_gives_dbscans_core_rows():
    rows = noisy(800)[0]
    ours = with_noise(
        run("hdbscan", points(rows), options={"min_size": 10}, distance_threshold=0.15)
    )
    theirs = DBSCAN(0.15, min_samples=10).fit(rows)
    core = theirs.core_sample_indices_
    assert np.array_equal(np.flatnonzero(ours >= 0), core)
    assert adjusted_rand_score(theirs.labels_[core], ours[core]) == 1
    with pytest.raises(InvalidValueError, match="raise that, or lower min_size"):
        run("hdbscan", points(rows), distance_threshold=1e-4)


@pytest.mark.parametrize(("scale", "weight"), [(1e-9, 1000), (1e90, 1e-12)])
def test_units_and_order_do_not_matter(scale, weight):
    rows = noisy(800)[0]
    other = run("hdbscan", points(rows[::-1] * scale, np.full(len(rows), weight)))
    plain = run("hdbscan", points(rows))
    assert adjusted_rand_score(with_noise(plain), with_noise(other)[::-1]) == 1


@pytest.mark.parametrize("rows", [[[1.0]], [[1.0]] * 30, [[0.0], [1.0]] * 30, [[0.0], [5.0]]])
def test_few_distinct_rows_are_a_cluster_each(rows):
    clustering = run("hdbscan", points(rows))
    assert not clustering.is_outlier.any()
    assert adjusted_rand_score(np.ravel(rows).astype(int), clustering.labels) == 1


def test_merged_entries_keep_shapes_noise_and_ids(cli, database_url, tmp_path):
    rows, truth = noisy(12_000)
    order = np.random.default_rng(0).permutation(len(rows))
    rows, truth = rows[order], truth[order]
    file = save_csv(tmp_path / "a.csv", rows[:11_000])
    cli("run", database_url, "t", file, "-k", 7, "--max-entries", 1500)
    assert cli("run", database_url, "t", "--method", "hdbscan").code == 0
    save_csv(file, rows)
    assert cli("run", database_url, "t", "--relabel", "all").code == 0
    stored = query(database_url, "SELECT cluster_id, is_outlier FROM t_labels ORDER BY row_number")
    ids, is_noise = np.array(stored, int).T
    assert adjusted_rand_score(truth[truth >= 0], np.where(is_noise, -1, ids)[truth >= 0]) > 0.98
    assert is_noise[truth < 0].mean() > 0.5
    events = query(database_url, "SELECT event FROM t_lineage WHERE run_id = 3")
    assert events == [("continued",)] * 3
    with birchdb.connect(database_url) as db:
        assert np.array_equal(db.tree("t").predict(rows), ids)
        with pytest.raises(InvalidValueError, match="leave k out"):
            db.tree("t").cluster(3)


@pytest.mark.parametrize("width", [1, 2, 9])
def test_districts_find_the_same_prototypes_as_a_full_search(width):
    random = np.random.default_rng(width)
    rows = random.normal(size=(40_000, width)) + 30 * random.integers(8, size=(40_000, 1))
    rows = rows.round(1)  # For ties.
    prototypes = rows[:1500][np.argsort(rows[:1500, 0])] / 2
    rows[7], rows[8] = np.nan, 1e6
    frame = np.zeros(width), np.full(width, 0.5)
    ours, full = (search(rows, prototypes, *frame) for search in (nearest_of_many, nearest))
    assert np.array_equal(ours, full, equal_nan=True)


def test_in_many_dimensions_few_prototypes_find_the_groups_and_the_noise():
    random = np.random.default_rng(0)
    rows, truth = around(6 * np.eye(12)[:5], 30_000, random)
    noise = random.uniform(-15, 15, (300, 12))
    tree = CFTree(TreeSettings(12, 2000))
    tree.insert(np.vstack([rows, noise]))
    cfs = tree.entries()[1]
    clustering = run("hdbscan", Entries(cfs.n, cfs.mean, cfs.ssd.sum(axis=1)))
    assert len(clustering.model.prototypes) < 500
    labels, flagged = predict(clustering, rows)
    assert adjusted_rand_score(truth, np.where(flagged, -1, labels)) > 0.995
    assert predict(clustering, noise)[1].mean() > 0.98
    assert np.array_equal(predict(clustering, cfs.mean)[1], clustering.is_outlier)


def test_a_distance_links_merged_entries_as_it_would_their_rows(db):
    random = np.random.default_rng(0)
    truth = np.arange(40_000) % 2
    rows = random.random((40_000, 2)) + np.outer(truth, [1.3, 0])
    db.run("t", rows, scale="none", max_entries=500, method="hdbscan", distance_threshold=0.07)
    assert adjusted_rand_score(truth, db.tree("t").predict(rows)) == 1


@pytest.mark.parametrize("width", [1, 2])
def test_chance_bumps_among_merged_entries_are_no_clusters(width):
    tree = CFTree(TreeSettings(width))
    tree.insert(np.random.default_rng(0).normal(size=(50_000, width)))
    cfs = tree.entries()[1]
    clustering = run("hdbscan", Entries(cfs.n, cfs.mean, cfs.ssd.sum(axis=1)))
    assert not clustering.labels.any()
    assert cfs.n[clustering.is_outlier].sum() < 0.05 * 50_000


def test_on_places_a_distance_is_in_metres_even_across_the_date_line(db):
    random, metre = np.random.default_rng(0), 1 / 111_195
    towns = np.array([(0, 180), (1500 * metre, 180), (70, 10)])
    truth = np.arange(600) % 3
    spots = towns[truth] + random.normal(0, 50 * metre, (600, 2))
    spots = np.vstack([spots, [(0, 179.9), (-40, 60)]])
    places = pl.DataFrame({"lat": spots[:, 0], "lon": (spots[:, 1] + 180) % 360 - 180})
    run = db.run("t", places, geo="lat,lon", method="hdbscan", distance_threshold=300)
    (found,) = db.tree("t").predict_labels(places)
    assert run.k == 3
    assert adjusted_rand_score(truth, found["cluster_id"][:600]) == 1
    assert np.flatnonzero(found["is_outlier"]).tolist() == [600, 601]
    assert db.tree("t").cluster(distance_threshold=2000).k == 2
    assert db.tree("t").outliers(places, top=1)["reason"].tolist() == ["lat, lon = -40, 60"]
