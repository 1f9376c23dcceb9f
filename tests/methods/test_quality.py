import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist

from birchdb.methods.interface import Clustering
from birchdb.methods.shared.quality import measure
from birchdb.methods.shared.sums import merge_entries
from tests.methods.cases import points


def quality(entries, labels, is_outlier=False):
    labels = np.array(labels)
    return measure(entries, Clustering(labels, np.broadcast_to(is_outlier, len(labels)), None))


def test_the_figures_follow_their_definitions():
    random = np.random.default_rng(0)
    labels = random.integers(0, 3, 90)
    rows = random.normal(size=(90, 4)) + 3 * labels[:, None]
    members = [rows[labels == label] for label in range(3)]
    distances = cdist(rows, [group.mean(axis=0) for group in members])
    is_own = labels[:, None] == np.arange(3)
    own, other = distances[is_own], np.where(is_own, np.inf, distances).min(axis=1)
    expected = (
        (own**2).sum(),
        np.sqrt((np.concatenate([pdist(group) for group in members]) ** 2).mean()),
        ((other - own) / np.maximum(own, other)).mean(),
    )
    assert quality(points(rows), labels) == pytest.approx(expected)

    entries = merge_entries(points(rows), 2 * labels + np.arange(90) % 2, 6)
    assert quality(entries, np.arange(6) // 2)[:2] == pytest.approx(expected[:2])


def test_outliers_are_left_out():
    assert quality(points([[0], [2], [900]]), [0, 0, 0], [False, False, True]) == (2, 2, 0)


def test_lone_rows_score_nothing():
    assert quality(points([[0], [2]]), [0, 1]) == (0, 0, 0)
