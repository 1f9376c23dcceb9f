import numpy as np
import pytest

from birchdb.cf.cells import cells_of_points, features_of
from birchdb.errors import InvalidValueError
from birchdb.tree.engine import CFTree
from birchdb.tree.remove.forgetting import _closest
from birchdb.tree.settings import TreeSettings
from tests.tree.stored import assert_holds, assert_same_bits, blobs
from tests.tree.test_histories import remove


def test_a_year_of_nightly_changes_leaves_the_totals_exact():
    random = np.random.default_rng(0)
    tree = CFTree(TreeSettings(3, max_entries=100, leaf_size=8, branching=8))
    points, weights = blobs(2000, 3) + 1e4, random.uniform(0.1, 3, 2000)
    ids = tree.insert(points, weights, want_ids=True)
    for night in range(365):
        changed = random.random(2000) < 0.05
        remove(tree, ids, points, weights, changed)
        points[changed] = blobs(changed.sum(), 3, night) + 1e4 + night / 10
        ids[changed] = tree.insert(points[changed], weights[changed], want_ids=True)
        ids = tree.current_ids(ids)
    assert_holds(tree.total(), points, weights)


@pytest.mark.parametrize("max_entries", [1, 50])
def test_a_typo_of_1e12_leaves_no_trace(max_entries):
    points, weights = np.random.default_rng(0).normal(12, 1, (1000, 2)), np.ones(1000)
    points[7, 0] = 1e12
    tree = CFTree(TreeSettings(2, max_entries))
    remove(tree, tree.insert(points, want_ids=True), points, weights, np.arange(1000) == 7)
    points[7, 0] = 12
    tree.insert(points[7:8])
    assert_holds(tree.total(), points)


def test_a_huge_weight_leaves_no_trace():
    points, weights = np.array([[1.0], [2.0], [4.0]]), np.array([0.1, 1e30, 0.2])
    tree = CFTree(TreeSettings(1, 1))
    remove(tree, tree.insert(points, weights, want_ids=True), points, weights, weights > 1)
    assert_holds(tree.total(), points[::2], weights[::2])


def test_pages_go_and_the_root_shrinks_as_rows_leave():
    points = blobs(2000)
    tree = CFTree(TreeSettings(2, branching=8, leaf_size=8))
    ids = tree.insert(points, want_ids=True)
    tall = tree.height
    for part in np.array_split(np.arange(1990), 40):
        tree.remove(ids[part], points[part])
    assert (tree.n_entries, tree.height <= 2 < tall) == (10, True)
    tree.remove(ids[1990:], points[1990:])
    assert (tree.n, tree.n_entries, tree.height) == (0, 0, 0)


@pytest.mark.parametrize("features", [1, 2, 16])
@pytest.mark.parametrize("max_entries", [60, 1000, 5000])
def test_rows_that_were_inserted_can_be_forgotten_by_value(features, max_entries):
    points = blobs(4000, features) + 1000
    tree = CFTree(TreeSettings(features, max_entries))
    tree.insert(points)
    for start, stop in [(0, 1), (1, 400), (400, 2000), (2000, 3900)]:
        before = tree.n_entries
        tree.forget_values(points[start:stop])
        assert_holds(tree.total(), points[stop:], rtol=1e-8)
        entries = tree.entries()[1]
        assert (entries.n > 0).all()
        assert (entries.ssd >= 0).all()
        assert tree.n_entries > 0.7 * before or stop > 400
        assert not entries.ssd.any() or max_entries < len(points)
    tree.forget_values(points[3900:])
    assert (tree.n, tree.n_entries) == (0, 0)


def test_the_search_for_holders_and_neighbours_agrees_with_brute_force():
    points, random = blobs(20_000, 3), np.random.default_rng(0)
    tree = CFTree(TreeSettings(3, 2500))
    tree.insert(points)
    entries, rule = np.concatenate(list(tree.state.chunks())), tree.state.rule
    features = features_of(entries)
    rows, weights = points[:400] + random.normal(0, 0.1, (400, 3)), random.uniform(0.5, 2, 400)
    squares = (rows[:, None] - features.mean) ** 2
    could_hold = (weights[:, None, None] * squares <= features.ssd).all(axis=2)
    gaps = np.where(could_hold, squares @ tree.metric, np.inf)
    cells = cells_of_points(rows, weights)
    holders = _closest(entries, rule, cells, np.full(400, -1), must_hold=True)
    assert (holders == np.where(could_hold.any(axis=1), gaps.argmin(axis=1), -1)).all()
    own = np.arange(0, len(entries), 7)
    gaps = (features.mean[own, None] - features.mean) ** 2 @ tree.metric
    assert (_closest(entries, rule, entries[own], own) == gaps.argsort(axis=1)[:, 1]).all()


@pytest.mark.parametrize("max_entries", [50, 5000])
def test_forgetting_what_is_not_there_is_refused(max_entries):
    points = blobs(1000)
    tree = CFTree(TreeSettings(2, max_entries))
    tree.insert(points)
    before = tree.entries()
    for absent in ([[500.0, 500.0]], np.vstack([points, points[:1]])):
        with pytest.raises(InvalidValueError, match="nothing was forgotten"):
            tree.forget_values(absent)
    assert_same_bits(tree.entries(), before)


def test_ageing_weighs_old_rows_less_and_survives_any_idleness():
    old, new = blobs(3000), blobs(3000, seed=1) + 5
    tree = CFTree(TreeSettings(2, 100, absorb="diameter"))
    tree.insert(old)
    tree.age(0.25)
    tree.insert(new)
    assert_holds(tree.total(), np.vstack([old, new]), np.repeat([0.25, 1], 3000))
    for factor in (1e-100, 1e-100, 0.0):
        tree.age(factor)
        tree.insert(new)
        assert_holds(tree.total(), new)
