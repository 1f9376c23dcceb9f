"""What holds for each method that takes a k, other than k-means."""

import subprocess
import sys

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from birchdb.errors import InvalidValueError
from birchdb.methods.interface import Entries
from birchdb.methods.models.mixture import Mixture
from birchdb.methods.registry import METHOD_NAMES, find_method
from tests.methods.cases import P, points, predict, run

NAMES = [name for name in METHOD_NAMES if name != "kmeans" and find_method(name).takes_k]
every_method = pytest.mark.parametrize("name", NAMES)


def blobs(count=400, width=2, seed=0):
    random = np.random.default_rng(seed)
    truth = random.integers(4, size=count)
    corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    return random.normal(size=(count, width)) + 30 * np.tile(corners, width // 2)[truth], truth


def assert_sound(clustering, entries, k):
    model = clustering.model
    is_mixture = isinstance(model, Mixture)
    places, ids = (
        (model.means, model.cluster_ids) if is_mixture else (model.prototypes, model.labels)
    )
    assert set(clustering.labels[~clustering.is_outlier]) == set(range(k)) == set(ids)
    assert len(places) == len(ids) == len(model.limits)
    assert np.isfinite(places).all()
    assert not np.isnan(model.limits).any()
    labels, flagged = predict(clustering, entries.mean)
    assert np.array_equal(labels, clustering.labels)
    assert not flagged[~clustering.is_outlier].any()


@every_method
@pytest.mark.parametrize("width", [2, 784])
def test_finds_weighted_blobs_and_labels_new_rows(name, width):
    rows, truth = blobs(800, width)
    weights = np.random.default_rng(1).uniform(0.2, 3, 400)
    entries = Entries(weights, rows[:400], weights * 0.01)
    clustering = run(name, entries, k=4)
    assert_sound(clustering, entries, 4)
    labels, flagged = predict(clustering, rows)
    assert adjusted_rand_score(truth, labels) == 1
    assert flagged.mean() < 0.03
    assert predict(clustering, np.full((1, width), -30))[1].all()


@every_method
def test_chooses_k(name):
    entries = points(blobs()[0])
    clustering = run(name, entries)
    assert_sound(clustering, entries, 4)
    assert max(clustering.k_scores, key=clustering.k_scores.get) == 4
    within = run(name, entries, k_range=(5, 7))
    assert within.labels.max() + 1 in within.k_scores
    assert set(within.k_scores) <= {5, 6, 7}


@every_method
@pytest.mark.parametrize("count", [1, 2, 3, 12])
def test_a_few_entries_at_every_k(name, count):
    entries = points(np.random.default_rng(count).normal(size=(count, 3)))
    for k in range(1, count + 1):
        assert_sound(run(name, entries, k=k), entries, k)
    chosen = run(name, entries)
    assert_sound(chosen, entries, chosen.labels.max() + 1)
    with pytest.raises(InvalidValueError, match=f"cannot make {count + 1} clusters"):
        run(name, entries, k=count + 1)


@every_method
@pytest.mark.parametrize("copies", [2, 40])
def test_equal_entries_stay_together(name, copies):
    entries = points(np.tile(P, (copies, 1)))
    for k in range(1, 6):
        assert_sound(run(name, entries, k=k), entries, k)
    with pytest.raises(InvalidValueError, match="5 distinct"):
        run(name, entries, k=6)
    same = points(np.ones((copies, 2)))
    assert_sound(run(name, same), same, 1)


@every_method
@pytest.mark.parametrize(("scale", "weight"), [(1e-9, 1), (1e90, 1), (1, 1e-12), (1e90, 1e28)])
def test_units_do_not_matter(name, scale, weight):
    rows, truth = blobs()
    clustering = run(name, points(rows * scale, np.full(len(rows), weight)), k=4)
    assert adjusted_rand_score(truth, clustering.labels) == 1


@every_method
def test_repeats_on_any_number_of_threads_and_leaves_its_input_alone(name, monkeypatch):
    entries = points(np.random.default_rng(0).normal(size=(600, 20)))
    for values in (entries.n, entries.mean, entries.ssd):
        values.flags.writeable = False
    results = []
    for threads in "13":
        monkeypatch.setenv("BIRCHDB_THREADS", threads)
        results.append(run(name, entries, k=6, seed=5))
    assert np.array_equal(results[0].labels, results[1].labels)
    assert np.array_equal(results[0].model.limits, results[1].model.limits)


@every_method
def test_a_few_far_rows_are_flagged_and_take_no_cluster(name):
    rows, truth = blobs(2000)
    far = 10_000 + np.random.default_rng(0).normal(size=(5, 2))
    clustering = run(name, points(np.concatenate([rows, far])), k=4)
    assert adjusted_rand_score(truth, clustering.labels[:-5]) == 1
    assert clustering.is_outlier[-5:].all()
    assert predict(clustering, far)[1].all()
    assert clustering.is_outlier[:-5].mean() < 0.02


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("k-means", {}, "unknown method 'k-means'; choose from auto, kmeans"),
        ("rock", {}, "categorical"),
        (3, {}, "a name or a scikit-learn clusterer"),
        ("kmeans", {"distance_threshold": 1}, "kmeans takes no distance_threshold"),
        ("chameleon", {"distance_threshold": 1}, "these methods do: ward"),
        ("ward", {"k": 2, "distance_threshold": 1}, "only one of"),
        ("ward", {"k": 0}, "from 1 to 10,000"),
        ("ward", {"k": 2.5}, "whole number"),
        ("ward", {"k_range": (4, 2)}, "empty"),
        ("ward", {"distance_threshold": float("nan")}, "finite"),
        ("leader", {"distance_threshold": -1}, "0 or more"),
    ],
)
def test_impossible_requests_name_their_cause(name, options, message):
    with pytest.raises(InvalidValueError, match=message):
        run(name, points(P), **options)


@every_method
def test_no_entries_or_too_many_are_refused(name):
    with pytest.raises(InvalidValueError, match="no rows"):
        run(name, points(np.empty((0, 2))), k=1)
    with pytest.raises(InvalidValueError, match="condense"):
        run(name, points(np.zeros((find_method(name).max_entries(2) + 1, 2))), k=1)


def test_the_registry_imports_nothing_heavy():
    script = (
        "import sys; from birchdb.methods.registry import find_method; "
        "find_method('cure').validate(3); print({'numpy', 'numba', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@every_method
def test_a_few_far_rows_do_not_decide_k(name):
    rows, truth = blobs(1000)
    far = 10_000 + np.random.default_rng(0).normal(size=(5, 2))
    labels = run(name, points(np.concatenate([rows, far]))).labels
    assert adjusted_rand_score(truth, labels[:-5]) == 1
