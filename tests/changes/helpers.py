"""Rows, files and tables to ingest, and the truth to hold a tree to."""

from contextlib import contextmanager

import numpy as np
import pytest

from birchdb.handle.open_tree import OpenTree
from tests.sql import execute_many, query, scalar


def points(count, seed=0):
    random = np.random.default_rng(seed)
    return (random.normal(size=(count, 2)) + 10 * random.integers(0, 3, (count, 1))).round(6)


def lines(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in np.asarray(rows).tolist())


def write_csv(path, rows, header="a,b"):
    path.write_text(f"{header}\n{lines(rows)}")
    return path


def append_text(path, text):
    with path.open("a") as file:
        file.write(text)


def make_table(url, name, rows, identity="id bigint PRIMARY KEY", first_id=1):
    query(url, f"CREATE TABLE {name} ({identity}, a double precision, b double precision)")
    add_rows(url, name, range(first_id, first_id + len(rows)), rows)


def add_rows(url, name, ids, rows):
    numbered = [(id_, *row) for id_, row in zip(ids, np.asarray(rows).tolist(), strict=True)]
    execute_many(url, f"INSERT INTO {name} VALUES (?, ?, ?)", numbered)


def table_rows(url, name):
    return query(url, f"SELECT a, b FROM {name} WHERE a IS NOT NULL AND b IS NOT NULL")


def n_labels(url, tree="t"):
    return scalar(url, f"SELECT count(*) FROM {tree}_labels")


def changes(report):
    return report.added, report.updated, report.deleted, report.skipped


def assert_holds(tree, rows, weights=None):
    """The tree's weight, mean and variance are those of the rows."""
    rows, entries = np.asarray(rows, float), tree.entries()
    mean = np.average(rows, axis=0, weights=weights)
    variance = np.average((rows - mean) ** 2, axis=0, weights=weights)
    assert tree.n == pytest.approx(len(rows) if weights is None else sum(weights), rel=1e-12)
    our_mean = entries.n @ entries.mean / tree.n
    our_variance = (entries.ssd.sum(axis=0) + entries.n @ (entries.mean - our_mean) ** 2) / tree.n
    np.testing.assert_allclose(our_mean, mean, rtol=1e-9)
    np.testing.assert_allclose(our_variance, variance, rtol=1e-9)


@contextmanager
def before_write(number, action):
    """Call `action` just before the tree's write transaction of that number, from 1."""
    writing, calls = OpenTree.writing, []

    def counting(tree):
        calls.append(tree)
        if len(calls) == number:
            action()
        return writing(tree)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OpenTree, "writing", counting)
        yield


@contextmanager
def interrupted(at_write):
    def stop():
        raise KeyboardInterrupt

    with before_write(at_write, stop), pytest.raises(KeyboardInterrupt):
        yield
