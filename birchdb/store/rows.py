"""The stored rows of a keyed tree: each key's values as last read, and the entry that holds it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import orjson

from birchdb.arrays import Floats, Ints
from birchdb.cf.features import Features
from birchdb.errors import CorruptionError
from birchdb.store.db import bulk, packing
from birchdb.store.db.dialects import dialect
from birchdb.store.db.transaction import Transaction
from birchdb.store.db.value_lists import among, in_slices, listed
from birchdb.store.layout import Layout
from birchdb.store.schema import tree_tables
from birchdb.store.schema.page_tables import current_entry
from birchdb.tree.pages import positions_in

NO_ENTRY = -1  # The entry of a row that was skipped.
IDLE = -2  # That of one that has faded, or is dated past the newest time. It has a label.
OUTSIDE = -3  # That of one outside the window. It has none.
_NO_TIME = -1e200  # So that a range can take in the rows without one.
Keys = list[Any]  # One array a key column.
Rows = Iterable[tuple[Any, ...]]
Weigh = Callable[[Any, Floats], Floats]  # What rows weigh now, from their values and weights.
_MANY_ROWS = 100_000
_DIGESTS_AT_ONCE = 100_000


@dataclass(frozen=True)
class StoredRows:
    keys: Keys
    entry_ids: Ints  # `find` and `in_entries` follow them through every rebuild.
    weights: Floats
    values: Any

    def __getitem__(self, rows: Any) -> "StoredRows":
        keys = [key[rows] for key in self.keys]
        return StoredRows(keys, self.entry_ids[rows], self.weights[rows], self.values[rows])

    def without_outside(self) -> "StoredRows":
        is_inside = self.entry_ids != OUTSIDE
        return self if is_inside.all() else self[is_inside]


def time_bound(seconds: float) -> float:
    """As a parameter, which may not be infinite."""
    return min(max(float(seconds), 2 * _NO_TIME), -_NO_TIME)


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
    def __init__(
        self, tx: Transaction, tree_id: int, layout: Layout, weigh: Weigh = lambda _, given: given
    ) -> None:
        self._weigh = weigh
        self._tx = tx
        self._tree_id = tree_id
        self._layout = layout
        self.name = f"birchdb_rows_{tree_id}"
        self._indexes = {"entry": "entry_id", "stamp": "stamp"}
        self._indexes |= {"time": "time"} if layout.time else {}
        self._keys = ", ".join(f"r.{name}" for name in layout.key_columns)
        self._key_types = [np.int64 if key.is_integer else object for key in layout.keys]

    def count(self) -> int:
        return int(self._tx.scalar(f"SELECT count(*) FROM {self.name}"))

    def find(self, keys: Keys) -> tuple[Ints, StoredRows]:
        """The rows that have these keys, and each one's position among the keys."""
        order = key_order(keys)
        contents = self._contents(current_entry(self._tree_id, "r"))
        query, parameters = self._look_up(contents, [key[order] for key in keys])
        found = self._decode(self._each(query, parameters), [np.int64])
        found = found[np.argsort(order[found.keys[0]])]
        positions = order[found.keys[0]]
        return positions, replace(found, keys=[key[positions] for key in keys])

    def count_among(self, keys: Keys) -> int:
        order = key_order(keys)
        query, parameters = self._look_up("1 AS one", [key[order] for key in keys])
        return int(self._tx.scalar(f"SELECT count(*) FROM ({query}) q", parameters))

    def in_entries(self, entry_ids: Ints, *, are_all: bool = False) -> Iterator[StoredRows]:
        """If these `are_all` the tree's entries, the rows come without keys and in any order."""
        wanted, parameters = bulk.among_ids(self._tx, "entry_id", entry_ids)
        query = f"SELECT old_id, entry_id FROM birchdb_forwards WHERE tree_id = {self._tree_id}"
        with self._explained():
            moves = self._each(f"{query} AND {wanted}", parameters)
            old, new = np.fromiter(chain.from_iterable(moves), np.int64).reshape(-1, 2).T
        stored_ids, first = np.unique(np.concatenate([old, entry_ids]), return_index=True)
        current_ids = np.concatenate([new, entry_ids])[first]
        if are_all:
            chunks = self._stream(f"SELECT {self._contents()} FROM {self.name} r", [], [])
        else:
            chunks = self._scan(*among(self._tx, ["r.entry_id"], [stored_ids]))
        for rows in chunks:
            places, is_wanted = positions_in(stored_ids, rows.entry_ids)
            rows = replace(rows, entry_ids=current_ids[places])
            yield rows if is_wanted.all() else rows[is_wanted]

    def sums(
        self, entry_ids: Ints, points: Callable[[Floats], Floats], *, are_all: bool = False
    ) -> Features:
        """The entries with these ascending ids, added up afresh from the points of their rows."""
        count, width = len(entry_ids), points(np.empty((0, self._layout.width))).shape[1]
        total = Features(np.zeros(count), np.zeros((count, width)), np.zeros((count, width)))
        for rows in self.in_entries(entry_ids, are_all=are_all):
            ids, groups = np.unique(rows.entry_ids, return_inverse=True)
            places = positions_in(entry_ids, ids)[0]
            weights = self._weigh(rows.values, rows.weights)
            added = Features.of_points(points(rows.values), weights).grouped(groups, len(ids))
            both = total[places].plus(added)
            total.n[places], total.mean[places], total.ssd[places] = both.n, both.mean, both.ssd
        return total

    def in_key_order(self) -> Iterator[StoredRows]:
        return self._scan("1 = 1", [])

    def stamped_after(self, stamp: int) -> Iterator[StoredRows]:
        """By the index, which an order by key alone would lose to."""
        dialect(self._tx).avoid("seqscan")
        return self._scan("r.stamp > ?", [stamp], "r.stamp, ")

    def dated(self, after: float, until: float) -> Iterator[StoredRows]:
        """In any order, with the entries that now hold them."""
        self.index_by_entry()
        query = f"""SELECT {self._keys}, {self._contents(current_entry(self._tree_id, "r"))}
            FROM {self.name} r WHERE r.time > ? AND r.time <= ?"""
        return self._stream(query, [time_bound(after), time_bound(until)], self._key_types)

    def count_dated(self, after: float, most: int) -> int:
        query = f"SELECT count(*) FROM (SELECT 1 FROM {self.name} WHERE time > ? LIMIT {most}) r"
        return int(self._tx.scalar(query, [time_bound(after)]))

    def time_range(self, first: float, last: float) -> list[float]:
        """The earliest and the latest time from the one to the other, if there is any."""
        self.index_by_entry()
        query = f"SELECT time FROM {self.name} WHERE time BETWEEN ? AND ? ORDER BY time"
        ends = (
            self._tx.sql(f"{query} {way} LIMIT 1", [float(first), float(last)])
            for way in ("ASC", "DESC")
        )
        return [row[0] for rows in ends for row in rows.fetchall()]

    def times(self) -> Iterator[Floats]:
        query = f"SELECT time FROM {self.name} WHERE time > ?"
        for rows in self._chunks(query, [_NO_TIME], _DIGESTS_AT_ONCE):
            yield self._columns(rows, [np.float64])[0]

    def page(self, after: Sequence[Any] | None, size: int) -> StoredRows:
        """The next rows in key order."""
        dialect(self._tx).avoid("sort")  # Of all the rows, for each page.
        past = f"WHERE ({self._keys}) > ({', '.join('?' * len(after))})" if after else ""
        query = f"""SELECT {self._keys}, {self._contents()} FROM {self.name} r
            {past} ORDER BY {self._keys} LIMIT {size}"""
        return self._decode(self._each(query, list(after or ())), self._key_types)

    def digests(self, *, in_order: bool) -> Iterator[tuple[Keys, Ints]]:
        order = f"ORDER BY {self._keys}" if in_order else ""
        query = f"SELECT {self._keys}, r.digest FROM {self.name} r {order}"
        for rows in self._chunks(query, [], _DIGESTS_AT_ONCE):
            *keys, digests = self._columns(rows, [*self._key_types, np.int64])
            yield keys, digests

    def add(
        self,
        keys: Keys,
        entry_ids: Ints,
        stamp: int,
        digests: Ints,
        weights: Floats | None,
        values: Any,
    ) -> None:
        layout, order = self._layout, key_order(keys)
        keys, values = [key[order] for key in keys], values[order]
        columns: dict[str, Any] = dict(zip(layout.key_columns, keys, strict=True))
        columns |= {
            "entry_id": entry_ids[order],
            "stamp": stamp,
            "digest": np.where(entry_ids == NO_ENTRY, 0, digests)[order],
            "weight": 1 if weights is None else weights[order],
        }
        if layout.time:
            columns["time"] = np.nan_to_num(values[:, layout.time_place], nan=_NO_TIME)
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

    def expect(self, count: int) -> None:
        """Before a load that `index_by_entry` follows."""
        if (
            dialect(self._tx).drops_indexes_freely
            and count >= _MANY_ROWS
            and 5 * count > self.count()
        ):
            for suffix in self._indexes:
                self._tx.sql(f"DROP INDEX IF EXISTS {self.name}_by_{suffix}")

    def index_by_entry(self) -> None:
        """Built after a large load, which takes a fraction of keeping it up row by row."""
        tx, name = self._tx, self.name
        lacking = [
            each for each in self._indexes if dialect(tx).describe(f"{name}_by_{each}") is None
        ]
        for suffix in lacking:
            tx.sql(f"CREATE INDEX {name}_by_{suffix} ON {name} ({self._indexes[suffix]})")
        if lacking:
            dialect(tx).analyze(name)

    def settle_forwards(self) -> None:
        """Point rows at the entries that now hold them."""
        self._tx.sql(
            f"""UPDATE {self.name} SET entry_id = {current_entry(self._tree_id, self.name)}
            WHERE entry_id IN (
                SELECT old_id FROM birchdb_forwards WHERE tree_id = {self._tree_id})"""
        )

    def _look_up(self, fields: str, keys: Keys) -> tuple[str, list[Any]]:
        relation, parameters = listed(self._tx, keys)
        same = " AND ".join(f"r.{name} = w.{name}" for name in self._layout.key_columns)
        parts = {"wanted": relation, "fields": fields, "table": self.name, "same": same}
        return dialect(self._tx).look_up.format(**parts), parameters

    def _contents(self, entry_id: str = "r.entry_id") -> str:
        """The SQL for what `_decode` reads after the keys."""
        values = [f"r.{name}" for name in tree_tables.value_columns(self._layout)]
        if self._layout.has_value_columns:
            return packing.packed(self._tx, [entry_id, "r.weight", *values])
        return f"{packing.packed(self._tx, [entry_id, 'r.weight'])}, {values[0]}"

    def _scan(self, condition: str, parameters: list[Any], first: str = "") -> Iterator[StoredRows]:
        query = f"""SELECT {self._keys}, {self._contents()} FROM {self.name} r
            WHERE {condition} ORDER BY {first}{self._keys}"""
        return self._stream(query, parameters, self._key_types)

    def _stream(
        self, query: str, parameters: list[Any], key_types: list[Any]
    ) -> Iterator[StoredRows]:
        for rows in self._chunks(query, parameters, rows_per_page(self._layout)):
            yield self._decode(rows, key_types)

    def _chunks(self, query: str, parameters: list[Any], size: int) -> Iterator[Rows]:
        """Fetched a few at a time, or the garbage collector would visit them over and over."""
        at_once = min(size, dialect(self._tx).rows_per_fetch)
        rows = chain.from_iterable(self._tx.stream(query, parameters, at_once))
        with self._explained():
            for first in rows:
                yield chain([first], islice(rows, size - 1))

    def _each(self, query: str, parameters: list[Any]) -> Rows:
        with self._explained():
            cursor = self._tx.sql(query, parameters)
        return chain.from_iterable(iter(partial(cursor.fetchmany, 200), []))

    def _columns(self, rows: Rows, types: list[Any]) -> list[Any]:
        """Each row goes from the driver into the array and is freed, which halves the time."""
        with self._explained():
            records = np.fromiter(rows, np.dtype([("", kind) for kind in types]))
        return [records[name].copy() for name in records.dtype.names or ()]

    def _decode(self, rows: Rows, key_types: list[Any]) -> StoredRows:
        layout, n_keys = self._layout, len(key_types)
        columns = self._columns(rows, key_types + [object] * (2 - layout.has_value_columns))
        width = 2 + layout.width * layout.has_value_columns
        with self._explained():
            numbers = packing.unpacked(self._tx, columns[n_keys].tolist(), width)
            if layout.has_value_columns:
                values = np.ascontiguousarray(numbers[:, 2:])
            elif layout.is_numeric:
                values = bulk.decode_blobs(columns[-1].tolist(), layout.width)
            else:
                values = cells_from_json(columns[-1], layout.width)
        entry_ids, weights = numbers[:, 0].astype(np.int64), numbers[:, 1].copy()
        return StoredRows(columns[:n_keys], entry_ids, weights, values)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with packing.only_numbers():
                yield
        except (TypeError, ValueError):
            raise CorruptionError(f"a row of {self.name} is unreadable") from None


