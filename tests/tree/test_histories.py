"""Seeded mixes of every operation, in memory and stored, against a plain list of the rows."""

import numpy as np
import pytest

from birchdb.cf.features import Features
from birchdb.tree.engine import CFTree
from birchdb.tree.rebuild import rebuilding
from birchdb.tree.settings import ABSORPTIONS, DISTANCES, TreeSettings
from tests.tree.stored import StoredTree, assert_holds, assert_same_bits, blobs


def random_settings(random):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    return TreeSettings(
        n_features=pick(1, 2, 5, 9, 70),
        max_entries=pick(None, 1, 40, 300),
        threshold=pick(0, 0, 0.3),
        absorb=pick(*ABSORPTIONS),
        distance=pick(*DISTANCES),
        branching=pick(2, 3, 8, 40),
        leaf_size=pick(1, 2, 8, 40),
        scale=pick("none", "standard"),
        set_aside_outliers=pick(False, True),
        delay_split=pick(False, True),
    )


def remove(tree, ids, points, weights, leaving):
    inexact = tree.remove(ids[leaving], points[leaving], weights[leaving])
    staying = ~leaving & np.isin(ids, inexact)
    rows = Features.of_points(points[staying], weights[staying])
    tree.replace(inexact, rows.grouped(np.searchsorted(inexact, ids[staying]), len(inexact)))


def play(store, seed, steps):
    random = np.random.default_rng(seed)
    settings = random_settings(random)
    memory = CFTree(settings)
    writers = [StoredTree.create(store, settings, seed, cache_mb=0.02)]
    writers.append(StoredTree(store, settings, seed))
    points, weights, ids = np.empty((0, settings.n_features)), np.empty(0), np.empty(0, np.int64)
    for step in range(steps):
        stored = writers[random.integers(2)]
        if random.random() < 0.2:
            stored.restart()
        action = random.choice(["insert"] * 4 + ["remove"] * 3 + ["condense", "age", "upkeep"])
        with stored.writing() as paged:
            if action == "insert" or not step:
                new = blobs(random.choice([1, 30, 300, 700]), settings.n_features, seed + step)
                new = np.round(new * (1 + step / 4), random.choice([0, 9]))
                heft = random.choice([0.1, 1, 7], len(new))
                held = [tree.insert(new, heft, want_ids=True) for tree in (memory, paged)]
                assert held[0].tolist() == held[1].tolist()
                points, weights = np.vstack([points, new]), np.append(weights, heft)
                ids = np.append(ids, held[0])
            elif action == "remove":
                order = (
                    points[:, 0].argsort().argsort() if step % 2 else random.permutation(len(ids))
                )
                leaving = order < len(ids) * random.choice([0.01, 0.5, 0.9, 1])
                for tree in (memory, paged):
                    remove(tree, ids, points, weights, leaving)
                points, weights, ids = points[~leaving], weights[~leaving], ids[~leaving]
            elif action == "condense":
                size = [None, 25, 200][random.integers(3)]
                for tree in (memory, paged):
                    tree.condense(size, rescale=bool(step % 2))
                assert memory.n_entries <= (size or np.inf)
            elif action == "age":
                weights = weights * 0.5
                for tree in (memory, paged):
                    tree.age(0.5)
            else:
                for tree in (memory, paged):
                    tree.retry_outliers()
        ids, known = stored.current_ids(ids), memory.current_ids(ids)
        assert ids.tolist() == known.tolist()
        assert stored.faults() == []
        entry_ids, entries = stored.entries()
        assert_same_bits((entry_ids, entries), memory.entries())
        assert len(entries) <= (settings.max_entries or np.inf)
        assert_holds(memory.total(), points, weights)
        order = np.argsort(entry_ids)
        assert entry_ids[order].tolist() == np.unique(ids).tolist()
        groups = np.searchsorted(entry_ids[order], ids)
        truth = Features.of_points(points, weights).grouped(groups, len(order))
        for name in ("n", "mean", "ssd"):
            expected = getattr(truth, name)
            np.testing.assert_allclose(getattr(entries, name)[order], expected, 1e-8, 1e-8)


@pytest.mark.parametrize("seed", range(1, 5))
def test_every_entry_is_the_sum_of_its_rows_whatever_the_cache(store, seed):
    play(store, seed, steps=10)


@pytest.mark.parametrize("seed", range(5, 8))
def test_the_same_when_rebuilds_are_streamed_in_chunks(store, seed, monkeypatch):
    monkeypatch.setattr(rebuilding, "_CHUNK_BYTES", 20_000)
    monkeypatch.setattr(rebuilding, "_BUDGETED_CHUNK_BYTES", 20_000)
    play(store, seed, steps=10)
