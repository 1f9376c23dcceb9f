"""What `auto` makes of entries, with no earlier run."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from benchmarks.shapes import shape, summarised
from tests.methods.cases import points, predict, run


def blobs(k, count, width, spread=8, seed=0):
    random = np.random.default_rng(seed)
    truth = np.arange(count) % k
    return random.normal(0, spread, (k, width))[truth] + random.normal(size=(count, width)), truth


def sizes(clustering):
    return np.bincount(clustering.labels)


@pytest.mark.parametrize(("k", "count", "width"), [(3, 15, 4), (6, 900, 5), (30, 300, 8)])
def test_round_groups_get_centres(k, count, width):
    rows, truth = blobs(k, count, width)
    clustering = run("auto", points(rows))
    assert clustering.finding.structure == "round"
    assert clustering.finding.clarity > 0.8
    assert len(clustering.model.prototypes) == k
    assert adjusted_rand_score(truth, clustering.labels) == 1


@pytest.mark.parametrize("name", ["moons", "sizes", "frame"])
def test_other_shapes_are_followed(name):
    rows, truth = shape(name, 1200, seed=8)
    clustering = run("auto", points(rows))
    assert clustering.finding.structure == "graph"
    assert adjusted_rand_score(truth, clustering.labels) >= 0.98


@pytest.mark.parametrize("draw", ["normal", "uniform", "lognormal"])
@pytest.mark.parametrize(("count", "width"), [(200, 2), (1000, 6)])
def test_data_without_groups_gets_balanced_segments(draw, count, width):
    rows = getattr(np.random.default_rng(4), draw)(size=(count, width))
    clustering = run("auto", points(rows))
    assert clustering.finding == ("segments", 0)
    assert len(sizes(clustering)) == 5
    assert sizes(clustering).min() >= count / 12


def test_the_slices_of_flags_and_rounded_columns_are_no_groups():
    random = np.random.default_rng(10)
    flag, rounded = (
        2.5 * (random.random(2000) < 0.2),
        np.round(random.normal(size=2000) * 1.5) / 1.5,
    )
    rows = np.c_[random.normal(size=(2000, 2)), flag, rounded]
    assert run("auto", points(rows)).finding.structure == "segments"
    truth = np.arange(2000) % 2
    rows[:, 0] += 8 * truth
    assert adjusted_rand_score(truth, run("auto", points(rows)).labels) > 0.98


def test_flags_that_agree_make_groups():
    random, truth = np.random.default_rng(11), np.arange(900) % 3
    flags = np.eye(3)[truth].repeat(3, axis=1) != (random.random((900, 9)) < 0.03)
    rows = np.c_[random.normal(size=(900, 2)), 2.0 * flags]
    assert adjusted_rand_score(truth, run("auto", points(rows)).labels) > 0.95


def test_segments_of_merged_entries_hardly_depend_on_the_order():
    rows = np.random.default_rng(5).normal(size=(12_000, 3))
    orders = rows, rows[np.argsort(rows[:, 0])]
    one, other = (predict(run("auto", summarised(each)), rows)[0] for each in orders)
    assert adjusted_rand_score(one, other) >= 0.9


@pytest.mark.parametrize("method", ["auto", "graph", "chameleon"])
def test_the_order_of_exact_entries_makes_no_difference(method):
    random = np.random.default_rng(6)
    rows, order = np.round(blobs(4, 500, 3, spread=2)[0]), random.permutation(500)
    one, other = run(method, points(rows)), run(method, points(rows[order] - rows[7]))
    assert adjusted_rand_score(one.labels[order], other.labels) == 1


@pytest.mark.parametrize(("k_range", "k"), [((3, 12), 7), ((10, 20), 10), ((2, 4), 4)])
def test_a_range_gives_the_natural_k_or_the_nearest(k_range, k):
    rows = 12 * np.eye(7)[np.arange(700) % 7] + np.random.default_rng(7).normal(size=(700, 7))
    assert len(sizes(run("auto", points(rows), k_range=k_range))) == k


def test_a_range_does_not_slide_to_its_floor_without_groups():
    rows = np.random.default_rng(8).normal(size=(600, 4))
    assert len(sizes(run("auto", points(rows), k_range=(4, 16)))) == 8


@pytest.mark.parametrize("method", ["auto", "graph"])
def test_any_small_input_gets_an_answer_within_its_range(method):
    random = np.random.default_rng(9)
    for count in (1, 2, 3, 5, 13, 40):
        for scale in (1e-90, 1e90):
            rows = np.round(random.lognormal(0, 2, (count, 2))) * scale
            low = int(random.integers(1, len(np.unique(rows, axis=0)) + 1))
            entries = points(rows, random.lognormal(0, 3, count))
            clustering = run(method, entries, k_range=(low, low + 2))
            assert low <= len(sizes(clustering)) <= low + 2
            assert np.bincount(clustering.labels, ~clustering.is_outlier).all()