def key_order(keys: Keys) -> Ints:
    """An index is many times quicker to search and to fill in its own order."""
    if all(key.dtype != object for key in keys):
        return np.lexsort(keys[::-1])
    order = list(range(len(keys[0])))
    for key in reversed(keys):
        order.sort(key=key.tolist().__getitem__)
    return np.array(order, np.int64)


def rows_per_page(layout: Layout, *, with_vectors: bool = True) -> int:
    """More fit if their texts' vectors are made into points only a part at a time."""
    return max(min(500_000 // (layout.breadth if with_vectors else layout.width), 50_000), 100)


class KeySet:
    """The keys of a table beside the tree, as SQL, so that they are compared where they lie."""

    def __init__(self, tx: Transaction, layout: Layout, query: str) -> None:
        self._tx = tx
        self._layout = layout
        self._query = query
        self._names = ", ".join(layout.key_columns)

    def first_repeat(self) -> tuple[Any, ...] | None:
        query = f"""SELECT {self._names} FROM ({self._query}) s
            GROUP BY {self._names} HAVING count(*) > 1 LIMIT 1"""
        return next(iter(self._tx.sql(query).fetchall()), None)

    def absent_from(self, rows: RowStore) -> Iterator[Keys]:
        """The stored keys that the source no longer has."""
        same = " AND ".join(f"r.{name} = s.{name}" for name in self._layout.key_columns)
        rest = dialect(self._tx).absent.format(query=self._query, same=same)
        query = f"SELECT {self._names} FROM {rows.name} r {rest} ORDER BY {self._names}"
        for chunk in self._tx.stream(query, rows=rows_per_page(self._layout)):
            yield key_arrays(self._layout, list(zip(*chunk, strict=True)))
