"""Seeded mixes of every upkeep verb, against a plain list of weighted rows."""

import numpy as np
import pandas as pd
import pytest

import birchdb

COLUMNS = ["a", "b", "c"]
HALF_LIFE_DAYS = 10
SHAPES = {
    "plain": {},
    "outliers aside": {"set_aside_outliers": True},
    "delayed splits": {"set_aside_outliers": True, "delay_split": True},
}


class History:
    def __init__(self, url, calendar, options, is_keyed, seed):
        self.url, self.calendar, self.is_keyed = url, calendar, is_keyed
        self.options = {"max_entries": 80, "branching": 3, "leaf_size": 4, **options}
        self.random = np.random.default_rng(seed)
        self.db = birchdb.connect(url)
        self.tree = self.db.create_tree("main", **self.options)
        self.last_id = 0
        self.is_ageing = False
        self.rows = self.fed(self.tree)

    def fed(self, tree):
        count = int(self.random.integers(5, 200))
        values = self.random.standard_t(3, (count, 3)) + 15 * self.random.integers(0, 3, (count, 3))
        rows = pd.DataFrame(values * [1, 1000, 0.01] + [0, 0, 1e4], columns=COLUMNS)
        rows = rows[self.random.permutation(COLUMNS)]
        rows["id"] = self.last_id + 1 + np.arange(count)
        self.last_id += count
        tree.insert(rows, **({"key": "id"} if self.is_keyed else {}))
        return rows.assign(weight=1.0)

    def insert(self):
        self.rows = pd.concat([self.rows, self.fed(self.tree)])

    def forget(self):
        leaves = self.random.random(len(self.rows)) < self.random.choice([0.05, 0.3, 0.9])
        leaves[-3:] = False
        gone, self.rows = self.rows[leaves], self.rows[~leaves]
        if self.is_keyed:
            assert self.tree.forget(keys=gone.id) == len(gone)
        elif len(gone):
            assert self.tree.forget(gone[COLUMNS], gone.weight) == len(gone)

    def condense(self):
        most = int(self.random.integers(3, 60))
        assert self.tree.condense(most, rescale=most % 2 == 0).entries_after <= most

    def merge(self):
        other = self.db.create_tree(f"part {self.last_id}", **self.options)
        self.rows = pd.concat([self.rows, self.fed(other)])
        assert self.tree.merge(other).merged == [other.name]
        other.condense(4)
        assert self.tree.merge(other).already_merged == [other.name]

    def age(self):
        if self.is_keyed:
            return
        self.tree.maintain(half_life=f"{HALF_LIFE_DAYS}d")
        days = self.random.uniform(0.5, 8)
        self.calendar.wait(days=days)
        self.rows = self.rows.assign(weight=self.rows.weight * 0.5 ** (days / HALF_LIFE_DAYS))
        self.maintain() if self.random.random() < 0.5 else self.insert()

    def cluster(self):
        self.tree.cluster(1)

    def maintain(self):
        assert self.tree.maintain(keep_runs=2).ok

    def restart(self):
        self.db.close()
        self.db = birchdb.connect(self.url, cache_mb=self.random.choice([0.01, 64]))
        self.tree = self.db.tree("main")

    def verify(self):
        values, weights = self.rows[self.tree.columns].to_numpy(), self.rows.weight.to_numpy()
        mean = np.average(values, axis=0, weights=weights)
        variance = np.average((values - mean) ** 2, axis=0, weights=weights)
        total = self.tree.entries().total()
        assert self.tree.n == pytest.approx(weights.sum(), rel=1e-9)
        assert total.n[0] == pytest.approx(weights.sum(), rel=1e-9)
        assert (np.abs(total.mean[0] - mean) < 1e-7 * np.sqrt(variance)).all()
        np.testing.assert_allclose(total.variance[0], variance, rtol=1e-6)
        assert self.tree.check() == []


def play(url, calendar, shape, is_keyed, seed, rounds):
    history = History(url, calendar, SHAPES[shape], is_keyed, seed)
    verbs = ["insert", "forget", "condense", "merge", "age", "cluster", "maintain", "restart"]
    try:
        for verb in history.random.permutation([*verbs, "insert"] * rounds):
            getattr(history, verb)()
            history.verify()
    finally:
        history.db.close()


@pytest.mark.parametrize("is_keyed", [False, True])
@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_any_history_keeps_weight_mean_and_variance(database_url, calendar, shape, is_keyed, seed):
    play(database_url, calendar, shape, is_keyed, seed, rounds=2)
