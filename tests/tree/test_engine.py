import json
import pickle
from dataclasses import asdict

import numpy as np
import pytest

from birchdb.cf.cells import ID
from birchdb.cf.features import Features
from birchdb.errors import InvalidValueError
from birchdb.tree import page_arrays
from birchdb.tree.condensing import condensed
from birchdb.tree.engine import CFTree
from birchdb.tree.errors import BadValueAt
from birchdb.tree.settings import ABSORPTIONS, DISTANCES, TreeSettings, capacities_for_page
from tests.tree.stored import assert_holds, assert_same_bits, blobs
from tests.tree.textbook import Textbook


def tree_of(points, weights=None, **settings):
    points = np.asarray(points)
    tree = CFTree(TreeSettings(points.shape[1], **settings))
    tree.insert(points, weights)
    return tree


def shape_of(tree, holders):
    def shape(cell_id):
        if cell_id > 0:
            return frozenset(np.flatnonzero(np.array(holders) == cell_id).tolist())
        return frozenset(shape(int(i)) for i in tree.state.pages.page(-cell_id)[:, ID])

    return shape(-tree.state.pages.head[page_arrays.ROOT])


@pytest.mark.parametrize("absorb", ABSORPTIONS)
@pytest.mark.parametrize("distance", DISTANCES)
def test_every_node_agrees_with_the_textbook_after_every_point(distance, absorb):
    random = np.random.default_rng([DISTANCES.index(distance), ABSORPTIONS.index(absorb)])
    points = random.normal(0, 2, (90, 2))
    sizes = {"branching": random.integers(2, 6), "leaf_size": random.integers(1, 5)}
    settings = TreeSettings(2, None, 0.35, absorb, distance, **sizes)
    tree, textbook, holders = CFTree(settings), Textbook(points, settings), []
    for row in range(len(points)):
        holders += tree.insert(points[row : row + 1], want_ids=True).tolist()
        textbook.insert(row)
        assert shape_of(tree, holders) == textbook.shape()
    assert tree.height > 2
    assert tree.n_entries < len(points)


@pytest.mark.parametrize("distance", DISTANCES)
def test_a_block_finds_the_entries_that_single_rows_would(distance):
    centres = np.random.default_rng(0).normal(1e9, 100, (40, 11))
    tree = tree_of(np.repeat(centres, 6, axis=0), threshold=2, leaf_size=40, distance=distance)
    rows = np.tile(centres, (6, 1)) + np.random.default_rng(1).normal(0, 0.1, (240, 11))
    holders = tree.insert(np.vstack([rows, rows]), want_ids=True)
    assert holders.tolist() == list(range(1, 41)) * 12


@pytest.mark.parametrize(
    ("shift", "factor"), [(1e9, 1), (0, 1e-9), (0, 1e9), (0, 1e90), (0, 1e-90)]
)
def test_no_entry_mixes_blobs_wherever_and_however_large_they_are(shift, factor):
    random = np.random.default_rng(0)
    blob = random.integers(0, 10, 20_000)
    points = 20.0 * np.column_stack(np.divmod(blob, 2)) + random.standard_normal((len(blob), 2))
    tree = CFTree(TreeSettings(2, max_entries=500))
    holders = tree.insert(points * factor + shift, want_ids=True)
    assert len(set(zip(holders, blob, strict=True))) == tree.n_entries
    assert tree.entries()[1].ssd.sum() / factor**2 < 0.15 * len(points)


def test_close_values_far_from_the_origin_stay_apart():
    assert tree_of([[1e9], [1e9 + 2]], threshold=0.5).n_entries == 2


def test_a_heavy_entry_does_not_swallow_a_far_point():
    assert tree_of([[0.0]] * 401 + [[10.0]], threshold=0.5).entries()[1].n.tolist() == [401, 1]


@pytest.mark.parametrize("seed", range(4))
def test_wide_noise_that_fills_the_budget_mixes_no_dense_groups(seed):
    random = np.random.default_rng(seed)
    centres = 20.0 * np.array([(x, y) for x in range(5) for y in range(2)])
    truth = random.integers(0, 10, 500_000)
    noise = random.uniform(-1e4, 1e4, (25_000, 2))
    rows = np.vstack([centres[truth] + random.normal(size=(len(truth), 2)), noise])
    order = random.permutation(len(rows))
    tree = CFTree(TreeSettings(2, max_entries=5000))
    holders = tree.insert(rows[order], want_ids=True)[np.argsort(order)][: len(truth)]
    shared = np.bincount(holders * 10 + truth, minlength=10 * holders.max() + 10).reshape(-1, 10)
    assert tree.threshold > 20
    assert shared.max(axis=1).sum() > 0.995 * len(truth)


