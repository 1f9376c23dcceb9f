"""Each kind of column in a tree in memory, against NumPy on the rows."""

import numpy as np
import pytest

from birchdb.cf.features import Features
from birchdb.encoding.encoded_tree import EncodedTree
from birchdb.encoding.encoding import Encoding
from birchdb.store.layout import Feature, Layout
from birchdb.tree.engine import CFTree
from birchdb.tree.settings import TreeSettings

WORDS = {float(code): f"v{code}" for code in range(500)}
AUTO = Feature("number", ["x"], log="auto", is_fair=True)
CATEGORY = Feature("category", ["c"])


def tree_of(features, *batches, max_entries=5000):
    names = [name for feature in features for name in feature.columns]
    encoding = Encoding(Layout("numeric", names, {}, 0, names, [], False, None, features))
    settings = encoding.shaping(TreeSettings(1, max_entries, scale="standard"))
    tree = EncodedTree(CFTree(settings), encoding, WORDS)
    for batch in batches:
        tree.insert(np.reshape(batch, (len(batch), -1)).astype(float))
    return tree


def described(tree):
    return tree.encoding.described(tree.tree.total())[0]


@pytest.mark.parametrize(
    ("draw", "is_long"),
    [
        (lambda r: r.lognormal(3, 1.3, 4000), True),
        (lambda r: r.lognormal(-20, 1.3, 4000) * (r.random(4000) < 0.3), True),
        (lambda r: r.pareto(1.5, 4000), True),
        (lambda r: r.normal(0, 1, 4000), False),
        (lambda r: r.random(4000), False),
        (lambda r: r.normal(r.choice([5, 5, 100], 4000)), False),
        (lambda r: r.normal(r.choice([5] * 9 + [100], 4000)), False),
    ],
)
def test_only_a_long_tail_takes_a_logarithm(draw, is_long):
    values = draw(np.random.default_rng(0))
    assert tree_of([AUTO], values).encoding.width == 1 + is_long


def test_the_unit_of_a_long_tail_makes_no_difference():
    values = np.random.default_rng(0).lognormal(3, 1.3, (1000, 1))
    cents, dollars = (
        tree_of([AUTO], rows).encoding.points(rows) for rows in (100 * values, values)
    )
    np.testing.assert_allclose(cents[:, 1], dollars[:, 1])


@pytest.mark.parametrize(("max_entries", "tolerance"), [(5000, 1e-9), (200, 0.01)])
def test_a_logarithm_that_comes_late_is_that_of_the_earlier_rows_too(max_entries, tolerance):
    values = np.sort(np.random.default_rng(0).lognormal(3, 1.5, (4000, 1)), axis=0)
    tree = tree_of([AUTO], *np.split(values, 20), max_entries=max_entries)
    truth, total = Features.of_points(tree.encoding.points(values)).total(), tree.tree.total()
    np.testing.assert_allclose(total.mean, truth.mean, tolerance)
    np.testing.assert_allclose(total.ssd, truth.ssd, tolerance)
    assert described(tree)["center"] == [pytest.approx(values.mean())]
    tree.forget_values(values[::2])
    assert described(tree)["spread"] == [pytest.approx(values[1::2].std())]
    tree.forget_values(values[1::2])
    assert tree.tree.n == 0


@pytest.mark.parametrize(("count", "numbers"), [(2, 2 / 3), (4, 1), (30, 1)])
def test_a_category_counts_about_as_one_number(count, numbers):
    tree = tree_of([CATEGORY], np.arange(3000) % count)
    assert tree.tree.total().variance[0] @ tree.tree.metric == pytest.approx(numbers)


def test_rare_values_share_a_column_and_a_late_common_one_has_its_own():
    first, later = np.arange(4000) % 400, np.r_[[450] * 500, [np.nan] * 500]
    tree = tree_of([CATEGORY], first, later)
    shares = {value: share for _, value, share in described(tree)["shares"]}
    assert len(shares) == 35
    assert [shares[value] for value in ("v450", None, "v0", "(other)")] == pytest.approx(
        [0.1, 0.1, 0.002, 0.8 - 32 * 0.002]
    )


def test_trees_that_met_other_values_first_add_up():
    ours, theirs = tree_of([CATEGORY], [1, 1, 2]), tree_of([CATEGORY], [3, 2, 2, 2, 1])
    ours.absorb(theirs.tree.entries()[1], theirs.encoding)
    assert described(ours) == {
        "center": ["v2"],
        "spread": [0.5],
        "shares": [["c", "v1", 3 / 8], ["c", "v2", 4 / 8], ["c", "v3", 1 / 8]],
    }


def test_a_profiled_number_is_summarised_where_it_has_a_value():
    rows = np.random.default_rng(0).normal(50, 5, (300, 2))
    rows[::3, 1] = np.nan
    tree = tree_of([AUTO, Feature("number", ["p"], weight=0)], rows)
    assert tree.tree.metric[1:].tolist() == [0, 0]
    np.testing.assert_allclose(described(tree)["center"], np.nanmean(rows, axis=0))
    np.testing.assert_allclose(described(tree)["spread"], np.nanstd(rows, axis=0))


@pytest.mark.parametrize(
    ("rows", "center", "deviation"),
    [
        ([[48, 2], [50, 4]], [49, 3], 1),
        ([[-17, 179.5], [-17, -178.5]], [-17, -179.5], 1),
        ([[89, 0], [89, 90], [89, 180], [89, -90]], [90, None], 180),
    ],
)
def test_a_place_is_described_on_the_sphere(rows, center, deviation):
    profile = described(tree_of([Feature("place", ["lat", "lon"])], rows))
    for found, expected in zip(profile["center"], center, strict=True):
        assert expected is None or found == pytest.approx(expected, abs=0.01)
    assert profile["spread"][1] == pytest.approx(deviation, rel=0.01)


def test_a_time_is_described_as_a_moment_and_days():
    profile = described(tree_of([Feature("time", ["at"])], [0, 2 * 86_400]))
    assert (profile["center"], profile["spread"]) == (["1970-01-02 00:00:00"], [1])
