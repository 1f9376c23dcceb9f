"""Mixed trees through every verb."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import birchdb
from tests.encoding.tables import assert_describes, customers, fill
from tests.sql import query, scalar

MIXED = {"mixed": True, "profile": "churn", "feature_weights": {"spend": 0.2}}


@pytest.fixture
def lite(tmp_path):
    with birchdb.connect(tmp_path / "lite.db") as database:
        yield database


def totals(tree):
    (cluster,) = tree.cluster(k=1).clusters
    return cluster


def test_a_table_is_followed_through_new_values_updates_and_deletes(db, database_url):
    frame, groups = customers(900)
    fill(database_url, frame[:1])
    db.run("t", table="customers", k=1, **MIXED)
    fill(database_url, frame[1:])
    run = db.run("t", k=6)
    assert adjusted_rand_score(groups, db.tree("t").predict(frame)) > 0.99
    assert_describes(database_url, frame)
    query(database_url, "UPDATE customers SET plan = 'new' WHERE plan = 'plus' AND id % 3 = 0")
    query(database_url, "DELETE FROM customers WHERE id % 10 = 0")
    later = db.run("t")
    frame.loc[(frame.plan == "plus") & (frame.id % 3 == 0), "plan"] = "new"
    assert later.cluster_ids.tolist() == run.cluster_ids.tolist()
    assert_describes(database_url, frame[frame.id % 10 != 0])
    assert db.tree("t").forget(keys=[1, 2]) == 2
    assert db.run("t").ingested.added == 2
    assert not db.run("t", table="customers", **MIXED).is_new


def test_a_coarse_keyed_tree_stays_the_sum_of_its_rows_as_its_encoding_changes(db):
    frame = customers(1500)[0].sort_values("spend")
    frame["code"] = np.arange(1500) % 100
    frame.loc[frame.index[1200:], "code"] = 99
    options = {"key": "id", "as_category": "code", "max_entries": 60}
    for start in range(0, 1500, 300):
        db.ingest("t", frame[start : start + 300], **options)
        assert db.tree("t").check() == []
    assert totals(db.tree("t"))["shares"]["code"]["99"] == pytest.approx(312 / 1500, abs=0.01)


def test_a_run_labels_by_its_own_encoding_after_the_tree_has_met_new_values(db):
    frame, _ = customers(600)
    db.run("t", frame, k=6, **MIXED)
    tree, fresh = db.tree("t"), customers(300, 1)[0].assign(plan="unseen")
    before = tree.predict(fresh)
    tree.insert(fresh)
    assert tree.predict(fresh).tolist() == before.tolist()
    assert tree.maintain(recluster_change=9).fit_drift > 1
    assert "plan = &lt;b&gt;" in tree.report()


@pytest.mark.parametrize("key", [None, "id"])
def test_trees_with_other_values_and_column_orders_merge(db, key):
    first, second = customers(400)[0], customers(500, 1, 1000)[0].replace("plus", "gold")
    db.ingest("a", first, key=key, mixed=True)
    db.ingest("b", second[second.columns[::-1]], key=key, mixed=True)
    db.merge("t", db.tree("a"), db.tree("b"))
    both, total = pd.concat([first, second]), totals(db.tree("t"))
    assert total["n_outliers"] == 0
    assert total["shares"]["plan"] == pytest.approx(
        both.plan.value_counts(normalize=True).to_dict()
    )
    assert total["center"][1] == pytest.approx(both.spend.mean())
    db.ingest("c", first.assign(plan=1.5), key=key, mixed=True)
    with pytest.raises(birchdb.InvalidValueError, match="'plan'"):
        db.merge("t", db.tree("c"))


@pytest.mark.parametrize("max_entries", [5000, 50])
def test_rows_are_forgotten_by_value(lite, max_entries):
    frame = customers(1200)[0].sort_values("spend")
    for part in (frame[:600], frame[600:]):
        lite.ingest("t", part, mixed=True, max_entries=max_entries)
    assert lite.tree("t").forget(frame[:600]) == 600
    total = totals(lite.tree("t"))
    assert total["shares"]["churn"]["yes"] == pytest.approx((frame[600:].churn == "yes").mean())


def test_partitions_that_meet_other_values_add_up(lite):
    dd = pytest.importorskip("dask.dataframe")
    frame, groups = customers(1200)
    parts = dd.from_pandas(frame.sort_values("plan").reset_index(drop=True), npartitions=4)
    assert lite.run("t", parts, k=6, **MIXED).labelled.labelled == 1200
    assert adjusted_rand_score(groups, lite.tree("t").predict(frame)) > 0.99
    shares = totals(lite.tree("t"))["shares"]["plan"]
    assert shares == pytest.approx(frame.plan.value_counts(normalize=True).to_dict())


@pytest.mark.parametrize("method", ["kmeans", "ward"])
def test_passes_and_cuts_keep_the_profiles(db, database_url, method):
    frame, _ = customers(500)
    passes = {"passes": 1} if method == "kmeans" else {}
    db.run("t", frame, key="id", k=6, method=method, **passes, **MIXED)
    if method == "ward":
        db.tree("t").cut(3)
        db.tree("t").label()
    assert_describes(database_url, frame)


@pytest.mark.parametrize(("seed", "max_entries"), [(0, 5000), (1, 400)])
def test_the_answer_does_not_depend_on_how_the_rows_arrived(lite, seed, max_entries):
    frame = customers(2500, seed)[0].drop(columns="churn")
    by_spend = frame.sort_values("spend", ascending=bool(seed))
    feeds = {
        "at once": [frame],
        "one row first": [frame[:1], frame[1:]],
        "sorted": [by_spend[start : start + 500] for start in range(0, 2500, 500)],
        "small runs": [frame[start : start + 50] for start in range(0, 2500, 50)],
    }
    errors = []
    for name, parts in feeds.items():
        tree = lite.create_tree(name, max_entries=max_entries, mixed=True)
        for part in parts:
            tree.insert(part)
            run = tree.cluster(min(len(part), 6))
        errors.append(run.squared_error)
    assert max(errors) < 1.03 * min(errors)


def test_dates_booleans_and_codes_from_a_file(db, database_url, tmp_path):
    days = np.r_[np.arange(30), 300 + np.arange(30)]
    frame = pd.DataFrame(
        {
            "joined": pd.Timestamp("2025-01-01") + pd.to_timedelta(days, "D"),
            "active": days < 100,
            "zip": 10_000 + 5 * (days > 100),
            "score": np.where(days % 2, days, np.nan),
        }
    )
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    db.run("t", path, columns="joined,active", as_category="zip", profile="score", k=2)
    fields = "joined_mean, joined_std, active_mode, zip_mode, score_mean"
    first = query(database_url, f"SELECT {fields} FROM t_clusters ORDER BY 1")[0]
    assert pd.to_datetime(first[0], utc=True) == pd.Timestamp("2025-01-15 12:00Z")
    assert first[1:] == (pytest.approx(np.arange(30).std()), "true", "10000", pytest.approx(15))
    assert db.tree("t").predict(frame).tolist() == db.tree("t").predict(path).tolist()


def test_a_weight_decides_which_column_divides_the_rows(lite):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(8 * random.integers(0, 2, (400, 2))), columns=["a", "b"])
    for name in "ab":
        lite.run(name, frame, feature_weights={name: 3}, k=2)
        assert adjusted_rand_score(frame[name] > 4, lite.tree(name).predict(frame)) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"log": "plan", "mixed": True}, "--log names 'plan'"),
        ({"feature_weights": "plan=2"}, "add it to --columns"),
        ({"feature_weights": "age=-1"}, "feature_weights must be"),
        ({"columns": "age", "profile": "age"}, "none is compared"),
        ({"geo": "age"}, "geo must be"),
        ({"geo": "spend,age"}, "a latitude within"),
        ({"columns": "age,name"}, "nearly every value differs"),
        ({"mixed": True, "categorical": True}, "mixed is for numeric trees"),
    ],
)
def test_what_cannot_be_meant_is_refused(lite, options, words):
    frame = customers(200)[0].assign(name=lambda rows: "n" + rows.id.astype(str))
    with pytest.raises(birchdb.BirchDBError, match=words):
        lite.ingest("t", frame, **options)
    assert lite.trees() == []


@pytest.mark.parametrize(
    "options",
    [{"mixed": True}, {"log": "age"}, {"profile": "churn"}, {"feature_weights": "age=2"}],
)
def test_later_options_may_not_contradict_the_features(lite, options):
    frame, _ = customers(50)
    lite.ingest("t", frame)
    with pytest.raises(birchdb.InvalidValueError, match=next(iter(options))):
        lite.ingest("t", frame, **options)


def test_the_terminal_names_the_flag_and_shows_the_telling_columns(cli, tmp_path):
    frame, _ = customers(600)
    noise = np.random.default_rng(0).random((600, 7)) < 0.02
    pd.DataFrame(1 * noise).add_prefix("z").join(frame).to_csv(tmp_path / "c.csv", index=False)
    run = "run", tmp_path / "t.db"
    assert "--mixed" in cli(*run, "plain", tmp_path / "c.csv", "-k", 2).out
    out = cli(*run, "t", tmp_path / "c.csv", "--mixed", "--profile", "churn", "-k", 6).out
    assert "Profile: churn" in out and "Logs:    spend" in out
    header = next(line for line in out.splitlines() if line.startswith("cluster")).split()
    assert {"age", "region", "plan"} <= set(header)
    assert "north 100%" in out


def test_telco_needs_no_other_option(cli, database_url, shared_data):
    path = shared_data / "tables" / "telco_churn.csv.gz"
    options = "--mixed", "--profile", "Churn", "-k", 5, "--max-entries", 8000
    assert cli("run", database_url, "t", path, *options).code == 0
    frame = pd.read_csv(path, na_values=" ")
    labels = dict(query(database_url, "SELECT row_number - 1, cluster_id FROM t_labels"))
    groups = frame.groupby(pd.Series(labels))
    assert scalar(database_url, "SELECT sum(n_outliers) FROM t_clusters") == 0
    means = query(database_url, "SELECT totalcharges_mean FROM t_clusters ORDER BY cluster_id")
    np.testing.assert_allclose(np.ravel(means), groups.TotalCharges.mean())
    churn = "SELECT share FROM t_categories WHERE column_name = 'Churn' AND value = 'Yes'"
    shares = query(database_url, f"{churn} ORDER BY cluster_id")
    np.testing.assert_allclose(np.ravel(shares), groups.Churn.agg(lambda c: (c == "Yes").mean()))


def test_long_tailed_money_gives_even_segments(db, shared_data):
    path = shared_data / "tables" / "credit_card_customers.csv.gz"
    run = db.run("t", path, columns="BALANCE,PURCHASES,CASH_ADVANCE,PAYMENTS", k=5)
    assert 0.05 < run.sizes.min() / run.n < run.sizes.max() / run.n < 0.4