def test_equal_rows_make_one_entry():
    entries = tree_of(np.full((100_000, 3), 0.1)).entries()[1]
    assert (entries.n.tolist(), entries.mean.tolist()) == ([100_000], [[0.1] * 3])
    assert not entries.ssd.any()


@pytest.mark.parametrize("batch", [100_000, 3000, 100])
def test_as_many_distinct_rows_as_the_budget_stay_exact(batch):
    random = np.random.default_rng(0)
    distinct = random.normal(size=(1000, 6))
    points = distinct[random.permutation(30_000) % 1000]
    tree = CFTree(TreeSettings(6, max_entries=1000))
    for start in range(0, len(points), batch):
        tree.insert(points[start : start + batch])
    entries = tree.entries()[1]
    assert tree.threshold == 0
    assert entries.n.tolist() == [30] * 1000
    assert sorted(entries.mean.tolist()) == sorted(distinct.tolist())


def test_equal_rows_inserted_one_at_a_time_share_an_entry():
    distinct, tree = blobs(150, 6), CFTree(TreeSettings(6, branching=4, leaf_size=4))
    for row in np.vstack([distinct, distinct]):
        tree.insert(row[None])
    assert tree.entries()[1].n.tolist() == [2] * 150


def test_no_rows_and_one_row():
    tree = tree_of(np.empty((0, 2)), scale="standard")
    assert (tree.n, tree.n_entries, tree.height, len(tree.entries()[0])) == (0, 0, 0, 0)
    tree.condense(5, rescale=True)
    tree.age(0.5)
    tree.insert([[1.0, 2.0]])
    assert (tree.n, tree.height, tree.metric.tolist()) == (1, 1, [0, 0])


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e200])
def test_a_bad_value_is_named_and_changes_nothing(value, dtype):
    tree = tree_of(blobs(500, 4), max_entries=100, scale="standard")
    before, points = tree.entries(), blobs(300_000, 4)
    points[299_990, 2] = value
    with (
        np.errstate(over="ignore"),
        pytest.raises(BadValueAt, match="row 299990, column 2") as caught,
    ):
        tree.insert(points.astype(dtype))
    assert pickle.loads(pickle.dumps(caught.value)).row == 299_990
    assert_same_bits(tree.entries(), before)


@pytest.mark.parametrize("weight", [0, -1, np.nan, 1e31])
def test_a_bad_weight_is_named(weight):
    with pytest.raises(BadValueAt) as caught:
        tree_of(blobs(3), [1, weight, 1])
    assert (caught.value.row, caught.value.column) == (1, None)


def test_the_extremes_that_are_allowed_stay_finite():
    random = np.random.default_rng(0)
    points = random.choice([-1, 1], (3000, 3)) * 10.0 ** random.uniform(-300, 100, (3000, 3))
    weights = 10.0 ** random.uniform(-300, 30, 3000)
    for scale in ("none", "standard"):
        tree = tree_of(points, weights, max_entries=50, branching=2, leaf_size=2, scale=scale)
        assert np.isfinite([*tree.entries()[1].ssd.ravel(), tree.threshold]).all()
        assert tree.n == pytest.approx(weights.sum())
        assert tree.n_entries <= 50


def test_a_wrong_shape_is_refused():
    with pytest.raises(InvalidValueError, match="rows of 2 features"):
        tree_of(blobs(3)).insert(blobs(3, 5))


def test_noise_uses_most_of_the_budget_and_every_entry_is_within_the_threshold():
    points = np.random.default_rng(0).standard_normal((100_000, 16))
    tree = tree_of(points)
    assert 4000 <= tree.n_entries <= 5000
    assert tree.entries()[1].radius(tree.metric).max() <= tree.threshold
    assert_holds(tree.total(), points)


def test_a_rebuild_fills_its_pages_in_many_dimensions():
    tree = tree_of(np.random.default_rng(0).standard_normal((1400, 2000)), max_entries=1000)
    assert tree.state.pages.head[page_arrays.NODE_COUNT] < tree.n_entries / 14


def test_float32_rows_give_the_tree_of_their_float64_values_and_are_left_alone():
    points = blobs(20_000, 9).astype(np.float32)
    original = points.copy()
    single, double = (tree_of(p, max_entries=300) for p in (points, points.astype(float)))
    assert_same_bits(single.entries(), double.entries())
    assert points.flags.writeable
    assert (points == original).all()


