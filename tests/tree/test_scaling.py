import numpy as np
import pytest

from birchdb.tree.engine import CFTree
from birchdb.tree.scaling import metric_of
from birchdb.tree.settings import Block, TreeSettings
from tests.tree.stored import blobs


def standard_tree(*batches, max_entries=200):
    tree = CFTree(TreeSettings(batches[0].shape[1], max_entries, scale="standard"))
    for batch in batches:
        tree.insert(batch)
    return tree


def fair_metric(points, max_entries=None):
    blocks = [Block([each], "number") for each in range(points.shape[1])]
    tree = CFTree(TreeSettings(len(blocks), max_entries, scale="standard", blocks=blocks))
    tree.insert(points)
    return metric_of(tree.settings, tree.entries()[1])


def test_the_scale_follows_the_data_for_good_with_few_rebuilds():
    points = blobs(4000) * [1, 1e4]
    tree = standard_tree(*np.split(points, 40), max_entries=None)
    assert tree.state.rebuilds <= 3
    tree.condense(rescale=True)
    np.testing.assert_allclose(tree.metric, 1 / points.var(axis=0))
    tree.insert(points * 100)
    np.testing.assert_allclose(tree.metric, 1 / np.vstack([points, points * 100]).var(axis=0))


def test_a_far_value_does_not_hide_that_the_others_have_spread():
    points = blobs(4000)
    points[:200] /= 1000
    points[0] = 1e12
    tree = standard_tree(*np.split(points, 20))
    np.testing.assert_allclose(1 / tree.metric, points[1:].var(axis=0), rtol=0.5)


@pytest.mark.parametrize("max_entries", [None, 50])
def test_a_sparse_column_counts_in_proportion_to_its_other_rows(max_entries):
    rows = np.arange(4000)
    flags = np.column_stack([rows % 100 == 0, rows % 8 == 1, rows % 2]) * [7, -3, 50]
    points = np.column_stack([flags, blobs(4000)])
    counts = fair_metric(points, max_entries) * points.var(axis=0)
    np.testing.assert_allclose(counts, [0.04, 0.5, 1, 1, 1], rtol=1e-6)


def test_a_value_that_the_sample_misses_enters_the_metric():
    points = np.column_stack([blobs(50_000, 1), np.arange(50_000) == 1])
    blocks = [Block([0], "number"), Block([1], "number")]
    tree = CFTree(TreeSettings(2, 100, scale="standard", blocks=blocks))
    tree.insert(points)
    assert tree.metric[1] == pytest.approx(4, rel=0.01)


def test_many_columns_of_one_range_share_a_unit_and_flags_do_not():
    random = np.random.default_rng(0)
    lit = random.random((2000, 20)) < np.linspace(0.05, 0.9, 20)
    pixels = np.column_stack([lit * random.integers(1, 17, lit.shape), blobs(2000, 1)])
    metric = fair_metric(pixels)
    np.testing.assert_allclose(1 / metric[:20], pixels[:, :20].var(axis=0).mean())
    assert metric[20] * pixels[:, 20].var() == pytest.approx(1)
    np.testing.assert_allclose((fair_metric(1.0 * lit) * lit.var(axis=0))[6:14], 1)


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
    tree.condense(rescale=True)
    np.testing.assert_allclose(1 / tree.metric, bulk, rtol=0.05)


def test_a_rare_flag_and_a_long_tail_keep_their_plain_variance():
    tail = np.random.default_rng(0).exponential(size=5000)
    points = np.column_stack([np.arange(5000) % 500 == 0, tail])
    tree = standard_tree(points)
    tree.condense(rescale=True)
    np.testing.assert_allclose(1 / tree.metric, points.var(axis=0))


def test_the_threshold_shrinks_with_the_scale_when_the_data_spreads():
    narrow, wide = blobs(5000) / 1000, blobs(20_000, seed=1)
    grown, fresh = standard_tree(narrow, wide), standard_tree(np.vstack([narrow, wide]))
    assert grown.entries()[1].ssd.sum() < 1.5 * fresh.entries()[1].ssd.sum()
