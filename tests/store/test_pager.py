import subprocess
import sys
from collections import Counter
from contextlib import closing

import numpy as np
import pytest

import birchdb
from birchdb.cf.features import Features
from birchdb.store.db import bulk
from birchdb.store.db.connection import Store
from birchdb.store.pages import page_reads, page_rows
from birchdb.store.schema.page_tables import entries
from birchdb.tree.errors import BadValueAt
from birchdb.tree.rebuild import rebuilding
from birchdb.tree.settings import TreeSettings
from tests.sql import query
from tests.tree.stored import StoredTree, assert_holds, assert_same_bits, blobs


@pytest.fixture
def traffic(monkeypatch):
    """Counts the entry rows that are decoded and encoded."""
    counts, decode, encode = Counter(), page_rows.decode_entries, page_rows.entry_columns

    def counted_decode(tx, rows, n_features):
        counts["read"] += len(rows)
        return decode(tx, rows, n_features)

    def counted_encode(tx, tree_id, entries, metric):
        counts["written"] += len(entries.cells)
        return encode(tx, tree_id, entries, metric)

    monkeypatch.setattr(page_rows, "decode_entries", counted_decode)
    monkeypatch.setattr(page_rows, "entry_columns", counted_encode)
    return counts


def test_one_row_into_200_000_entries_touches_only_its_path(store, traffic):
    points = blobs(200_300)
    stored = StoredTree.create(store, TreeSettings(2, max_entries=None))
    stored.insert(points[:200_000])
    height, costs = stored.head().height, []
    for point in points[200_000:200_100]:
        stored.restart()
        traffic.clear()
        before = stored.head().next_node_id
        stored.insert(point[None])
        costs.append((stored.head().next_node_id - before, traffic["read"], traffic["written"]))
    for splits, read, written in costs:
        # A split links a neighbour, and the refinement reads two pages and their neighbours.
        assert 0 < read <= 32 * (height + 5 * splits)
        assert written <= height + 100 * splits
    assert stored.head().n_entries == 200_100


def test_a_second_writer_costs_the_first_only_the_pages_that_it_changed(store, traffic):
    points = blobs(3000)
    first = StoredTree.create(store, TreeSettings(2))
    first.insert(points)
    StoredTree(store, first.settings).insert(points[:1])
    traffic.clear()
    with first.writing() as tree:
        assert tree.entries()[1].n.sum() == 3001
    assert 0 < traffic["read"] <= 32 * first.head().height


def test_a_transaction_that_changes_nothing_keeps_the_version(store, traffic):
    stored = StoredTree.create(store, TreeSettings(2, 100))
    stored.insert(blobs(1000))
    with stored.writing() as tree:
        tree.insert(np.empty((0, 2)))
        tree.retry_outliers()
    with pytest.raises(BadValueAt):
        stored.insert([[1, np.nan]])
    assert stored.head().version == 1


def test_a_failure_after_pages_were_flushed_leaves_the_last_commit(store):
    stored = StoredTree.create(store, TreeSettings(2, 500), cache_mb=0.01)
    stored.insert(blobs(1000))
    before = stored.entries()
    with pytest.raises(KeyboardInterrupt), stored.writing() as tree:
        tree.insert(blobs(3000, seed=1) * 3)
        raise KeyboardInterrupt
    with stored.writing() as tree:
        assert_same_bits(tree.entries(), before)


def test_forwards_are_written_only_for_ids_that_someone_can_know(store):
    stored = StoredTree.create(store, TreeSettings(2, 100))
    stored.insert(blobs(20_000))
    assert stored.sql("SELECT count(*) FROM birchdb_forwards") == [(0,)]
    known = stored.entries()[0]
    for spread in (3, 9):
        stored.insert(blobs(5000) * spread)
    assert set(stored.current_ids(known)) <= set(stored.entries()[0])
    assert 0 < stored.sql("SELECT count(*) FROM birchdb_forwards")[0][0] <= 200


