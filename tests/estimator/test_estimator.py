import copy
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import sklearn.cluster
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks, estimator_html_repr
from sqlalchemy import create_engine, make_url

import birchdb
from birchdb import Birch, BirchDBError, ConflictError, InvalidValueError
from birchdb.estimator import backends, inputs
from tests.sql import query

CENTRES = [[0, 0, 0], [12, 0, 0], [0, 12, 0], [0, 0, 12]]
X, TRUTH = make_blobs([500, 400, 300, 200], centers=CENTRES, random_state=0)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_passes_every_check_of_scikit_learn(monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # Without it, one check skips itself.
    results = estimator_checks.check_estimator(Birch())
    assert len(results) > 50
    assert {result["status"] for result in results} == {"passed"}
    estimator_checks.check_dataframe_column_names_consistency("Birch", Birch())
    estimator_checks.check_transformer_get_feature_names_out_pandas("Birch", Birch())


def test_agrees_with_scikit_learn():
    theirs, ours = sklearn.cluster.Birch(), Birch()
    assert theirs.get_params().items() <= ours.get_params().items()
    for model in (theirs, ours):
        model.set_params(n_clusters=4, threshold=0.9).fit(X)
    assert all(hasattr(ours, name) for name in vars(theirs) if not name.startswith("_"))
    assert adjusted_rand_score(theirs.labels_, ours.labels_) == 1
    assert 0.6 < len(ours.subcluster_centers_) / len(theirs.subcluster_centers_) < 1.4
    assert np.bincount(ours.labels_).tolist() == [500, 400, 300, 200]


@pytest.mark.parametrize("shift", [0, 1e9])
def test_transform_and_predict_go_by_the_subcluster_centres(shift):
    model = Birch(n_clusters=4).fit(X + shift)
    distances = cdist(X + shift, model.subcluster_centers_)
    np.testing.assert_allclose(model.transform(X + shift), distances, atol=1e-5)
    assert (model.labels_ == model.subcluster_labels_[distances.argmin(axis=1)]).all()
    assert model.get_feature_names_out()[-1] == f"birch{distances.shape[1] - 1}"


@pytest.mark.parametrize(("spread", "k"), [(0.5, 4), (1.5, 4), (1, 9), (9, 4)])
def test_labels_of_many_rows_equal_brute_force(spread, k):
    rows, _ = make_blobs(9000, centers=CENTRES, cluster_std=spread, random_state=1)
    model = Birch(threshold=spread / 3, n_clusters=k).fit(rows)
    nearest = cdist(rows, model.subcluster_centers_).argmin(axis=1)
    assert (model.labels_ == model.subcluster_labels_[nearest]).all()


def test_every_kind_of_n_clusters():
    model = Birch(n_clusters=None).fit(X)
    assert model.subcluster_labels_.tolist() == list(range(len(model.subcluster_centers_)))
    model.set_params(n_clusters=sklearn.cluster.KMeans(4)).partial_fit()
    assert adjusted_rand_score(TRUTH, model.predict(X)) == 1
    with pytest.warns(ConvergenceWarning, match="only 1 subclusters"):
        assert not Birch(threshold=100).fit_predict(X).any()


def test_noise_is_labelled_minus_one(database_url):
    rows = np.vstack([X, [[90, 90, 90]]])
    for database in (None, database_url):
        model = Birch(n_clusters=sklearn.cluster.DBSCAN(3), database=database).fit(rows)
        assert model.labels_[-1] == -1
        assert adjusted_rand_score(TRUTH, model.labels_[:-1]) == 1


def test_more_subclusters_than_the_method_takes_are_condensed(monkeypatch):
    monkeypatch.setattr(type(backends.find_method("ward")), "max_entries", lambda *_: 50)
    model = Birch(threshold=0, n_clusters=4).fit(X)
    assert len(model.subcluster_labels_) == len(X)
    assert adjusted_rand_score(TRUTH, model.labels_) == 1


def test_max_entries_and_compute_labels():
    model = Birch(n_clusters=4).fit(X)
    model.set_params(threshold=0, max_entries=40, compute_labels=False)
    assert adjusted_rand_score(TRUTH, model.fit_predict(X)) == 1
    assert len(model.subcluster_centers_) <= 40
    assert not hasattr(model, "labels_")


def test_sparse_rows_are_made_dense_in_chunks(monkeypatch):
    monkeypatch.setattr(inputs, "_VALUES_PER_CHUNK", 2**16)
    count, width = 20_000, 400
    rows = sparse.csr_array((np.full(count, 9.0), (np.arange(count), np.arange(count) % 3 * 99)))
    rows.resize(count, width)
    weights = (np.arange(count) >= 1000) * 2.0  # Whole chunks weigh nothing.
    Birch().fit(rows[:999], sample_weight=2)
    tracemalloc.start()
    model = Birch().fit(rows, sample_weight=weights)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < count * width * 8 / 4
    assert model.subcluster_weights_.sum() == weights.sum()
    assert adjusted_rand_score(np.arange(count) % 3, model.labels_) == 1


def test_a_pickle_carries_on_where_it_stopped():
    model = Birch(n_clusters=4).partial_fit(X[:700])
    twin = pickle.loads(pickle.dumps(model)).partial_fit(X[700:])
    model.partial_fit(X[700:])
    assert (twin.subcluster_centers_ == model.subcluster_centers_).all()
    assert twin.subcluster_weights_.sum() == len(X)
    assert len(twin.labels_) == len(X) - 700


def test_pipeline_and_grid_search():
    pipeline = make_pipeline(StandardScaler(), Birch())
    grid = {"birch__n_clusters": [2, 4, 6], "birch__threshold": [0.1, 0.2]}
    search = GridSearchCV(pipeline, grid, scoring="adjusted_rand_score", cv=2).fit(X, TRUTH)
    assert (search.best_params_["birch__n_clusters"], search.best_score_) == (4, 1)


def test_root_and_leaves_can_be_walked(database_url):
    for database in (None, database_url):
        model = Birch(branching_factor=5, database=database).fit(X)
        top = model.root_.subclusters_
        assert sum(each.n_samples_ for each in top) == len(X)
        np.testing.assert_allclose(sum(each.linear_sum_ for each in top), X.sum(axis=0))
        assert sum(each.squared_sum_ for each in top) == pytest.approx((X**2).sum())
        assert top[0].n_samples_ == sum(each.n_samples_ for each in top[0].child_.subclusters_)
        leaf, centres = model.dummy_leaf_, []
        while leaf := leaf.next_leaf_:
            assert leaf.is_leaf and len(leaf.subclusters_) <= 5
            assert all(each.radius <= 0.5 and not each.child_ for each in leaf.subclusters_)
            centres += leaf.centroids_.tolist()
        assert sorted(centres) == model.subcluster_centers_.tolist()


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({"threshold": -1}, {"X": X}, "threshold"),
        ({"branching_factor": 1}, {"X": X}, "branching_factor"),
        ({"n_clusters": "auto"}, {"X": X}, "n_clusters"),
        ({"n_clusters": 0}, {"X": X}, "n_clusters"),
        ({"overwrite": "no"}, {"X": X}, "overwrite"),
        ({}, {"X": [[1, np.nan, 1]]}, "NaN"),
        ({}, {"X": [[1, {}, 1]]}, "dict"),
        ({}, {"X": [[1, 1, 1], [1, 1, -1e200]]}, "row 1, column 2"),
        ({}, {"X": sparse.csr_array([[1, 1, 1], [1, 1, -1e200]])}, "row 1, column 2"),
        ({}, {"X": X, "sample_weight": -np.ones(len(X))}, "sample_weight"),
        ({}, {"X": None}, "needs rows"),
        ({}, {"X": pd.DataFrame(X, columns=["a" * 2000, "b", "c"])}, "column name"),
    ],
)
def test_a_refused_overwrite_keeps_the_stored_tree(tmp_path, parameters, arguments, message):
    model = Birch(database=tmp_path / "a.db", overwrite=True).fit(X[:50])
    with pytest.raises(InvalidValueError, match=message):
        model.set_params(**parameters).fit(**arguments)
    with birchdb.connect(tmp_path / "a.db") as db:
        assert db.tree("birch").n == 50


