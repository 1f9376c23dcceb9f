import numpy as np

from birchdb.sources.columns import choose_columns
from birchdb.sources.interface import Selection
from birchdb.sources.open import ReadOptions, open_source


def saved(folder, content, name="data.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(source, include=None, **options):
    """The chosen features' names, and their rows with None where a value is missing."""
    source = open_source(source, ReadOptions(**options))
    names = [column.name for column in choose_columns(source.columns(), include=include).used]
    batches = list(source.batches(Selection(tuple(names))))
    assert all(b.values.flags.c_contiguous and b.values.dtype == np.float64 for b in batches)
    rows = [row for batch in batches for row in batch.values.tolist()]
    return names, [[None if value != value else value for value in row] for row in rows]


def read_text(source, **options):
    source = open_source(source, ReadOptions(**options))
    names = [column.name for column in source.columns() if not column.role]
    batches = source.batches(Selection(tuple(names), categorical=True))
    return names, [row for batch in batches for row in batch.values.tolist()]


def read_keys(source, key):
    batches = open_source(source).batches(Selection(keys=(key,)))
    return np.concatenate([batch.keys[0] for batch in batches])


def kinds(source):
    return {column.name: column.kind for column in open_source(source).columns()}
