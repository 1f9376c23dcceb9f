"""Small seeded data, in the forms that the upkeep tests feed to trees."""

import numpy as np
import pandas as pd

from tests.sql import execute_many, is_postgres, query

CENTRES = np.array([[0, 0], [20, 0], [0, 20]])


def points(count, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(count, 2)) + CENTRES[np.arange(count) % 3]


def frame(count, seed=0, first_id=None):
    rows = pd.DataFrame(points(count, seed), columns=["x", "y"])
    return rows if first_id is None else rows.assign(id=first_id + np.arange(count))


def add_events(url, first_id, count, seed=0):
    """Rows with the same ids are the same in every database."""
    query(url, "CREATE TABLE IF NOT EXISTS events (id bigint PRIMARY KEY, x float8, y float8)")
    values = points(first_id + count, seed)[first_id:].tolist()
    rows = [(first_id + number, *row) for number, row in enumerate(values)]
    execute_many(url, "INSERT INTO events VALUES (?, ?, ?)", rows)


def dump(url):
    """Every row of every table."""
    tables = "SELECT name FROM sqlite_master WHERE type = 'table'"
    if is_postgres(url):
        tables = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    return {
        name: sorted(query(url, f"SELECT * FROM {name}"), key=repr)
        for (name,) in query(url, tables)
    }
