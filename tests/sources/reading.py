import sqlite3
from contextlib import closing, contextmanager

import numpy as np
import openpyxl

from birchdb.sources.columns import choose_columns
from birchdb.sources.interface import Selection
from birchdb.sources.open import ReadOptions, open_source
from birchdb.sources.table import TableSource
from birchdb.store.db.connection import Store


def saved(folder, content, name="data.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def workbook(folder, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(folder / "no suffix")
    return folder / "no suffix"


def create_table(url, types, rows):
    """As the table t."""
    if "://" in url:
        import psycopg

        connection, mark = psycopg.connect(url), "%s"
    else:
        connection, mark = sqlite3.connect(url), "?"
    with closing(connection):
        connection.execute(f"CREATE TABLE t ({types})")
        marks = ", ".join([mark] * len(rows[0]))
        connection.cursor().executemany(f"INSERT INTO t VALUES ({marks})", rows)
        connection.commit()


@contextmanager
def table_source(url, types=None, rows=(), **options):
    if types:
        create_table(url, types, rows)
    with closing(Store(url, 5)) as store, store.read() as tx:
        yield TableSource(tx, "t", url, baskets=False, **options)


def read(source, include=None, **options):
    """The chosen features' names, and their rows with None where a value is missing."""
    source = open_source(source, ReadOptions(**options))
    names = [column.name for column in choose_columns(source.columns(), include=include).used]
    batches = list(source.batches(Selection(tuple(names))))
    assert all(b.values.flags.c_contiguous and b.values.dtype == np.float64 for b in batches)
    rows = [row for batch in batches for row in batch.values.tolist()]
    return names, [[None if value != value else value for value in row] for row in rows]


def read_text(source, names=None, **options):
    source = open_source(source, ReadOptions(**options))
    names = names or [column.name for column in source.columns() if not column.role]
    batches = source.batches(Selection(tuple(names), categorical=True))
    return names, [row for batch in batches for row in batch.values.tolist()]


def read_keys(source, key):
    batches = open_source(source).batches(Selection(keys=(key,)))
    return np.concatenate([batch.keys[0] for batch in batches])


def kinds(source):
    return {column.name: column.kind for column in open_source(source).columns()}
