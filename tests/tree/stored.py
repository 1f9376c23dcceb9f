"""A tree in a real database, driven through its pager."""

from contextlib import contextmanager

import numpy as np

from birchdb.store import migrate
from birchdb.store.db.connection import Store
from birchdb.store.pages import page_reads
from birchdb.store.pages.check import check_pages
from birchdb.store.pages.pager import Pager


class StoredTree:
    def __init__(self, store, settings, tree_id=1, cache_mb=64):
        self.store, self.settings, self.tree_id, self.cache_mb = store, settings, tree_id, cache_mb
        self.restart()

    @classmethod
    def create(cls, store, settings, tree_id=1, cache_mb=64):
        with store.write() as tx:
            page_reads.create_head(tx, tree_id, settings)
        return cls(store, settings, tree_id, cache_mb)

    def restart(self):
        self.pager = Pager(self.tree_id, self.settings, self.cache_mb)

    @contextmanager
    def writing(self):
        with self.store.write() as tx, self.pager.writing(tx) as tree:
            yield tree

    def insert(self, points, weights=None, want_ids=False):
        with self.writing() as tree:
            return tree.insert(points, weights, want_ids=want_ids)

    def entries(self):
        with self.store.read() as tx:
            return page_reads.read_entries(tx, self.tree_id, self.settings.n_features)

    def head(self):
        with self.store.read() as tx:
            return page_reads.read_head(tx, self.tree_id)

    def faults(self):
        with self.store.read() as tx:
            return check_pages(tx, self.tree_id, self.settings)

    def sql(self, statement, parameters=()):
        with self.store.write() as tx:
            cursor = tx.sql(statement, parameters)
            return cursor.fetchall() if cursor.description else None

    def current_ids(self, ids):
        query = "SELECT old_id, entry_id FROM birchdb_forwards WHERE tree_id = ?"
        forwards = dict(self.sql(query, (self.tree_id,)))
        return np.array([forwards.get(i, i) for i in ids.tolist()], np.int64)


def open_store(url):
    store = Store(url)
    store.create_file()
    migrate.upgrade(store)
    return store


def assert_same_bits(one, other):
    (ids, features), (other_ids, other_features) = one, other
    assert ids.tolist() == other_ids.tolist()
    for name in ("n", "mean", "ssd"):
        assert getattr(features, name).tobytes() == getattr(other_features, name).tobytes()


def assert_holds(total, points, weights=None, rtol=1e-9):
    """Against NumPy's own weighted statistics."""
    weights = np.ones(len(points)) if weights is None else weights
    np.testing.assert_allclose(total.n, weights.sum(), rtol=rtol)
    if len(points):
        mean = np.average(points, axis=0, weights=weights)
        variance = np.average((points - mean) ** 2, axis=0, weights=weights)
        np.testing.assert_allclose(total.mean[0], mean, rtol=rtol, atol=1e-12)
        np.testing.assert_allclose(total.variance[0], variance, rtol=rtol, atol=1e-20)


def blobs(rows, features=2, seed=0):
    random = np.random.default_rng(seed)
    centres = np.random.default_rng(99).uniform(-30, 30, (10, features))
    return centres[random.integers(0, 10, rows)] + random.standard_normal((rows, features))
