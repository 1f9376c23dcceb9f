"""Flags on long tails and in high dimensions, through the product."""

import numpy as np
import pytest

import birchdb


@pytest.fixture
def tree(tmp_path):
    with birchdb.connect(tmp_path / "a.db") as db:
        yield db.create_tree("t", max_entries=1500)


def flagged(tree, rows):
    return np.concatenate([part["is_outlier"] for part in tree.predict_labels(rows)]).mean()


def with_tails(count, random):
    tails = (1 + random.pareto(1.5, (count, 6))) * (random.random((count, 6)) < 0.02)
    return np.hstack([random.normal(size=(count, 6)), tails])


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("options", [{}, {"k": 1}, {"k": 5}, {"k": 5, "method": "ward"}])
def test_long_tails_hide_no_row_that_is_off_elsewhere(tree, options, seed):
    random = np.random.default_rng(seed)
    odd = with_tails(300, random)
    odd[:, :6] += 6 * random.choice([-1, 1], (300, 6))
    for night in range(3):
        tree.insert(with_tails(10_000, random))
        if night == 1:
            tree.insert(odd[:100])
        tree.cluster(**options)
        assert flagged(tree, odd) > 0.9
        assert flagged(tree, with_tails(5000, random)) < 0.025


@pytest.mark.parametrize(("count", "blur"), [(1000, 0.02), (1000, 0.06), (8000, 0.06)])
@pytest.mark.parametrize("options", [{}, {"k": 20}, {"k": 20, "method": "ward"}])
def test_random_directions_are_flagged_in_high_dimensions(tree, options, count, blur):
    random = np.random.default_rng(0)
    centres = unit(random.normal(size=(20, 384)))
    rows = unit(random.normal(centres[np.arange(count + 500) % 20], blur))
    tree.insert(rows[:count])
    tree.cluster(**options)
    assert flagged(tree, unit(random.normal(size=(500, 384)))) > 0.95
    assert flagged(tree, rows[count:]) < 0.01


@pytest.mark.parametrize("options", [{"k": 1}, {"k": 2}, {"k": 2, "method": "ward"}])
@pytest.mark.parametrize("kind", ["flags", "counts", "spend"])
def test_columns_that_are_mostly_zero_flag_few_ordinary_rows(tree, options, kind):
    random = np.random.default_rng(0)
    rows = (random.random((40_000, 3)) < 0.03).astype(float)
    rows *= {"flags": 1, "counts": random.poisson(2, rows.shape)}.get(
        kind, random.lognormal(3, 0.5, rows.shape)
    )
    tree.insert(rows[:30_000])
    tree.cluster(**options)
    assert flagged(tree, rows[30_000:]) < 0.01
    assert flagged(tree, np.full((1, 3), 10 * rows.max())) == 1