@pytest.mark.parametrize("branching", [2, 3])
@pytest.mark.parametrize("leaf_size", [1, 2])
def test_a_sorted_stream_through_tiny_nodes(sqlite_store, branching, leaf_size):
    settings = TreeSettings(1, branching=branching, leaf_size=leaf_size)
    stored = StoredTree.create(sqlite_store, settings)
    for batch in np.split(np.arange(1000.0)[:, None], 10):
        stored.insert(batch)
    assert stored.faults() == []
    assert sorted(stored.entries()[1].mean[:, 0]) == list(range(1000))


def test_more_equal_entries_than_a_node_holds(sqlite_store):
    settings = TreeSettings(2, None, threshold=0.1, branching=3, leaf_size=3)
    stored = StoredTree.create(sqlite_store, settings)
    with stored.writing() as tree:  # Each is too wide for any other to absorb.
        tree.insert_features(Features(np.full(200, 2.0), np.ones((200, 2)), np.ones((200, 2))))
    assert (stored.head().n_entries, stored.faults()) == (200, [])


def test_the_cache_keeps_to_its_bound_and_changes_no_bit(sqlite_store, monkeypatch):
    monkeypatch.setattr(rebuilding, "_CHUNK_BYTES", 200_000)
    results = []
    for tree_id, cache_mb in ((1, 0.25), (2, 256)):
        stored = StoredTree.create(sqlite_store, TreeSettings(4, None), tree_id, cache_mb)
        with stored.writing() as tree:
            for batch in np.split(blobs(20_000, 4), 4):
                tree.insert(batch)
            tree.condense(9000)
            assert tree.state.pages.cells.nbytes <= cache_mb * 2**20
        assert stored.faults() == []
        results.append(stored.entries())
    assert_same_bits(*results)


@pytest.mark.parametrize("features", [3, 70])
def test_pages_copy_between_databases_and_read_the_same_every_way(store, sqlite_store, features):
    points, settings = blobs(3000, features), TreeSettings(features, 300, delay_split=True)
    source = StoredTree.create(sqlite_store, settings)
    for batch in np.split(points, 30):
        source.insert(batch)
    target = StoredTree.create(store, settings, tree_id=7)
    with sqlite_store.read() as from_tx, store.write() as to_tx:
        page_reads.copy_pages(from_tx, 1, to_tx, 7)
    assert target.faults() == []
    with store.read() as tx:
        assert_holds(page_reads.read_total(tx, 7, features), points)
        ids = np.concatenate([ids for ids, _ in page_reads.leaf_chunks(tx, 7, features)])
    assert ids.tolist() == sorted(source.entries()[0])
    for stored in (source, target):
        stored.insert(points * 2)
    assert_same_bits(source.entries(), target.entries())
    with store.write() as tx:
        page_reads.delete_pages(tx, 7)
    for table in ("heads", "nodes", "entries", "forwards"):
        assert target.sql(f"SELECT count(*) FROM birchdb_{table}") == [(0,)]


def test_reading_pages_loads_no_compiler_and_the_head_no_numpy():
    script = """import sys, birchdb.summaries.kinds, birchdb.tree.settings
assert "numpy" not in sys.modules
import birchdb.summaries.cf_tree, birchdb.summaries.sample, birchdb.verbs.check
assert "numba" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("analysed", ["another tree", "a dropped tree", "its first rows"])
def test_postgres_finds_pages_by_key_whatever_its_statistics(postgres_url, analysed):
    with birchdb.connect(postgres_url) as db:
        first = db.create_tree("t" if analysed == "its first rows" else "old", max_entries=None)
        first.insert(np.arange(30.0)[:, None])
        if analysed == "a dropped tree":
            first.drop()
        query(postgres_url, "ANALYZE birchdb_entries")
        db.create_tree("t", exist_ok=True, max_entries=None).insert(np.arange(30_000.0)[:, None])
    tree_id = query(postgres_url, "SELECT max(tree_id) FROM birchdb_heads")[0][0]
    with closing(Store(postgres_url)) as store, store.read() as tx:
        for column in ("entry_id", "node_id"):
            condition, values = bulk.in_tree_among(tx, entries, tree_id, column, np.arange(200))
            plan = tx.sql(f"EXPLAIN SELECT n FROM birchdb_entries WHERE {condition}", values)
            assert any("Index Cond" in step and column in step for (step,) in plan)
