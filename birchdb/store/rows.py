"""The stored rows of a keyed tree: each key's values as last read, and the entry that holds it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import orjson
from sqlalchemy import MetaData, Table

from birchdb.arrays import Floats, Ints
from birchdb.errors import CorruptionError
from birchdb.store import bulk, tree_tables
from birchdb.store.layout import Layout
from birchdb.store.transaction import Transaction
from birchdb.store.value_lists import among, in_slices, listed

NO_ENTRY = -1  # The entry of a row that was skipped.
Keys = list[Any]  # One array a key column.


@dataclass(frozen=True)
class StoredRows:
    keys: Keys
    entry_ids: Ints  # Followed through every rebuild.
    weights: Floats
    values: Any

    def __getitem__(self, rows: Any) -> "StoredRows":
        keys = [key[rows] for key in self.keys]
        return StoredRows(keys, self.entry_ids[rows], self.weights[rows], self.values[rows])


def key_arrays(layout: Layout, columns: Sequence[Sequence[Any]]) -> Keys:
    return [
        np.array(column, np.int64 if key.is_integer else object)
        for key, column in zip(layout.keys, columns, strict=False)
    ]


def cells_from_json(texts: Sequence[Any], width: int) -> Any:
    """Categorical rows as a batch holds them, where a basket is a tuple in one cell."""
    values = np.empty((len(texts), width), object)
    for row, text in enumerate(texts):
        for column, cell in zip(range(width), orjson.loads(text), strict=True):
            values[row, column] = tuple(cell) if isinstance(cell, list) else cell
    return values


class RowStore:
    def __init__(self, tx: Transaction, tree_id: int, layout: Layout) -> None:
        self._tx = tx
        self._tree_id = tree_id
        self._layout = layout
        self.name = f"birchdb_rows_{tree_id}"
        self._keys = ", ".join(f"r.{name}" for name in layout.key_columns)
        values = ", ".join(f"r.{name}" for name in tree_tables.value_columns(layout))
        self._contents = f"coalesce(f.entry_id, r.entry_id), r.weight, {values}"
        self._fields = f"{self._keys}, {self._contents}"
        self._forwarded = f"""{self.name} r
            LEFT JOIN birchdb_forwards f ON f.tree_id = {tree_id} AND f.old_id = r.entry_id"""

    def count(self) -> int:
        return int(self._tx.scalar(f"SELECT count(*) FROM {self.name}"))

    def is_empty(self) -> bool:
        return not self._tx.scalar(f"SELECT 1 FROM {self.name} LIMIT 1")

    def find(self, keys: Keys) -> tuple[Ints, StoredRows]:
        """The rows that have these keys, and each one's position among the keys."""
        order = _key_order(keys)
        relation, parameters = listed(self._tx, [key[order] for key in keys])
        same = " AND ".join(f"r.{name} = w.{name}" for name in self._layout.key_columns)
        query = f"""SELECT w.position, {self._contents} FROM {relation} w
            CROSS JOIN {self._forwarded} WHERE {same}"""
        if self._tx.is_postgres:  # By the index, or each batch of a load may scan all the rows.
            query = f"""SELECT w.position, found.* FROM {relation} w, LATERAL (
                SELECT {self._contents} FROM {self._forwarded} WHERE {same} LIMIT 1) found"""
        found = self._records(self._each(query, parameters), [np.int64])
        found = found[np.argsort(order[found["k0"]])]
        positions = order[found["k0"]]
        return positions, self._stored([key[positions] for key in keys], found)

    def in_entries(self, entry_ids: Ints) -> Iterator[StoredRows]:
        wanted, parameters = among(self._tx, ["entry_id"], [entry_ids])
        query = f"SELECT old_id FROM birchdb_forwards WHERE tree_id = {self._tree_id} AND {wanted}"
        earlier = [row[0] for row in self._tx.sql(query, parameters)]
        every_id = np.concatenate([entry_ids, np.array(earlier, np.int64)])
        return self._scan(*among(self._tx, ["r.entry_id"], [every_id]))

    def stamped_after(self, stamp: int) -> Iterator[StoredRows]:
        return self._scan("r.stamp > ?", [stamp])

    def page(self, after: Sequence[Any] | None, stamp: int, size: int) -> StoredRows:
        """The next rows in key order, of those written after the stamp."""
        if self._tx.is_postgres:  # Short of statistics, it would sort all the rows for each page.
            self._tx.sql("SET LOCAL enable_sort = off")
        past = f"AND ({self._keys}) > ({', '.join('?' * len(after))})" if after else ""
        query = f"""SELECT {self._fields} FROM {self._forwarded}
            WHERE r.stamp > ? {past} ORDER BY {self._keys} LIMIT {size}"""
        return self._decode(self._each(query, [stamp, *(after or ())]))

    def add(
        self, keys: Keys, entry_ids: Ints, stamp: int, weights: Floats | None, values: Any
    ) -> None:
        layout, order = self._layout, _key_order(keys)
        keys, values = [key[order] for key in keys], values[order]
        columns: dict[str, Any] = dict(zip(layout.key_columns, keys, strict=True))
        columns |= {
            "entry_id": entry_ids[order],
            "stamp": stamp,
            "weight": 1 if weights is None else weights[order],
        }
        if layout.has_value_columns:
            columns |= zip(tree_tables.value_columns(layout), values.T, strict=True)
        elif layout.is_numeric:
            columns["packed"] = bulk.encode_blobs(values)
        else:
            columns["packed"] = [orjson.dumps(row) for row in values.tolist()]
        table = tree_tables.rows_table(self._tree_id, layout)
        bulk.insert_chunks(self._tx, table, in_slices(columns))

    def delete(self, keys: Keys) -> None:
        wanted, parameters = among(self._tx, self._layout.key_columns, keys)
        self._tx.sql(f"DELETE FROM {self.name} WHERE {wanted}", parameters)

    def index_by_entry(self) -> None:
        """Built after the first load, which takes a fraction of keeping it up row by row."""
        tx, index = self._tx, f"{self.name}_by_entry"
        if not tx.is_postgres:
            tx.sql(f"CREATE INDEX IF NOT EXISTS {index} ON {self.name} (entry_id)")
        elif not tx.scalar("SELECT to_regclass(?) IS NOT NULL", [index]):
            tx.sql(f"CREATE INDEX {index} ON {self.name} (entry_id)")
            tx.sql(f"ANALYZE {self.name}")

    def settle_forwards(self) -> None:
        """Point rows at the entries that now hold them."""
        forwards = f"FROM birchdb_forwards WHERE tree_id = {self._tree_id}"
        self._tx.sql(
            f"""UPDATE {self.name}
            SET entry_id = (SELECT entry_id {forwards} AND old_id = {self.name}.entry_id)
            WHERE entry_id IN (SELECT old_id {forwards})"""
        )

    def _scan(self, condition: str, parameters: list[Any]) -> Iterator[StoredRows]:
        query = (
            f"SELECT {self._fields} FROM {self._forwarded} WHERE {condition} ORDER BY {self._keys}"
        )
        size = rows_per_page(self._layout)
        return map(self._decode, self._tx.stream(query, parameters, size))

    def _each(self, query: str, parameters: list[Any]) -> Iterator[tuple[Any, ...]]:
        cursor = self._tx.sql(query, parameters)
        return chain.from_iterable(iter(partial(cursor.fetchmany, 200), []))

    def _decode(self, rows: Iterable[tuple[Any, ...]]) -> StoredRows:
        layout = self._layout
        records = self._records(rows, [np.int64 if k.is_integer else object for k in layout.keys])
        return self._stored([records[name].copy() for name in layout.key_columns], records)

    def _records(self, rows: Iterable[tuple[Any, ...]], key_types: list[Any]) -> Any:
        """Each row goes from the driver into the array and is freed, which halves the time."""
        layout = self._layout
        value_type = np.float64 if layout.has_value_columns else object
        fields = [(f"k{position}", kind) for position, kind in enumerate(key_types)]
        fields += [("entry_id", np.int64), ("weight", np.float64)]
        fields += [(name, value_type) for name in tree_tables.value_columns(layout)]
        with self._explained():
            return np.fromiter(rows, np.dtype(fields))

    def _stored(self, keys: Keys, records: Any) -> StoredRows:
        layout = self._layout
        with self._explained():
            if layout.has_value_columns:
                values = np.column_stack([records[n] for n in tree_tables.value_columns(layout)])
            elif layout.is_numeric:
                values = bulk.decode_blobs(records["packed"].tolist(), layout.width)
            else:
                values = cells_from_json(records["packed"], layout.width)
        return StoredRows(keys, records["entry_id"].copy(), records["weight"].copy(), values)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError):
            raise CorruptionError(f"a row of {self.name} is unreadable") from None


