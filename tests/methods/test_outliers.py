import numpy as np
import pytest
from scipy.spatial.distance import cdist

from birchdb.methods.interface import Entries, Request
from birchdb.methods.kmeans.method import cluster
from birchdb.methods.shared.outliers import build_clustering, find_outliers
from tests.methods.blobs import GRID, around, same_partition
from tests.methods.cases import points, predict

NOISE_BOXES = {
    "none": None,
    "between": ((-5, -5), (85, 25)),
    "around": (-100, 150),
    "wide": (-1e4, 1e4),
    "one side": (0, 1e4),
}


@pytest.mark.parametrize("noise", NOISE_BOXES)
@pytest.mark.parametrize("scatter", [1, 3000])
def test_far_points_and_noise_take_no_cluster_and_drag_no_centre(noise, scatter):
    random = np.random.default_rng(scatter)
    rows, truth = around(GRID, 5000, random)
    far = random.normal(1e4, scatter, (5, 2))
    thin = random.uniform(*NOISE_BOXES[noise], (250, 2)) if NOISE_BOXES[noise] else far[:0]
    clustering = cluster(points(np.vstack([rows, thin, far])), Request(k=10))
    labels, flagged = predict(clustering, rows)
    assert same_partition(labels, truth)
    assert flagged.mean() < 0.001
    assert clustering.is_outlier[-5:].all()
    assert predict(clustering, far)[1].all()
    means = [rows[truth == blob].mean(axis=0) for blob in range(10)]
    assert cdist(means, clustering.model.prototypes).min(axis=1).max() < 0.1


@pytest.mark.parametrize("noise", [0, 200])
def test_a_small_dense_cluster_stays_one(noise):
    random = np.random.default_rng(0)
    rows, truth = around(GRID, 4000, random)
    rows, truth = np.vstack([rows, random.normal(300, 1, (20, 2))]), [*truth, *[10] * 20]
    entries = points(np.vstack([rows, random.uniform(-500, 500, (noise, 2))]))
    labels, flagged = predict(cluster(entries, Request(k=11)), rows)
    assert same_partition(labels, truth)
    assert not flagged[-20:].any()


def test_a_long_tail_keeps_its_clusters():
    random = np.random.default_rng(0)
    spend = random.lognormal(3, 1, (4000, 2)) * (random.random((4000, 1)) < 0.1)
    assert cluster(points(spend), Request(k=6)).is_outlier.mean() < 0.02


@pytest.mark.parametrize("width", [1, 2, 16, 500])
def test_new_ordinary_rows_are_not_flagged_but_far_ones_are(width):
    random = np.random.default_rng(width)
    centers = 100 * np.arange(3)[:, None] * np.ones(width)
    clustering = cluster(points(around(centers, 1500, random)[0]), Request(k=3))
    assert predict(clustering, around(centers, 3000, random)[0])[1].mean() < 0.002
    assert predict(clustering, centers + 6)[1].all()


def test_a_tiny_cluster_borrows_the_others_spread():
    random = np.random.default_rng(0)
    rows = np.vstack([random.normal(size=(20, 3)), random.normal(50, 0.01, (2, 3))])
    clustering = cluster(points(rows), Request(k=2))
    assert clustering.labels[-2:].tolist() == [1, 1]
    assert predict(clustering, random.normal(50, 1, (500, 3)))[1].mean() < 0.01


def test_rows_hidden_in_one_entry_are_not_flagged():
    entries = Entries(np.array([1e4, 1e4]), np.array([[0.0], [100.0]]), np.array([1e4, 1e4]))
    rows = np.random.default_rng(0).normal(size=(5000, 1))
    assert predict(cluster(entries, Request(k=2)), rows)[1].mean() < 0.002


def test_another_method_can_label_by_its_entries():
    random = np.random.default_rng(0)
    rows, truth = around(GRID, 2000, random)
    entries = points(np.vstack([rows, [(500, 500)]]))
    is_outlier = find_outliers(entries, 10)
    assert np.flatnonzero(is_outlier).tolist() == [2000]
    clustering = build_clustering(entries, is_outlier, truth, rows, truth)
    assert clustering.labels[-1] == 9
    assert predict(clustering, around(GRID, 2000, random)[0])[1].mean() < 0.01
    assert predict(clustering, [(10, 10)])[1].all()
