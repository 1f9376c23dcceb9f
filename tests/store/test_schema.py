import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import BigInteger, Column, MetaData, Table

from birchdb.errors import StorageError
from birchdb.store import migrate
from birchdb.store.db import bulk
from birchdb.store.db.connection import Store
from birchdb.store.schema import version
from birchdb.store.schema.page_tables import VECTOR
from birchdb.store.schema.tables import metadata


@pytest.fixture
def store(database_url):
    store = Store(database_url)
    migrate.upgrade(store)
    yield store
    store.close()


def test_migrations_equal_the_declared_schema(store):
    with store.read() as tx:
        options = {"version_table": version.TABLE}
        context = MigrationContext.configure(tx.connection, opts=options)
        assert compare_metadata(context, metadata) == []
    assert migrate.stored_revision(store) == version.REVISIONS[-1]


def test_a_newer_format_is_refused(store):
    with store.write() as tx:
        tx.sql("UPDATE birchdb_version SET version_num = '9999'")
    with pytest.raises(StorageError, match="newer birchdb"):
        migrate.upgrade(store)


@pytest.mark.parametrize("width", [1, 3, 65])
def test_vectors_come_back_bit_for_bit(store, width):
    table = Table("vectors", MetaData(), Column("id", BigInteger), Column("v", VECTOR))
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(1500, width)) * 10.0 ** rng.integers(-200, 200, (1500, 1))
    with store.write() as tx:
        table.create(tx.connection)
        bulk.insert_rows(tx, table, {"id": np.arange(1500), "v": bulk.encode_vectors(tx, matrix)})
    with store.read() as tx:
        query = f"SELECT {bulk.select_vector(tx, 'v')} FROM vectors WHERE id >= ? ORDER BY id"
        values = [row[0] for chunk in tx.stream(query, [0], 700) for row in chunk]
        assert bulk.decode_vectors(tx, values, width).tobytes() == matrix.tobytes()
