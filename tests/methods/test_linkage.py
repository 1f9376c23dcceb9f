from itertools import combinations

import numpy as np
import pytest
from scipy.cluster import hierarchy as scipy_hierarchy
from sklearn.metrics import adjusted_rand_score

from birchdb.errors import CorruptionError, InvalidValueError
from birchdb.methods.hierarchy.cuts import cut
from birchdb.methods.interface import Entries, Request
from tests.methods.cases import FIVE, P, groups, points, run

LINKAGES = ["single", "complete", "average", "centroid", "ward"]


@pytest.mark.parametrize(
    ("name", "rows", "heights"),
    [
        ("single", P, [1.5, 2, 2, 3.5]),
        ("complete", P, [1.5, 2, 2.5, 5.39]),
        ("single", FIVE, [5, 7.07, 11.18, 18.03]),
        ("complete", FIVE, [5, 7.07, 14.14, 25.50]),
    ],
)
def test_worked_heights(name, rows, heights):
    assert run(name, points(rows), k=1).linkage[:, 2] == pytest.approx(heights, abs=0.005)


@pytest.mark.parametrize("shift", [0, 1e9])
def test_ward_takes_a_cheapest_merge_at_every_step_among_ties(shift):
    rows = np.random.default_rng(0).integers(0, 4, (50, 3)).astype(float)
    live = {i: rows[[i]] for i in range(len(rows))}

    def height(a, b):
        return np.linalg.norm(a.mean(axis=0) - b.mean(axis=0)) / np.sqrt(
            0.5 / len(a) + 0.5 / len(b)
        )

    for step, (a, b, found, _) in enumerate(run("ward", points(rows + shift), k=1).linkage):
        cheapest = min(height(*pair) for pair in combinations(live.values(), 2))
        assert [found, height(live[a], live[b])] == pytest.approx([cheapest] * 2, abs=1e-5)
        live[len(rows) + step] = np.vstack([live.pop(a), live.pop(b)])


def test_worked_cuts():
    assert groups(run("single", points(P), distance_threshold=2.2)) == [[1, 2, 3], [4, 5]]
    assert groups(run("complete", points(P), distance_threshold=2.2)) == [[1], [2, 3], [4, 5]]


@pytest.mark.parametrize("name", LINKAGES)
@pytest.mark.parametrize("width", [1, 2, 7, 16, 17, 784])
def test_merges_and_cuts_equal_scipys(name, width):
    rows = np.random.default_rng(width).normal(size=(300, width))
    expected = scipy_hierarchy.linkage(rows, name)
    linkage = run(name, points(rows), k=1).linkage
    np.testing.assert_allclose(linkage, expected, rtol=1e-9)
    for step in (100, 280, 297):
        distance = expected[step, 2] * (1 + 1e-9)
        labels = scipy_hierarchy.fcluster(expected, distance, "distance")
        for request in (Request(distance_threshold=distance), Request(k=labels.max())):
            assert (
                adjusted_rand_score(labels, cut(name, points(rows), linkage, request).labels) == 1
            )


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("kind", ["normal", "grid", "scales"])
def test_the_k_d_tree_finds_the_spanning_tree(kind, width):
    random = np.random.default_rng(width)
    rows = random.normal(size=(2500, width))
    if kind == "grid":
        rows = np.round(rows * 4)
    elif kind == "scales":
        rows *= 10.0 ** random.integers(-30, 30, (2500, 1))
    expected = scipy_hierarchy.linkage(rows, "single")
    found = run("single", points(rows), k=5).linkage
    np.testing.assert_allclose(scipy_hierarchy.cophenet(found), scipy_hierarchy.cophenet(expected))


@pytest.mark.parametrize("name", [*LINKAGES, "diana"])
@pytest.mark.parametrize("width", [2, 20])
def test_a_weight_acts_like_equal_points(name, width):
    random = np.random.default_rng(1)
    rows, weights = random.normal(size=(60, width)), random.integers(1, 6, 60)
    weighted = run(name, points(rows, weights), k=7)
    repeated = run(name, points(rows.repeat(weights, axis=0)), k=7)
    np.testing.assert_allclose(weighted.linkage[:, 2], repeated.linkage[-59:, 2])
    assert adjusted_rand_score(weighted.labels.repeat(weights), repeated.labels) == 1


def test_average_starts_from_the_distance_between_the_entries_rows():
    left, right = np.random.default_rng(0).normal(size=(2, 9, 3))
    entries = Entries(
        np.array([9.0, 9.0]),
        np.array([left.mean(axis=0), right.mean(axis=0)]),
        np.array([left.var(axis=0).sum(), right.var(axis=0).sum()]) * 9,
    )
    expected = np.sqrt(((left[:, None] - right) ** 2).sum(axis=2).mean())
    assert run("average", entries, k=1).linkage[0, 2] == pytest.approx(expected)


@pytest.mark.parametrize("name", [*LINKAGES, "diana"])
def test_scipy_draws_the_merges_and_a_later_cut_equals_a_fresh_run(name):
    random = np.random.default_rng(2)
    entries = points(np.round(random.normal(size=(200, 2)), 1), random.uniform(0.1, 9, 200))
    linkage = run(name, entries, k=2).linkage
    assert scipy_hierarchy.is_valid_linkage(linkage, throw=True)
    assert len(scipy_hierarchy.dendrogram(linkage, no_plot=True)["leaves"]) == 200
    for options in ({"k": 9}, {"distance_threshold": 0.5}, {"k_range": (3, 6)}):
        again, fresh = (
            cut(name, entries, linkage, Request(**options)),
            run(name, entries, **options),
        )
        assert np.array_equal(again.labels, fresh.labels)
        assert np.array_equal(again.model.limits, fresh.model.limits)


@pytest.mark.parametrize(
    ("row", "column", "value"), [(0, 0, 99), (0, 1, -1), (3, 0, 1), (1, 0, np.nan), (2, 2, np.nan)]
)
def test_damaged_merges_are_refused(row, column, value):
    linkage = run("ward", points(P), k=1).linkage
    with pytest.raises(CorruptionError):
        cut("ward", points(P), linkage[1:], Request(k=2))
    linkage[row, column] = value
    with pytest.raises(CorruptionError):
        cut("ward", points(P), linkage, Request(k=2))


def test_a_distance_that_leaves_too_many_clusters_is_refused():
    with pytest.raises(InvalidValueError, match="more than 10,000 clusters"):
        run("single", points(np.arange(10_001.0)[:, None]), distance_threshold=0.5)
