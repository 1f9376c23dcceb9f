import numpy as np
import pytest
from sklearn.cluster import DBSCAN, HDBSCAN, AgglomerativeClustering, KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.shapes import shape
from birchdb.errors import InvalidValueError
from birchdb.methods.registry import find_method
from tests.methods.cases import P, groups, points, predict, run

ROWS, TRUTH = shape("blobs", 600)


@pytest.mark.parametrize(
    "clusterer",
    [
        HDBSCAN(20, copy=True),
        DBSCAN(0.8),
        KMeans(3, random_state=0),
        GaussianMixture(3, random_state=0),
        AgglomerativeClustering(3),
        make_pipeline(StandardScaler(), KMeans(3, random_state=0)),
    ],
    ids=lambda clusterer: type(clusterer).__name__,
)
def test_gives_the_clusterers_own_answer_from_plain_prototypes(clusterer):
    assert find_method(clusterer).name == type(clusterer).__name__
    clustering = run(clusterer, points(ROWS))
    assert not hasattr(clusterer, "n_features_in_")
    expected = clusterer.fit_predict(ROWS)
    assert (
        adjusted_rand_score(expected, np.where(clustering.is_outlier, -1, clustering.labels)) == 1
    )
    labels, flagged = predict(clustering, ROWS)
    assert np.array_equal(labels, clustering.labels)
    assert np.array_equal(flagged, expected < 0)
    assert adjusted_rand_score(TRUTH, labels) > 0.9


def test_weights_are_passed_on():
    clustering = run(DBSCAN(1, min_samples=5), points([[0], [10], [12]], [5, 9, 1]))
    assert groups(clustering) == [[1], [2, 3]]
    assert clustering.is_outlier.tolist() == [False, False, True]
    assert run(KMeans(1), points([[0], [4]], [3, 1])).model.prototypes == [[1]]


def test_the_request_overrides_the_clusterers_count_and_seeds_it():
    entries = points(ROWS)
    assert run(GaussianMixture(), entries, k=4).labels.max() == 3
    assert run(KMeans(), entries, k_range=(2, 6)).labels.max() == 2
    single = AgglomerativeClustering(4, linkage="single")
    assert groups(run(single, points(P), distance_threshold=2.2)) == [[1, 2, 3], [4, 5]]
    first, second = (run(KMeans(20), entries, seed=3).labels for _ in range(2))
    assert np.array_equal(first, second)


@pytest.mark.parametrize(
    ("clusterer", "options", "message"),
    [
        (DBSCAN(), {"k": 2}, "DBSCAN has no parameter for the number of clusters"),
        (DBSCAN(), {}, "only noise"),
        (KMeans(), {"distance_threshold": 1}, "KMeans takes no distance_threshold"),
        (KMeans(9), {}, "KMeans could not cluster the 5 leaf entries"),
        (KMeans, {}, r"an instance such as KMeans\(\)"),
        (StandardScaler(), {}, "not StandardScaler"),
    ],
)
def test_failures_name_their_cause(clusterer, options, message):
    with pytest.raises(InvalidValueError, match=message):
        run(clusterer, points(P), **options)
