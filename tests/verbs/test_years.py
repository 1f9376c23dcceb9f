"""Short versions of the long runs in benchmarks/upkeep.py."""

import numpy as np
import pytest

import birchdb
from benchmarks import upkeep
from tests.verbs.samples import points


@pytest.mark.parametrize("keyed", [True, False])
def test_a_steady_source_gives_a_steady_database(database_url, keyed):
    policy = {"keep_runs": 2, "keep_jobs": 4} | ({} if keyed else {"half_life": "8h"})
    played = upkeep.nights(database_url, 16, keyed=keyed, rows=400, entries=50, **policy)
    rows = [night.n_rows for night in played]
    assert max(rows[11:]) <= 1.05 * max(rows[6:11])


def test_a_tiny_cache_gives_the_same_entries_through_every_verb(database_url):
    entries = []
    for cache_mb in (0.04, 256):
        with birchdb.connect(database_url, cache_mb=cache_mb) as db:
            options = {"max_entries": None, "threshold": 0.05, "branching": 6, "leaf_size": 6}
            tree, other = (db.create_tree(f"{name} {cache_mb}", **options) for name in "ab")
            tree.insert(points(1500))
            other.insert(points(600, 1))
            tree.merge(other)
            tree.forget(points(200))
            tree.condense(900)
            tree.insert(points(300, 2))
            assert tree.maintain().ok
            entries.append(tree.entries())
    for field in ("n", "mean", "ssd"):
        assert np.array_equal(getattr(entries[0], field), getattr(entries[1], field))


def test_a_tree_past_its_cache_and_its_method_is_clustered_and_left_alone(database_url):
    with birchdb.connect(database_url, cache_mb=0.5) as db:
        tree = db.create_tree("t", max_entries=None)
        tree.insert(points(12_000))
        assert tree.cluster(3, "diana").sizes.tolist() == [4000] * 3
        assert tree.info()["n_entries"] == 12_000
        assert tree.check() == []


def test_the_benchmarks_run_at_a_small_size(tmp_path):
    url = str(tmp_path / "bench.db")
    list(upkeep.large_tree(url, 2000, cache_mb=0.1))
    upkeep.long_stream(url, 20_000)
    upkeep.verbs(url, 400)
    with birchdb.connect(url) as db:
        assert not any(db.check().values())
        assert db.tree("bench_stream").n == 20_000
        assert db.tree("bench_large").info()["n_entries"] == 1000
