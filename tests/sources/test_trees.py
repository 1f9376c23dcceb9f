"""What the readers' options and spellings mean for a tree, on both databases."""

import pandas as pd
import polars as pl
import pytest

import birchdb
from birchdb.errors import SourceError
from tests.sources.reading import create_table, saved

ROWS = [(n, n % 7 + 0.5, -999 if n % 20 == 0 else n % 3) for n in range(100)]
FRAME = pd.DataFrame(ROWS, columns=["id", "a", "b"])


def test_na_is_kept_for_every_later_source(db, database_url, tmp_path, cli):
    FRAME.replace({-999: "-"}).to_csv(tmp_path / "a.csv", index=False)
    assert cli("ingest", database_url, "k", tmp_path / "a.csv", "--na", "-999,-").code == 0
    tree = db.tree("k")
    create_table(database_url, "id int, a float8, b int", [(n + 100, a, b) for n, a, b in ROWS])
    later = [tree.ingest(table="t"), tree.ingest(FRAME.assign(id=FRAME.id + 200))]
    assert [(report.added, report.skipped) for report in later] == [(95, 5)] * 2


def test_na_applies_to_a_keyed_table_and_can_be_withdrawn(db, database_url):
    create_table(database_url, "id int PRIMARY KEY, a float8, b int", ROWS)
    tree = db.create_tree("k")
    assert tree.ingest(table="t", na=[-999]).added == 95
    assert (tree.ingest().added, tree.ingest(na="").added) == (0, 5)


def test_na_applies_to_frames_that_are_inserted_or_partitioned(tmp_path):
    dask = pytest.importorskip("dask.dataframe")
    with birchdb.connect(str(tmp_path / "a.db")) as db:
        tree = db.create_tree("k")
        assert tree.ingest(dask.from_pandas(FRAME, 2), na="-999").added == 95


def test_postgres_money_and_enums(postgres_url):
    import psycopg

    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute(
            """CREATE TYPE tier AS ENUM ('gold', 'tin');
            CREATE TABLE t (id int PRIMARY KEY, paid money, tier tier);
            INSERT INTO t SELECT n, n * 1000.25, 'tin' FROM generate_series(1, 3) n"""
        )
        with birchdb.connect(postgres_url) as db:
            report = db.create_tree("k").ingest(table="t")
            assert (report.columns, report.skipped_columns["tier"]) == (["paid"], "text")
            connection.execute("UPDATE t SET paid = 1000.25 * 6 WHERE id = 3")
            assert db.tree("k").ingest().updated == 1
            db.tree("k").cluster(k=1)
        (mean,) = connection.execute("SELECT paid_mean FROM k_clusters").fetchone()
        assert mean == pytest.approx(3000.75)


def test_a_folder_of_parquet_files_is_one_source(db, tmp_path):
    for region, value in (("south", 2), ("north", 1)):
        (tmp_path / "p" / f"region={region}").mkdir(parents=True)
        pl.DataFrame({"v": [value]}).write_parquet(
            tmp_path / "p" / f"region={region}" / "0.parquet"
        )
    saved(tmp_path / "p", "", "_SUCCESS")
    report = db.create_tree("k").ingest(tmp_path / "p")
    assert (report.added, report.skipped_columns) == (2, {"region": "partition column"})
    pl.DataFrame({"w": [3]}).write_parquet(tmp_path / "p" / "region=south" / "1.parquet")
    with pytest.raises(SourceError, match="no column 'v'"):
        db.tree("k").ingest()
