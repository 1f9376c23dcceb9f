"""A program's own conversions and birchdb's leave each other alone."""

import sqlite3

import numpy as np
from sqlalchemy import create_engine, make_url

import birchdb


def test_wide_vectors_bypass_an_adapter_for_arrays(tmp_path, monkeypatch):
    monkeypatch.setitem(sqlite3.adapters, (np.ndarray, sqlite3.PrepareProtocol), np.array_repr)
    rows = np.random.default_rng(0).random((20, 128))
    with birchdb.connect(tmp_path / "a.db") as db:
        db.create_tree("t").insert(rows)
    with birchdb.connect(tmp_path / "a.db") as db:
        assert sorted(db.tree("t").entries().mean.tolist()) == sorted(rows.tolist())


def test_a_borrowed_connection_still_copies_lists_of_doubles(postgres_url):
    engine = create_engine(make_url(postgres_url).set(drivername="postgresql+psycopg"), pool_size=1)
    with birchdb.connect(engine) as db:
        db.create_tree("t").insert(np.eye(2))
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE own (v float8[])")
        cursor = connection.connection.driver_connection.cursor()
        with cursor.copy("COPY own FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types(["float8[]"])
            copy.write_row([[1.0, 2.0]])
        assert connection.exec_driver_sql("SELECT v FROM own").scalar() == [1.0, 2.0]
    engine.dispose()
