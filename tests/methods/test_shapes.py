"""The methods that follow shapes, on the entries of a CF-tree with the default budget."""

import numpy as np
import pytest
from scipy.spatial import KDTree
from sklearn.metrics import adjusted_rand_score

from benchmarks.shapes import (
    EIGHT_SETS,
    SHAPES,
    agreement,
    jittered,
    labelled_set,
    shape,
    summarised,
)
from birchdb.methods.shared.neighbours import nearest_neighbours
from tests.methods.cases import points, predict, run


def test_chameleon_on_the_eight_published_sets(shared_data):
    sets = [labelled_set(shared_data / "benchmarks", name) for name in EIGHT_SETS]
    assert np.mean([agreement("chameleon", *rows_and_truth) for rows_and_truth in sets]) >= 0.92


def test_chameleon_on_a_million_rows(shared_data):
    rows, truth = labelled_set(shared_data / "benchmarks", "chameleon_t4_8k")
    assert agreement("chameleon", *jittered(rows, truth, 1_000_000, 1.0)) >= 0.92


def test_cure_tells_a_large_disc_from_two_small_ones(shared_data):
    assert agreement("cure", *labelled_set(shared_data / "benchmarks", "cure_t0")) >= 0.95


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(("rows", "noise"), [(1500, 0), (40_000, 0.1)])
def test_chameleon_on_generated_shapes(name, rows, noise):
    assert agreement("chameleon", *shape(name, rows, noise, seed=7)) >= 0.9


@pytest.mark.parametrize("name", ["blobs", "sizes"])
def test_cure_drops_noise(name):
    assert agreement("cure", *shape(name, 2000, 0.1, seed=7)) >= 0.95


@pytest.mark.parametrize("method", ["single", "chameleon"])
def test_rings_are_counted_and_label_new_rows_by_shape(method):
    clustering = run(method, summarised(shape("rings", 3000, seed=1)[0]))
    rows, truth = shape("rings", 3000, seed=2)
    labels, flagged = predict(clustering, rows)
    assert adjusted_rand_score(truth, labels) == 1
    assert flagged.mean() < 0.01
    assert predict(clustering, [(4.5, 0)])[1].all()


def test_chameleon_cuts_where_the_weight_is_thin():
    grid = np.array([(x, y) for x in range(60) for y in range(15)], float)
    for valley in (15, 40):
        weights = np.where(abs(grid[:, 0] - valley) <= 1, 1, 30)
        labels = run("chameleon", points(grid, weights), k=2).labels
        assert adjusted_rand_score((grid[:, 0] < valley)[weights > 1], labels[weights > 1]) == 1


def test_in_chameleon_a_weight_acts_like_equal_points():
    rows = np.unique(shape("moons", 300)[0], axis=0)
    weights = np.random.default_rng(0).integers(1, 5, len(rows))
    weighted = run("chameleon", points(rows, weights), k=5).labels
    repeated = run("chameleon", points(rows.repeat(weights, axis=0)), k=5).labels
    assert np.array_equal(weighted.repeat(weights), repeated)


@pytest.mark.parametrize("width", [1, 3, 200])
def test_nearest_neighbours_are_exact(width):
    rows = np.random.default_rng(width).normal(size=(700, width))
    distances, neighbours = KDTree(rows).query(rows, 11)
    found = nearest_neighbours(rows, 10)
    assert np.array_equal(found[0], neighbours[:, 1:])
    np.testing.assert_allclose(found[1], distances[:, 1:])