def test_misuse_is_explained(tmp_path):
    path = tmp_path / "a.db"
    for call in (lambda: Birch().predict(X), Birch().partial_fit, Birch(database=path).partial_fit):
        with pytest.raises(NotFittedError) as caught:
            call()
        assert isinstance(caught.value, BirchDBError)
    assert not path.exists()
    with pytest.raises(InvalidValueError, match="leave database as None"):
        Birch(database=":memory:").fit(X)
    with pytest.raises(InvalidValueError, match="fixed once"):
        Birch().fit(X).set_params(threshold=2).partial_fit(X)
    with pytest.raises(InvalidValueError, match="cannot move"):
        Birch().fit(X).set_params(database=path).partial_fit(X)


def test_a_stored_tree_is_the_same_as_one_in_memory(db, database_url):
    frame = pd.DataFrame(X, columns=["age", "customer_id", "spend"])
    weights = np.arange(len(X)) % 3
    stored = Birch(n_clusters=4, database=database_url).fit(frame, sample_weight=weights)
    in_memory = Birch(n_clusters=4).fit(frame, sample_weight=weights)
    np.testing.assert_allclose(stored.subcluster_centers_, in_memory.subcluster_centers_)
    assert (stored.labels_ == in_memory.labels_).all()
    assert (db.tree("birch").predict(frame) == stored.labels_).all()
    sizes = query(
        database_url, "SELECT n FROM birch_clusters WHERE spend_mean < 99 ORDER BY cluster_id"
    )
    assert [n for (n,) in sizes] == np.bincount(stored.labels_, weights).tolist()