def _key_order(keys: Keys) -> Ints:
    """An index is many times quicker to search and to fill in its own order."""
    if keys[0].dtype != object:
        return np.argsort(keys[0], kind="stable")
    texts = keys[0].tolist()
    return np.array(sorted(range(len(texts)), key=texts.__getitem__), np.int64)


def rows_per_page(layout: Layout) -> int:
    return max(min(500_000 // layout.width, 50_000), 100)


class KeySet:
    """All the keys of one source, as SQL, so that comparing them takes no memory here."""

    def __init__(self, tx: Transaction, layout: Layout, query: str) -> None:
        self._tx = tx
        self._layout = layout
        self._query = query
        self._names = ", ".join(layout.key_columns)

    @classmethod
    def staged(cls, tx: Transaction, layout: Layout, batches: Iterable[Keys]) -> "KeySet":
        """Keys from outside, in a temporary table that goes when the read transaction ends."""
        columns = tree_tables.key_columns(layout, primary_key=False)
        table = Table("birchdb_staged_keys", MetaData(), *columns, prefixes=["TEMPORARY"])
        table.create(tx.connection)
        for keys in batches:
            bulk.insert_rows(tx, table, dict(zip(layout.key_columns, keys, strict=True)))
        return cls(tx, layout, f"SELECT * FROM {table.name}")

    def first_repeat(self) -> tuple[Any, ...] | None:
        query = f"""SELECT {self._names} FROM ({self._query}) s
            GROUP BY {self._names} HAVING count(*) > 1 LIMIT 1"""
        return next(iter(self._tx.sql(query).fetchall()), None)

    def absent_from(self, rows: RowStore) -> Iterator[Keys]:
        """The stored keys that the source no longer has."""
        rest = f"EXCEPT SELECT * FROM ({self._query}) s"
        if self._tx.is_postgres:
            same = " AND ".join(f"r.{name} = s.{name}" for name in self._layout.key_columns)
            rest = f"WHERE NOT EXISTS (SELECT 1 FROM ({self._query}) s WHERE {same})"
        query = f"SELECT {self._names} FROM {rows.name} r {rest} ORDER BY {self._names}"
        for chunk in self._tx.stream(query, rows=rows_per_page(self._layout)):
            yield key_arrays(self._layout, list(zip(*chunk, strict=True)))
