import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_limits

import birchdb
from birchdb.methods.models.mixture import Mixture
from tests.api.data import save_csv
from tests.methods.cases import points, run
from tests.sql import query


def crossing(count, seed=0):
    """Three long groups, which k-means cuts across."""
    random = np.random.default_rng(seed)
    truth = np.arange(count) % 3
    rows = random.normal(size=(count, 2)) @ [[3, 1.5], [-0.15, 0.3]]
    rows[:, 1] += 2.8 * truth
    return rows, truth


@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize("width", [1, 5, 19])
def test_the_model_gives_scipys_posterior(width, is_full):
    random = np.random.default_rng(width)
    shares, means = np.array([0.2, 0.5, 0.3]), random.normal(size=(3, width))
    roots = random.normal(size=(3, width, 3 * width))
    covariances = roots @ roots.transpose(0, 2, 1) * (1 if is_full else np.eye(width))
    whitenings = np.linalg.inv(np.linalg.cholesky(covariances))
    model = Mixture.of(shares, means, whitenings if is_full else whitenings.diagonal(0, 1, 2))
    rows = 3 * random.normal(size=(101, width))
    normals = map(multivariate_normal, means, covariances)
    chances = softmax([each.logpdf(rows) for each in normals] + np.log(shares)[:, None], axis=0)
    labels = model.label(rows)
    assert np.array_equal(labels.cluster_ids, chances.argmax(axis=0))
    assert labels.probabilities == pytest.approx(chances.max(axis=0))
    offsets = np.einsum("ijk,ik->ij", whitenings[labels[0]], rows - means[labels[0]])
    assert labels.distances == pytest.approx(np.linalg.norm(offsets, axis=1))
    assert model.label(rows[40:41]).distances[0] == labels.distances[40]
    assert model.label(rows * np.nan).cluster_ids.tolist() == [-1] * 101


@pytest.mark.parametrize(("form", "theirs"), [("full", "full"), ("diagonal", "diag")])
def test_on_single_rows_it_agrees_with_scikit_learn(form, theirs):
    random = np.random.default_rng(0)
    rows = np.vstack([random.normal(0, (1, 3), (1500, 2)), random.normal(4, (2, 0.5), (700, 2))])
    labels = run("gmm", points(rows), k=2, options={"covariance": form}).model.label(rows)
    with threadpool_limits(1):
        mixture = GaussianMixture(2, covariance_type=theirs, tol=1e-6, random_state=0).fit(rows)
    assert np.abs(labels.probabilities - mixture.predict_proba(rows).max(axis=1)).mean() < 0.005


def test_a_weight_counts_as_that_many_rows():
    rows, weights = crossing(600)[0], np.arange(600) // 200 + 1
    weighted, repeated = points(rows, weights), points(rows.repeat(weights, axis=0))
    ours, theirs = (run("gmm", each, k=3).model.label(rows) for each in (weighted, repeated))
    assert adjusted_rand_score(ours.cluster_ids, theirs.cluster_ids) > 0.99
    assert ours.distances == pytest.approx(theirs.distances, abs=0.25)


def test_bic_chooses_k_and_the_form():
    rows, truth = crossing(1500)
    slanted = run("gmm", points(rows))
    assert adjusted_rand_score(truth, slanted.labels) > 0.97
    assert slanted.model.whitenings.shape == (3, 3)
    upright = np.random.default_rng(0).normal(size=(900, 4)) + 9 * (np.arange(900) % 2)[:, None]
    assert run("gmm", points(upright)).model.whitenings.shape == (2, 4)


def test_columns_that_never_vary_or_repeat_another_do_no_harm():
    rows, truth = crossing(900)
    wide = np.column_stack([np.full(900, 7), rows, rows[:, 0]])
    model = run("gmm", points(wide), k=3).model
    assert adjusted_rand_score(truth, model.label(wide).cluster_ids) > 0.97
    assert model.label(wide + np.array([50, 0, 0, 0])).is_outlier.all()


def test_probabilities_are_stored_and_predicted_after_a_restart(cli, database_url, tmp_path):
    rows, truth = crossing(6000)
    rows[5, 0] = np.nan
    file = save_csv(tmp_path / "a.csv", rows)
    options = "--method", "gmm", "-k", 3, "--max-entries", 900
    assert cli("run", database_url, "t", file, *options).code == 0
    stored = query(database_url, "SELECT cluster_id, probability FROM t_labels ORDER BY row_number")
    with birchdb.connect(database_url) as db:
        (part,) = db.tree("t").predict_labels(file)
    assert stored.pop(5) == (None, None)
    assert np.isnan(part["probability"][5])
    ids, chances = np.array(stored).T
    assert np.array_equal(np.delete(part["probability"], 5), chances)
    assert adjusted_rand_score(np.delete(truth, 5), ids) > 0.97
    assert 1 / 3 <= chances.min() < 0.9 < chances.mean() <= 1


def test_a_key_may_be_named_probability(db, database_url):
    rows = crossing(90)[0]
    frame = {"probability": np.arange(90), "a": rows[:, 0], "b": rows[:, 1]}
    db.run("t", pytest.importorskip("polars").DataFrame(frame), key="probability", k=2)
    assert query(database_url, "SELECT max(probability), max(probability_2) FROM t_labels") == [
        (89, None)
    ]


def test_penguins(tmp_path, shared_data):
    file = shared_data / "tables" / "penguins.csv.gz"
    columns = "bill_length_mm,bill_depth_mm,flipper_length_mm,body_mass_g"
    with birchdb.connect(tmp_path / "a.db") as db:
        db.run("t", file, columns=columns, method="gmm", k=3)
        ids = db.tree("t").predict(file)
    species = pytest.importorskip("polars").read_csv(file)["species"].to_numpy()
    assert adjusted_rand_score(species[ids >= 0], ids[ids >= 0]) >= 0.95


def test_no_component_sits_on_one_value_of_a_count():
    random = np.random.default_rng(0)
    truth = np.arange(1500) % 2
    rows = np.column_stack(
        [random.normal(size=(1500, 2)) + 4 * truth[:, None], random.random(1500) < 0.2]
    )
    assert adjusted_rand_score(truth, run("gmm", points(rows), k=2).labels) > 0.95


@pytest.mark.parametrize("k", [5, None])
def test_rows_keep_their_components_on_steady_data(db, k):
    rows = np.random.default_rng(0).lognormal(0, 0.7, (12_000, 3))
    tree = db.create_tree("t", max_entries=1000)
    tree.insert(rows[:11_000])
    tree.cluster(k, "gmm")
    before = tree.predict(rows)
    tree.insert(rows[11_000:])
    tree.cluster()
    assert (tree.predict(rows) != before).mean() < 0.02
