import numpy as np
import pytest

from birchdb.tree.engine import CFTree
from birchdb.tree.settings import TreeSettings
from tests.tree.stored import blobs


def standard_tree(*batches, max_entries=200):
    tree = CFTree(TreeSettings(batches[0].shape[1], max_entries, scale="standard"))
    for batch in batches:
        tree.insert(batch)
    return tree


def test_the_scale_follows_the_data_with_few_rebuilds_and_freezes_exactly():
    points = blobs(4000) * [1, 1e4]
    tree = standard_tree(*np.split(points, 40), max_entries=None)
    assert tree.state.rebuilds <= 3
    tree.freeze_scale()
    np.testing.assert_allclose(tree.metric, 1 / points.var(axis=0))
    tree.insert(points * 100)
    np.testing.assert_allclose(tree.metric, 1 / points.var(axis=0))
    tree.condense(rescale=True)
    np.testing.assert_allclose(tree.metric, 1 / np.vstack([points, points * 100]).var(axis=0))


def test_a_column_that_differs_only_by_rounding_is_constant():
    tree = standard_tree(np.column_stack([np.arange(100.0), [0.1 + 0.2, 0.3] * 50]))
    assert tree.metric[1] == 0


def test_rows_that_differ_in_a_column_that_was_constant_stay_apart():
    first = np.column_stack([blobs(5000, 1), np.zeros(5000)])
    later = first[:2000] + np.array([0, 1e-6])
    assert not standard_tree(first, later).entries()[1].ssd[:, 1].any()


@pytest.mark.parametrize("freaks", [[1e4] * 5, [1e12]])
@pytest.mark.parametrize("batches", [1, 10])
def test_a_few_far_values_do_not_squash_their_column(freaks, batches):
    points = blobs(5000)
    bulk = points.var(axis=0)
    points[2500 : 2500 + len(freaks), 0] = freaks
    tree = standard_tree(*np.split(points, batches))
    np.testing.assert_allclose(1 / tree.metric, bulk, rtol=0.5)
    tree.freeze_scale()
    np.testing.assert_allclose(1 / tree.metric, bulk, rtol=0.05)


def test_a_rare_flag_and_a_long_tail_keep_their_plain_variance():
    tail = np.random.default_rng(0).exponential(size=5000)
    points = np.column_stack([np.arange(5000) % 500 == 0, tail])
    tree = standard_tree(points)
    tree.freeze_scale()
    np.testing.assert_allclose(1 / tree.metric, points.var(axis=0))


def test_the_threshold_shrinks_with_the_scale_when_the_data_spreads():
    narrow, wide = blobs(5000) / 1000, blobs(20_000, seed=1)
    grown, fresh = standard_tree(narrow, wide), standard_tree(np.vstack([narrow, wide]))
    assert grown.entries()[1].ssd.sum() < 1.5 * fresh.entries()[1].ssd.sum()
