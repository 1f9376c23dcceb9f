"""The hashes of the rows that a cursor has passed, in bands."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from birchdb.errors import CorruptionError
from birchdb.store.db.transaction import Transaction
from birchdb.store.layout import Layout
from birchdb.store.rows import Keys, key_arrays

_OF_SOURCE = "birchdb_bands WHERE tree_id = ? AND source = ?"


def band_numbers(tx: Transaction, tree_id: int, source: str) -> set[int]:
    return {row[0] for row in tx.sql(f"SELECT band FROM {_OF_SOURCE}", [tree_id, source])}


def read_band(tx: Transaction, tree_id: int, source: str, band: int) -> Any:
    """Two words for each row."""
    data = tx.scalar(f"SELECT hashes FROM {_OF_SOURCE} AND band = ?", [tree_id, source, band])
    try:
        return np.frombuffer(data, "<u8").reshape(-1, 2)
    except (TypeError, ValueError):
        raise CorruptionError(f"band {band} of {source} in birchdb_bands is unreadable") from None


def save_band(tx: Transaction, tree_id: int, source: str, band: int, hashes: Any) -> None:
    key = [tree_id, source, band]
    tx.sql(f"DELETE FROM {_OF_SOURCE} AND band = ?", key)
    insert = "INSERT INTO birchdb_bands (tree_id, source, band, hashes) VALUES (?, ?, ?, ?)"
    tx.sql(insert, [*key, hashes.astype("<u8").tobytes()])


def labelled_keys(
    tx: Transaction, tree_id: int, layout: Layout, generations: list[int]
) -> Iterator[Keys]:
    query = f"SELECT {', '.join(layout.key_columns)} FROM birchdb_labels_{tree_id}"
    for generation in generations:
        for rows in tx.stream(f"{query} WHERE generation = ?", [generation]):
            yield key_arrays(layout, list(zip(*rows, strict=True)))
