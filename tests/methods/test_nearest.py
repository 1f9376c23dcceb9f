import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from birchdb.errors import InvalidValueError
from birchdb.methods.shared.nearest import nearest, search
from birchdb.methods.shared.sums import sums_by_cluster


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("width", "count"), [(1, 1), (2, 50), (3, 1000), (17, 16), (400, 33)])
def test_matches_brute_force(dtype, width, count):
    random = np.random.default_rng(width)
    points = random.normal(5, 3, (1003, width)).astype(dtype)
    prototypes = random.normal(size=(count, width))
    origin, factors = random.normal(5, 1, width), random.uniform(0.1, 0.5, width)
    index, distance = nearest(points, prototypes, origin, factors)
    truth = cdist((points - origin) * factors, prototypes)
    assert (index == truth.argmin(axis=1)).all()
    assert np.allclose(distance, truth.min(axis=1), rtol=1e-12)


@pytest.mark.parametrize("scale", [1e-120, 1e-9, 1, 1e80])
@pytest.mark.parametrize("far", [1e2, 1e4, 1e6, 1e9])
@pytest.mark.parametrize("width", [3, 5, 70])
def test_groups_far_apart_keep_their_digits(scale, far, width):
    random = np.random.default_rng(0)
    rows = (random.normal(size=(900, width)) + far * random.integers(1, 4, (900, 1))) * scale
    found = search(rows[100:], rows[:100])
    truth = cdist(rows[100:], rows[:100], "sqeuclidean")
    assert (found.prototype == truth.argmin(axis=1)).all()
    assert (found.runner_up <= np.sort(truth)[:, 1] * (1 + 1e-12)).all()


@pytest.mark.parametrize(("width", "values"), [(2, 9), (9, 2)])
def test_ties_go_to_the_lowest_index(width, values):
    points, prototypes = np.split(np.random.default_rng(0).integers(0, values, (570, width)), [500])
    assert (nearest(points, prototypes)[0] == cdist(points, prototypes).argmin(axis=1)).all()


def test_a_row_gets_the_same_answer_in_any_batch_and_layout(monkeypatch):
    random = np.random.default_rng(0)
    points, prototypes = random.random((40_000, 19)), random.random((60, 19))
    monkeypatch.setenv("BIRCHDB_THREADS", "3")
    whole = np.array(nearest(points, prototypes))
    monkeypatch.setenv("BIRCHDB_THREADS", "1")
    assert (nearest(np.asfortranarray(points), prototypes) == whole).all()
    for rows in (slice(5, 6), slice(3, None, 7), slice(0, 0)):
        assert np.array_equal(nearest(points[rows], prototypes), whole[:, rows])


def test_rows_that_are_not_finite_get_no_label():
    points = np.array([[0, 1], [np.nan, 0], [np.inf, 0], [0, -np.inf], [1e100, 0], [4, 0]])
    index, distance = nearest(points, np.array([[0.0, 0], [5, 0]]), factors=np.array([1.0, 0]))
    assert index.tolist() == [0, -1, -1, -1, 0, 1]
    assert np.array_equal(distance, [0, np.nan, np.nan, np.nan, 1e100, 1], equal_nan=True)


@pytest.mark.parametrize("width", [4, 12])
def test_skipping_itself_gives_the_nearest_neighbour(width):
    points = np.random.default_rng(0).random((300, width))
    truth = cdist(points, points) + np.diag(np.full(300, np.inf))
    assert (nearest(points, points, skip=np.arange(300))[0] == truth.argmin(axis=1)).all()
    assert nearest(points[:1], points[:1], skip=np.arange(1))[0] == [-1]


def test_no_matrix_of_rows_by_prototypes_is_made():
    points = np.random.default_rng(0).random((100_000, 2))
    nearest(points[:1], points[:1])
    tracemalloc.start()
    index, _ = nearest(points, points[:10_000])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * 2**20
    assert (index[:10_000] == np.arange(10_000)).all()


def test_wrong_shapes_are_refused():
    with pytest.raises(InvalidValueError, match="3 features"):
        nearest(np.zeros((4, 2)), np.zeros((1, 3)))
    with pytest.raises(InvalidValueError, match="only 2 clusters"):
        sums_by_cluster(np.zeros((1, 2)), None, np.array([2]), 2)


def test_sums_are_stable_and_ignore_the_thread_count(monkeypatch):
    random = np.random.default_rng(0)
    offsets = random.integers(-1000, 1000, (150_000, 64)) / 1024
    weights, labels = random.uniform(0, 2, len(offsets)), random.integers(-1, 3, len(offsets))
    sums = sums_by_cluster(offsets + 1e9, weights, labels, 4)
    for label in range(3):
        rows, own = offsets[labels == label], weights[labels == label]
        mean = np.average(rows, axis=0, weights=own)
        assert sums.n[label] == pytest.approx(own.sum())
        assert np.allclose(sums.mean[label] - 1e9, mean, atol=1e-4)
        assert np.allclose(sums.ssd[label], own @ (rows - mean) ** 2)
    assert sums.n[3] == 0
    monkeypatch.setenv("BIRCHDB_THREADS", "1")
    assert (sums_by_cluster(offsets + 1e9, weights, labels, 4).ssd == sums.ssd).all()