def test_only_overwrite_erases_a_stored_tree(db, database_url):
    model = Birch(n_clusters=4, database=database_url).fit(X)
    for other in (model, clone(model)):
        with pytest.raises(ConflictError, match="overwrite=True"):
            other.fit(X[:100])
    with pytest.raises(ValueError, match="overwrite=True"):
        GridSearchCV(model, {"threshold": [1, 2]}, scoring="rand_score", cv=2).fit(X, TRUTH)
    assert db.tree("birch").n == len(X)
    assert (model.predict(X) == model.labels_).all()
    model.set_params(overwrite=True, threshold=1).fit(X[:100, :2])
    assert (db.tree("birch").n, db.tree("birch").columns) == (100, ["x0", "x1"])


def test_partial_fit_resumes_a_stored_tree_and_its_ids(db, database_url):
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    first = Birch(n_clusters=4, database=database_url, overwrite=True).partial_fit(frame)
    later = clone(first).partial_fit(pd.concat([frame[TRUTH == 3]] * 3))
    assert later.subcluster_weights_.sum() == db.tree("birch").n == len(X) + 600
    assert (later.predict(frame) == first.labels_).all()
    assert (clone(first).partial_fit().predict(frame) == first.labels_).all()
    with pytest.raises(InvalidValueError, match="same order"):
        clone(first).partial_fit(frame[["c", "b", "a"]])
    with pytest.raises(InvalidValueError, match=r"threshold=0\.5"):
        clone(first).set_params(threshold=2).partial_fit(frame)
    assert db.tree("birch").n == len(X) + 600


def test_an_engine_is_shared_by_clones_and_pickled_as_its_address(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path / 'a.db'}")
    model = clone(Birch(database=engine)).fit(X)
    assert model.database is engine
    resumed = pickle.loads(pickle.dumps(model)).partial_fit(X)
    assert resumed.subcluster_weights_.sum() == 2 * len(X)
    engine.dispose()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://user:hunter2@db.invalid/shop",
        "postgresql://db.invalid/shop?password=hunter2",
        "postgresql://user:hunter2@x@db.invalid/shop",
        make_url("postgresql://db.invalid/shop?password=hunter2"),
    ],
)
def test_a_password_is_never_shown_or_pickled(url):
    for model in (Birch(database=url), Birch().set_params(database=url)):
        pipeline = make_pipeline(StandardScaler(), model)
        shown = [model, pipeline, model.get_params(), estimator_html_repr(pipeline)]
        assert "hunter2" not in repr(shown)
        assert b"hunter2" not in pickle.dumps(pipeline)
        assert "hunter2" in clone(model).database
        assert "hunter2" in copy.deepcopy(model).database


def test_labels_hold_through_partial_fit_as_sizes_change():
    model, random = Birch(n_clusters=4).fit(X), np.random.default_rng(0)
    first = model.predict(CENTRES)
    assert first.tolist() == [0, 1, 2, 3]
    for group in (3, 2, 1):
        model.partial_fit(random.normal(CENTRES[group], size=(4000 // group, 3)))
        assert np.array_equal(model.predict(CENTRES), first)
    assert set(model.set_params(n_clusters=2).partial_fit().subcluster_labels_) == {0, 1}
    assert model.set_params(n_clusters=4).fit(X).predict(CENTRES).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_centres_have_the_inputs_type(dtype):
    model = Birch(n_clusters=4).fit(X.astype(dtype))
    assert model.subcluster_centers_.dtype == model.partial_fit().subcluster_centers_.dtype == dtype
