"""Small inputs and shorthands for the tests of the methods."""

import numpy as np

from birchdb.methods.interface import Entries, Request
from birchdb.methods.registry import find_method

P = [(0, 2), (0, 0), (1.5, 0), (5, 0), (5, 2)]
FIVE = [(10, 5), (20, 20), (30, 10), (30, 15), (5, 10)]


def points(rows, weights=None):
    count = len(rows)
    weights = np.ones(count) if weights is None else np.array(weights, float)
    return Entries(weights, np.array(rows, float), np.zeros(count))


def run(method, entries, **options):
    return find_method(method).cluster(entries, Request(**options))


def groups(clustering):
    """The members of each cluster, counted from 1."""
    labels = clustering.labels
    return sorted((np.flatnonzero(labels == label) + 1).tolist() for label in set(labels))


def predict(clustering, rows):
    """Each row's cluster, and whether it is an outlier."""
    rows, ids = np.array(rows, float), np.arange(clustering.labels.max() + 1)
    model = clustering.model.as_model(ids, np.zeros(rows.shape[1]), np.ones(rows.shape[1]))
    found = model.label(rows)
    return found.cluster_ids, found.is_outlier
