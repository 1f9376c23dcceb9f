"""A new method with a new model takes one file and one line in the registry."""

import sys
from typing import NamedTuple

import numpy as np
import pytest

from birchdb.methods import registry
from birchdb.methods.interface import Clustering
from birchdb.methods.models.interface import Labels, ModelRows


class Split(NamedTuple):
    """Labels a row by the side of a value that its first column is on."""

    at: float
    ids: np.ndarray

    def as_model(self, cluster_ids, origin, factors):
        return Split(self.at / factors[0] + origin[0], cluster_ids)

    def label(self, values):
        gaps = values[:, 0] - self.at
        return Labels(self.ids[(gaps > 0) * 1], np.abs(gaps), np.zeros(len(gaps), bool))

    def to_rows(self):
        return ModelRows(self.ids, np.zeros(2), [repr(float(self.at)).encode()] * 2)

    @classmethod
    def from_rows(cls, rows, run):
        return cls(float(rows.vector[0]), rows.cluster_id)


def test_a_registered_method_gets_its_options_and_labels_by_its_own_model(monkeypatch, db):
    seen = []

    def split(entries, request):
        seen.append((entries, request.options["share"]))
        first = entries.mean[:, 0]
        at = first.min() + np.ptp(first) * request.options["share"]
        return Clustering((first > at) * 1, np.zeros(len(first), bool), Split(at, None))

    method = registry.Method(
        "split", split, lambda _: 100, "split.Split", lambda _: {"share": 0.5}, per_column=True
    )
    monkeypatch.setitem(registry.METHODS, "split", method)
    monkeypatch.setitem(sys.modules, "birchdb.methods.models.split", sys.modules[__name__])
    sides = np.arange(1000) % 2
    rows = np.random.default_rng(0).normal(size=(1000, 2)) + np.outer(sides, [50, 0])
    tree = db.create_tree("t", max_entries=50, scale="standard")
    tree.insert(rows)
    tree.cluster(method="split")

    ((entries, share),) = seen
    assert share == 0.5
    gaps = entries.mean - np.average(entries.mean, axis=0, weights=entries.n)
    variances = (entries.column_ssd.sum(axis=0) + entries.n @ gaps**2) / 1000
    assert variances == pytest.approx(1, rel=0.01)
    ids = np.concatenate([part["cluster_id"] for part in db.tree("t").predict_labels(rows)])
    assert ids[0] != ids[1]
    assert np.array_equal(ids, ids[sides])
    assert np.array_equal(tree.predict(rows), ids)
    assert tree.check() == []
