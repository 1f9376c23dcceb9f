from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from birchdb.errors import InvalidValueError
from birchdb.methods.interface import Entries, Request
from birchdb.methods.kmeans.lloyd import Solution
from birchdb.methods.kmeans.method import cluster
from birchdb.methods.kmeans.search import improve
from birchdb.methods.shared.quality import measure
from tests.methods.blobs import GRID, around, reference_kmeans, same_partition
from tests.methods.cases import P, groups, points


def test_the_worked_example():
    start = np.array([np.mean([P[0], P[1], P[3]], axis=0), np.mean([P[2], P[4]], axis=0)])
    for warm in (start, None):
        clustering = cluster(points(P), Request(k=2, warm_centers=warm))
        assert groups(clustering) == [[1, 2, 3], [4, 5]]
        assert np.allclose(clustering.model.prototypes, [(0.5, 2 / 3), (5, 1)])
        assert measure(points(P), clustering).squared_error == pytest.approx(6.167, abs=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_small_weighted_problems_come_close_to_the_best_of_all_partitions(seed):
    random = np.random.default_rng(seed)
    rows, weights = random.random((8, 2)), random.uniform(1, 5, 8)
    members = np.array(list(product(range(3), repeat=8)))[:, None] == np.arange(3)[:, None]
    sums, sizes = (members * weights) @ rows, np.maximum(members @ weights, 1e-9)
    best = weights @ (rows**2).sum(axis=1) - ((sums**2).sum(axis=2) / sizes).sum(axis=1).max()
    entries = points(rows, weights)
    assert measure(entries, cluster(entries, Request(k=3))).squared_error <= 1.001 * best


@pytest.mark.parametrize(("k", "width", "box"), [(100, 2, 60), (40, 8, 4), (30, 200, 0.7)])
def test_it_does_as_well_as_a_start_from_the_true_centres(k, width, box):
    random = np.random.default_rng(k)
    centers = random.uniform(-box, box, (k, width))
    rows, _ = around(centers, 3000, random)
    found = cluster(points(rows), Request(k=k)).model.prototypes
    error = cdist(rows, found, "sqeuclidean").min(axis=1).sum()
    assert error <= 1.005 * reference_kmeans(rows, k, init=centers).inertia_


def test_the_bounds_change_nothing_in_lloyds_iteration():
    random = np.random.default_rng(0)
    rows, weights = random.random((3000, 3)), random.uniform(1, 9, 3000)
    ours = Solution.around(points(rows, weights), rows[:40]).settle(0, 300)
    plain = reference_kmeans(rows, 40, weights, init=rows[:40], tol=0)
    assert (ours.labels == plain.labels_).all()
    assert ours.error == pytest.approx(plain.inertia_)


def test_the_local_search_escapes_a_bad_start():
    random = np.random.default_rng(0)
    rows, truth = around(GRID, 1000, random)
    stuck = Solution.around(points(rows), rows[truth == 0][:10]).settle(0, 100)
    assert not same_partition(stuck.labels, truth)
    assert same_partition(improve(stuck, random).labels, truth)


def test_a_seed_gives_one_answer_on_any_thread_count(monkeypatch):
    entries = points(np.random.default_rng(0).random((4000, 100)))
    first = cluster(entries, Request(k=40, seed=3))
    monkeypatch.setenv("BIRCHDB_THREADS", "1")
    assert (
        cluster(entries, Request(k=40, seed=3)).model.prototypes == first.model.prototypes
    ).all()


@pytest.mark.parametrize(("shift", "factor"), [(1e9, 1), (0, 1e-9), (0, 1e9)])
def test_shift_and_scale_leave_the_partition(shift, factor):
    rows, truth = around(GRID, 5000, np.random.default_rng(0))
    assert same_partition(cluster(points(rows * factor + shift), Request(k=10)).labels, truth)


def test_k_above_the_distinct_rows_is_named():
    entries = points([(0, 1), (0, 1), (-0.0, 1), (2, 1)])
    assert groups(cluster(entries, Request(k=2))) == [[1, 2, 3], [4]]
    for request in (Request(k=3), Request(k_range=(3, 5))):
        with pytest.raises(InvalidValueError, match="3 clusters from 2 distinct rows"):
            cluster(entries, request)
    with pytest.raises(InvalidValueError, match="lower threshold"):
        cluster(replace(entries, ssd=np.ones(4)), Request(k=3))


@pytest.mark.filterwarnings("error")
def test_awkward_summaries_give_sound_partitions():
    random = np.random.default_rng(0)
    for trial in range(200):
        shape = (random.choice([1, 2, 5, 40]), random.choice([1, 2, 7]))
        kinds = [random.integers(0, 3, shape), random.standard_cauchy(shape) ** 3, np.zeros(shape)]
        rows = kinds[trial % 3] * random.choice([1, 1e80, 1e-200])
        weights = 10 ** (random.uniform(-30, 30, len(rows)) * random.integers(2))
        entries = Entries(weights, rows, weights * rows.var() * random.integers(2))
        k = int(random.integers(len(np.unique(rows, axis=0)) + 1)) or None
        warm = random.normal(size=(random.integers(4), shape[1]))
        clustering = cluster(entries, Request(k=k, warm_centers=warm))
        k = k or len(clustering.model.labels)
        assert set(clustering.labels[~clustering.is_outlier]) == set(range(k))
        assert (clustering.model.limits > 0).all()
        assert np.isfinite(measure(entries, clustering)).all()


def test_a_warm_start_holds_against_an_equally_good_solution():
    entries = points(np.random.default_rng(0).random((3000, 3)))
    first = cluster(entries, Request(k=12, seed=0))
    request = Request(k=12, seed=1, warm_centers=first.model.prototypes)
    assert not same_partition(
        cluster(entries, replace(request, warm_centers=None)).labels, first.labels
    )
    kept = cluster(entries, request).model.prototypes
    assert cdist(kept, first.model.prototypes).min(axis=1).max() < 0.01


@pytest.mark.parametrize("count", [1, 7, 10, 40])
def test_a_poor_warm_start_of_any_size_gives_way(count):
    rows, truth = around(GRID, 2000, np.random.default_rng(0))
    request = Request(k=10, warm_centers=rows[truth < 3][:count])
    assert same_partition(cluster(points(rows), request).labels, truth)


@pytest.mark.parametrize(
    ("k", "width", "box"), [(3, 2, 50), (20, 100, 1), (110, 5, 60), (300, 8, 20)]
)
def test_automatic_k_finds_the_true_one(k, width, box):
    random = np.random.default_rng(k)
    rows, _ = around(random.uniform(-box, box, (k, width)), 3000, random)
    clustering = cluster(points(rows), Request())
    assert len(clustering.model.labels) == pytest.approx(k, rel=0.02)
    assert max(clustering.k_scores, key=clustering.k_scores.get) == len(clustering.model.labels)


def test_automatic_k_looks_past_a_far_group_and_through_noise():
    random = np.random.default_rng(0)
    rows, _ = around(np.vstack([GRID, (2000, 0)]), 3300, random)
    rows = np.vstack([rows, random.uniform(-1e4, 1e4, (100, 2))])
    assert len(cluster(points(rows), Request()).model.labels) == 11


@pytest.mark.parametrize("shape", [(2000, 1), (300, 2), (2000, 10)])
@pytest.mark.parametrize("draw", ["random", "standard_normal", "standard_exponential"])
def test_automatic_k_is_modest_without_clusters(shape, draw):
    rows = getattr(np.random.default_rng(0), draw)(shape)
    assert len(cluster(points(rows), Request()).model.labels) <= 12


@pytest.mark.parametrize(
    ("low", "high", "best"), [(4, 12, 10), (1, 1, 1), (2, 60, 10), (12, 15, 12)]
)
def test_a_range_bounds_the_choice(low, high, best):
    rows, _ = around(GRID, 1000, np.random.default_rng(0))
    clustering = cluster(points(rows), Request(k_range=(low, high)))
    assert len(clustering.model.labels) == best
    assert (min(clustering.k_scores), max(clustering.k_scores)) == (low, high)