def test_the_thread_count_changes_no_bit(monkeypatch):
    results = []
    for threads in "125":
        monkeypatch.setenv("BIRCHDB_THREADS", threads)
        results.append(tree_of(blobs(150_000, 20), max_entries=2000, scale="standard").entries())
    assert_same_bits(results[0], results[1])
    assert_same_bits(results[0], results[2])


def test_a_pickled_tree_carries_on_the_same_even_from_read_only_buffers():
    tree, buffers = tree_of(blobs(5000), max_entries=200), []
    pickled = pickle.dumps(tree, 5, buffer_callback=buffers.append)
    twin = pickle.loads(pickled, buffers=[bytes(buffer.raw()) for buffer in buffers])
    for one in (tree, twin):
        one.insert(blobs(5000, seed=1) * 2)
    assert_same_bits(tree.entries(), twin.entries())


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("batch", [100_000, 5000])
def test_clusters_of_birch1s_entries_are_near_the_best(shared_data, is_sorted, batch):
    from sklearn.cluster import KMeans

    table = np.loadtxt(shared_data / "benchmarks/birch1.csv.gz", delimiter=",", skiprows=1)
    order = np.argsort(table[:, 2]) if is_sorted else np.random.default_rng(0).permutation(100_000)
    points, labels = table[order, :2], np.unique(table[order, 2], return_inverse=True)[1]
    best = KMeans(100, init=Features.of_points(points).grouped(labels, 100).mean).fit(points)
    tree = CFTree(TreeSettings(2))
    for start in range(0, len(points), batch):
        tree.insert(points[start : start + batch])
    entries = tree.entries()[1]
    ours = KMeans(100, init=best.cluster_centers_).fit(entries.mean, sample_weight=entries.n)
    assert -ours.score(points) < 1.005 * best.inertia_


@pytest.mark.parametrize("option", ["set_aside_outliers", "delay_split"])
def test_set_aside_entries_are_few_counted_and_retried(option):
    points = blobs(20_000)
    points[::50] = np.random.default_rng(1).uniform(-300, 300, (400, 2))
    tree, most = CFTree(TreeSettings(2, max_entries=400, **{option: True})), 0
    for batch in np.split(points, 200):
        tree.insert(batch)
        most = max(most, len(tree.state.aside))
        assert tree.n_entries <= 400
    assert 0 < most <= 20
    assert_holds(tree.total(), points)
    while not len(tree.state.aside):
        tree.insert(np.random.default_rng(int(tree.n)).uniform(-900, 900, (1, 2)))
    waiting, n = len(tree.state.aside), tree.n
    tree.state.measure_by(tree.metric, 1e4)
    assert tree.retry_outliers() == waiting
    assert (len(tree.state.aside), tree.n) == (0, n)


def test_condensing_a_copy_says_where_each_cf_went():
    points = blobs(30_000, 3)
    given = Features(np.arange(30_000) % 3 + 1.0, points, np.abs(points) / 100)
    chunks = (given[start : start + 7000] for start in range(0, 30_000, 7000))
    summary, groups = condensed(chunks, np.array([1, 4, 0.0]), 400)
    assert 300 <= len(summary) <= 400
    truth = given.grouped(groups, len(summary))
    for name in ("n", "mean", "ssd"):
        np.testing.assert_allclose(getattr(summary, name), getattr(truth, name), 1e-9, 1e-9)


def test_compaction_merges_what_the_threshold_allows():
    tree = tree_of(blobs(3000), max_entries=None, threshold=0.2, branching=3, leaf_size=3)
    before = tree.n_entries
    tree.condense()
    assert (tree.n_entries < before, tree.threshold) == (True, 0.2)
    assert tree.entries()[1].radius(tree.metric).max() <= 0.2 * (1 + 1e-9)


@pytest.mark.parametrize(
    "bad",
    [
        {"n_features": 0},
        {"max_entries": 0},
        {"max_entries": 2.5},
        {"threshold": float("nan")},
        {"threshold": "1"},
        {"branching": 1},
        {"leaf_size": True},
        {"absorb": "area"},
        {"scale": "auto"},
    ],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(InvalidValueError, match=next(iter(bad))):
        TreeSettings(**{"n_features": 2, **bad})


def test_settings_survive_json_and_follow_from_a_page_size():
    settings = TreeSettings(np.int64(3), np.int32(9), np.float32(0.5), delay_split=np.True_)
    assert TreeSettings(**json.loads(json.dumps(asdict(settings)))) == settings
    assert capacities_for_page(1024, 2) == (21, 25)
    with pytest.raises(InvalidValueError, match="page_size"):
        capacities_for_page(1024, 100)
