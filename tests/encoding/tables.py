"""A table whose six groups show only in its numbers and categories together."""

import numpy as np
import pandas as pd

from tests.sql import execute_many, query


def customers(count, seed=0, first_id=1):
    random = np.random.default_rng(seed)
    half, third = random.integers(0, 2, count), random.integers(0, 3, count)
    frame = pd.DataFrame(
        {
            "id": first_id + np.arange(count),
            "age": random.normal(30 + 30 * half, 3).round(3),
            "spend": random.lognormal(3 + 1.5 * half, 1.2).round(4),
            "region": np.array(["north", "south", None])[third],
            "plan": np.array(["it's", "<b>", "plus"])[third],
            "churn": random.choice(["no", "yes"], count),
        }
    )
    return frame, 3 * half + third


def fill(url, frame):
    columns = "age double precision, spend double precision, region text, plan text, churn text"
    query(url, f"CREATE TABLE IF NOT EXISTS customers (id integer PRIMARY KEY, {columns})")
    rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    execute_many(url, "INSERT INTO customers VALUES (?, ?, ?, ?, ?, ?)", rows)


def assert_describes(url, frame, name="t"):
    """The clusters' figures in SQL are pandas', for the rows that carry their labels."""
    rows = frame.set_index("id")
    labels = query(url, f"SELECT id, cluster_id FROM {name}_labels")
    assert len(labels) == len(rows)
    rows = rows.assign(cluster=pd.Series(dict(labels)))
    fields = "cluster_id, n, n_outliers, spend_mean, spend_std, plan_mode, plan_share"
    for cluster, n, outliers, *figures in query(url, f"SELECT {fields} FROM {name}_clusters"):
        own = rows[rows.cluster == cluster]
        assert (n, outliers) == (len(own), 0)
        np.testing.assert_allclose(figures[:2], [own.spend.mean(), own.spend.std(ddof=0)])
        assert figures[2] == own.plan.mode()[0]
        np.testing.assert_allclose(figures[3], (own.plan == figures[2]).mean())
        for column in ("region", "churn"):
            where = f"cluster_id = {cluster} AND column_name = '{column}'"
            shares = dict(query(url, f"SELECT value, share FROM {name}_categories WHERE {where}"))
            truth = own[column].fillna("").value_counts(normalize=True)
            assert {value or "" for value in shares} == set(truth.index)
            np.testing.assert_allclose([shares[value or None] for value in truth.index], truth)
