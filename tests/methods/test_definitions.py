"""DIANA, k-medoids, CURE and leader against plain renderings of their definitions."""

from itertools import combinations, product

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from birchdb.errors import InvalidValueError
from birchdb.methods.cure.merges import Growth
from birchdb.methods.leader import one_pass
from tests.methods.cases import P, groups, points, run


def plain_diana(rows, k):
    distance = cdist(rows, rows)
    clusters, diameters = [list(range(len(rows)))], []
    while len(clusters) < k:
        rest = max(clusters, key=lambda members: distance[np.ix_(members, members)].max())
        diameters.append(distance[np.ix_(rest, rest)].max())
        splinter = []
        while len(rest) > 1:
            ahead = distance[np.ix_(rest, rest)].sum(axis=1) / (len(rest) - 1)
            if splinter:
                ahead -= distance[np.ix_(rest, splinter)].mean(axis=1)
            if ahead.max() <= 0:
                break
            splinter.append(rest.pop(ahead.argmax()))
        clusters.append(splinter)
    return sorted(sorted(i + 1 for i in members) for members in clusters), diameters


@pytest.mark.parametrize(("width", "far"), [(1, 1), (2, 1), (30, 1), (2, 1e17)])
@pytest.mark.parametrize("k", [2, 9, 80])
def test_diana_follows_its_definition(width, far, k):
    rows = np.random.default_rng(k).normal(size=(80, width))
    rows[0] *= far
    expected, diameters = plain_diana(rows, k)
    clustering = run("diana", points(rows), k=k, options={"min_size": 1})
    assert groups(clustering) == expected
    np.testing.assert_allclose(clustering.linkage[::-1, 2][: k - 1], diameters)


@pytest.mark.parametrize("k", [1, 2, 3, 8])
@pytest.mark.parametrize("seed", range(3))
def test_no_swap_improves_the_weighted_medoids(k, seed):
    random = np.random.default_rng(seed)
    rows, weights = random.random((150, 3)), random.uniform(0.1, 10, 150)
    clustering = run("kmedoids", points(rows, weights), k=k, seed=seed)
    to_medoids, distance = cdist(clustering.model.prototypes, rows), cdist(rows, rows)
    assert (to_medoids.min(axis=1) == 0).all()
    assert np.array_equal(clustering.labels, to_medoids.argmin(axis=0))
    loss = to_medoids.min(axis=0) @ weights
    for slot in range(k):
        others = np.delete(to_medoids, slot, axis=0).min(axis=0, initial=np.inf)
        assert (np.minimum(distance, others) @ weights).min() >= loss * (1 - 1e-9)


def test_a_weight_pulls_the_medoid_as_equal_points_do():
    rows, weights = np.array([[0.0], [1], [2], [3], [4]]), [1, 1, 1, 1, 5]
    assert run("kmedoids", points(rows), k=1).model.prototypes == [[2]]
    assert run("kmedoids", points(rows, weights), k=1).model.prototypes == [[4]]
    assert run("kmedoids", points(rows.repeat(weights, axis=0)), k=1).model.prototypes == [[4]]


def test_kmedoids_keeps_a_warm_start_that_no_swap_improves():
    entries = points(np.random.default_rng(0).random((300, 2)))
    before = run("kmedoids", entries, k=12).model.prototypes
    after = run("kmedoids", entries, k=12, seed=9, warm_centers=before).model.prototypes
    assert sorted(before.tolist()) == sorted(after.tolist())
    for warm in (before[:3], np.tile(before, (2, 1))):
        assert run("kmedoids", entries, k=7, warm_centers=warm).labels.max() == 6


def plain_cure(rows, weights, k):
    def shrunk(cluster):
        members, scattered = cluster
        mean = np.average(rows[members], axis=0, weights=weights[members])
        return rows[scattered] + 0.3 * (mean - rows[scattered])

    clusters = [([i], [i]) for i in range(len(rows))]
    while len(clusters) > k:
        marks = [shrunk(cluster) for cluster in clusters]
        pairs = combinations(range(len(clusters)), 2)
        a, b = min(pairs, key=lambda pair: cdist(marks[pair[0]], marks[pair[1]]).min())
        members, pool = (x + y for x, y in zip(clusters.pop(b), clusters.pop(a), strict=True))
        anchors, taken = [np.average(rows[members], axis=0, weights=weights[members])], []
        for _ in range(min(10, len(pool))):
            taken.append(pool[cdist(rows[pool], anchors).min(axis=1).argmax()])
            anchors = rows[taken]
        clusters.append((members, taken))
    return np.concatenate([shrunk(cluster) for cluster in clusters])


@pytest.mark.parametrize(("width", "k"), list(product([2, 9], [2, 6])))
def test_cure_follows_its_definition_and_a_weight_acts_like_equal_points(width, k):
    random = np.random.default_rng(width)
    rows, weights = random.normal(size=(50, width)), random.integers(1, 5, 50)
    expected = np.sort(plain_cure(rows, weights, k), axis=0)
    for entries in (points(rows, weights), points(rows.repeat(weights, axis=0))):
        growth = Growth(entries)
        growth.merge_until(k)
        np.testing.assert_allclose(np.sort(growth.representatives()[0], axis=0), expected)


def test_cure_stops_at_a_distance():
    assert groups(run("cure", points(P), distance_threshold=2.2)) == [[1, 2, 3], [4, 5]]
    assert len(groups(run("cure", points(P), distance_threshold=1))) == 5


def test_leaders_worked_example():
    assert groups(run("leader", points(P), distance_threshold=3)) == [[1, 2, 3], [4, 5]]


def test_leader_follows_its_definition_and_a_weight_acts_like_equal_points():
    random = np.random.default_rng(0)
    rows, weights = random.normal(size=(200, 3)), random.integers(1, 5, 200)
    clusters = []
    for row in rows.repeat(weights, axis=0):
        gaps = [np.linalg.norm(np.mean(members, axis=0) - row) for members in clusters]
        if min(gaps, default=np.inf) <= 1.5:
            clusters[np.argmin(gaps)].append(row)
        else:
            clusters.append([row])
    expected = [np.mean(members, axis=0) for members in clusters]
    np.testing.assert_allclose(one_pass(points(rows, weights), 1.5, 200)[0], expected)


def test_leader_refuses_a_threshold_that_gives_too_many_clusters():
    with pytest.raises(InvalidValueError, match="more than 10,000 clusters"):
        run("leader", points(np.arange(10_500.0)[:, None]), distance_threshold=0.5)
