"""`graph`, and the parts that it is made of."""

from itertools import product

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from benchmarks.shapes import SHAPES, shape
from birchdb.methods.graph.modularity import Network, communities
from birchdb.methods.graph.valleys import basins
from birchdb.methods.shared.canonical import canonical
from birchdb.methods.shared.neighbours import nearest_neighbours
from tests.methods.cases import points, predict, run


def network_from(matrix):
    source, target = np.nonzero(matrix)
    return Network.of_edges(len(matrix), source, target, matrix[source, target] / matrix.sum())


def modularity(matrix, labels, resolution):
    shares = matrix / matrix.sum()
    expected = resolution * np.outer(shares.sum(axis=0), shares.sum(axis=0))
    return ((shares - expected) * np.equal.outer(labels, labels)).sum()


@pytest.mark.parametrize("resolution", [0.3, 1.0])
def test_communities_come_close_to_the_best_of_all_partitions(resolution):
    random = np.random.default_rng(0)
    for _ in range(5):
        matrix = np.triu(random.random((7, 7)) ** 4, 1)
        matrix += matrix.T
        every = product([0], range(2), *[range(3)] * 5)
        best = max(modularity(matrix, labels, resolution) for labels in every)
        found = communities(network_from(matrix), resolution, random)
        assert modularity(matrix, found, resolution) >= best - 0.02


def test_contracting_a_network_sums_its_edges():
    random = np.random.default_rng(1)
    matrix = np.triu(random.random((30, 30)) * (random.random((30, 30)) < 0.3), 1)
    matrix += matrix.T
    labels = np.arange(30) % 4
    coarse, members = network_from(matrix).contracted(labels), np.eye(4)[labels]
    expected = members.T @ matrix @ members / matrix.sum()
    found = np.zeros((4, 4))
    found[coarse.source, coarse.target] = coarse.weight
    np.testing.assert_allclose(found, expected * (1 - np.eye(4)))
    np.testing.assert_allclose(coarse.volume, expected.sum(axis=0))


@pytest.mark.parametrize("width", [1, 2, 8])
def test_a_normal_cloud_has_no_valleys(width):
    rows = np.random.default_rng(width).normal(size=(2000, width))
    assert not basins(np.ones(2000), nearest_neighbours(rows, 30), width, 9).any()


def test_the_canonical_form_ignores_order_origin_and_last_bits():
    random = np.random.default_rng(2)
    rows, order = random.integers(0, 9, (300, 3)) / 7, random.permutation(300)
    one, place = canonical(points(rows))
    other, other_place = canonical(points((rows[order] + 0.123) * (1 + 2e-16)))
    assert len(one) == len(np.unique(rows, axis=0))
    assert np.array_equal(one.mean, other.mean)
    assert np.array_equal(place[order], other_place)


@pytest.mark.parametrize("name", SHAPES)
def test_shapes_are_counted_and_label_new_rows(name):
    clustering = run("graph", points(shape(name, 1500, 0.03, seed=3)[0]))
    rows, truth = shape(name, 1500, seed=4)
    assert adjusted_rand_score(truth, predict(clustering, rows)[0]) >= 0.95


def test_hundreds_of_topics():
    random = np.random.default_rng(3)
    truth = random.integers(200, size=4000)
    rows = random.normal(size=(200, 60))[truth] + random.normal(0, 0.8, (4000, 60))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    assert adjusted_rand_score(truth, run("graph", points(rows)).labels) >= 0.97


@pytest.mark.parametrize("k", [2, 3, 7, 40])
def test_a_given_k_joins_or_divides_the_groups_and_never_cuts_across(k):
    rows, truth = shape("rings", 900, seed=5)
    labels = run("graph", points(rows), k=k).labels
    assert len(set(labels)) == k
    assert len(set(zip(labels, truth, strict=True))) == max(k, 3)


def test_a_heavy_far_entry_is_a_cluster_and_a_light_one_an_outlier():
    rows = np.r_[shape("moons", 600)[0], [(40, 0), (0, 40)]]
    clustering = run("graph", points(rows, [1] * 600 + [200, 1]))
    assert np.bincount(clustering.labels)[clustering.labels[600]] == 1
    assert clustering.is_outlier[600:].tolist() == [False, True]
