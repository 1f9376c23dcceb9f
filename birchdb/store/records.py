"""What a tree has counted of sources without a key, and where it last read each file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any

from sqlalchemy import Table, delete, insert, select

from birchdb.store.db.transaction import Transaction
from birchdb.store.schema import tables

if TYPE_CHECKING:
    from birchdb.arrays import Ints

_NAMES_AT_ONCE = 500


@dataclass(frozen=True)
class LedgerHead:
    version: int = 0  # Rises with every commit that changes the records.
    next_tag: int = 1
    runs: list[list[int]] = field(default_factory=list)  # Of the index: number, bits and size.
    signatures: list[str] = field(default_factory=list)  # Every one that a source has had.
    wholes: list[int] = field(default_factory=list)  # Tallies of the last jobs on coarse rows.
    # By signature, which of a print's hashes is indexed as its row's handle, and whether
    # whole records come again.
    handles: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Counted:
    """A source's rows as they were counted. Each record belongs to the last source that had it."""

    number: int
    tag: int  # Its records' key, which changes whenever they do other than by growing.
    name: str | None  # What labels call it; None once a later edition has taken the name.
    signature: str  # Of the names of its columns.
    chance: float  # That two unrelated rows of it are equal.
    n_rows: int = 0
    n_kept: int = 0  # Those that no later source has taken over,
    n_forgotten: int = 0  # and of them, those that have left the tree.
    tally: int = 0  # A digest of the rows in any order.
    open_end: dict[str, Any] | None = None  # The last row, if its line had no end yet.
    traits: dict[str, Any] | None = None  # What it says as a whole; older sources have none.

    @property
    def position(self) -> dict[str, Any]:
        return {"tag": self.tag, "rows": self.n_rows}


@dataclass(frozen=True)
class Place:
    """A file or table as it was last read. A file's digest is there once all of it is counted."""

    path: str
    number: int | None = None  # The source whose first rows it holds.
    n_rows: int = 0
    n_bytes: int | None = None
    digest: str | None = None
    status: str | None = None  # Its size, times and inode, if it had come to rest.
    address: dict[str, Any] | None = None


class RecordStore:
    def __init__(self, tx: Transaction, tree_id: int) -> None:
        self._tx = tx
        self._tree_id = tree_id

    def head(self) -> LedgerHead:
        return next(iter(self._select(tables.ledgers, LedgerHead)), LedgerHead())

    def version(self) -> int:
        query = "SELECT version FROM birchdb_ledgers WHERE tree_id = ?"
        return int(self._tx.scalar(query, [self._tree_id]) or 0)

    def sources(self, column: str = "", values: Sequence[Any] = ()) -> list[Counted]:
        """Those with one of these values in a column, or all."""
        return self._among(tables.sources, Counted, column, values)

    def places(self, column: str = "", values: Sequence[Any] = ()) -> list[Place]:
        return self._among(tables.places, Place, column, values)

    def standing(self, paths: Sequence[str]) -> dict[str, tuple[Any, ...]]:
        """For these files, if not more: the status and rows, and those of each one's source."""
        query = """SELECT p.path, p.status, p.n_rows,
                s.name, s.tag, s.n_rows, s.number, s.n_forgotten
            FROM birchdb_places p
            LEFT JOIN birchdb_sources s ON s.tree_id = p.tree_id AND s.number = p.number
            WHERE p.tree_id = ?"""
        few = paths if len(paths) <= _NAMES_AT_ONCE else []
        query += f" AND p.path IN ({', '.join('?' * len(few))})" * bool(few)
        return {row[0]: row[1:] for row in self._tx.sql(query, [self._tree_id, *few]).fetchall()}

    def tags(self) -> list[int]:
        query = "SELECT tag FROM birchdb_sources WHERE tree_id = ?"
        return [row[0] for row in self._tx.sql(query, [self._tree_id])]

    def piece_ends(self, tag: int, after: int) -> list[int]:
        query = """SELECT last_row FROM birchdb_records
            WHERE tree_id = ? AND tag = ? AND last_row > ? ORDER BY last_row"""
        return [row[0] for row in self._tx.sql(query, [self._tree_id, tag, after])]

    def pieces(self, tag: int, first: int, last: int) -> list[tuple[Any, ...]]:
        """Those that end in this range: each one's last row, width, prints and row numbers."""
        query = """SELECT last_row, width, prints, numbers FROM birchdb_records
            WHERE tree_id = ? AND tag = ? AND last_row BETWEEN ? AND ? ORDER BY last_row"""
        return list(self._tx.sql(query, [self._tree_id, tag, first, last]).fetchall())

    def add_pieces(self, pieces: Iterable[tuple[int, int, int, bytes, bytes]]) -> None:
        """Each one's tag, last row, width, prints and row numbers."""
        from birchdb.store.db import bulk

        names = tables.records.columns.keys()
        rows = ([[cell] for cell in (self._tree_id, *piece)] for piece in pieces)
        chunks = (dict(zip(names, row, strict=True)) for row in rows)
        bulk.insert_chunks(self._tx, tables.records, chunks)

    def delete_pieces(self, tag: int) -> None:
        self._tx.execute(delete(tables.records).filter_by(tree_id=self._tree_id, tag=tag))

    def blocks(self, keys: Ints) -> Iterator[bytes]:
        """Of the index, in any order."""
        from birchdb.store.db import bulk

        table = tables.record_index
        wanted, parameters = bulk.in_tree_among(self._tx, table, self._tree_id, "block", keys)
        query = f"SELECT words FROM {table.name} WHERE {wanted}"
        return (row[0] for row in self._tx.sql(query, parameters).fetchall())

    def add_blocks(self, keys: Ints, words: list[bytes]) -> None:
        from birchdb.store.db import bulk

        columns = {"tree_id": self._tree_id, "block": keys, "words": words}
        bulk.insert_rows(self._tx, tables.record_index, columns)

    def delete_blocks(self, first: int, last: int) -> None:
        statement = "DELETE FROM birchdb_record_index WHERE tree_id = ? AND block BETWEEN ? AND ?"
        self._tx.sql(statement, [self._tree_id, first, last])

    def save_head(self, head: LedgerHead) -> None:
        self._tx.execute(delete(tables.ledgers).filter_by(tree_id=self._tree_id))
        self._insert(tables.ledgers, [head])

    def save_sources(self, by_number: Mapping[int, Counted | None]) -> None:
        self._replace(tables.sources, "number", by_number)

    def save_places(self, places: Iterable[Place]) -> None:
        self._replace(tables.places, "path", {place.path: place for place in places})

    def _replace(self, table: Table, key: str, rows: Mapping[Any, Any]) -> None:
        for some in _slices(list(rows)):
            of_tree = delete(table).filter_by(tree_id=self._tree_id)
            self._tx.execute(of_tree.where(table.c[key].in_(some)))
        self._insert(table, filter(None, rows.values()))

    def _insert(self, table: Table, rows: Iterable[Any]) -> None:
        if values := [{"tree_id": self._tree_id, **asdict(row)} for row in rows]:
            self._tx.execute(insert(table), values)

    def _among(self, table: Table, kind: Any, column: str, values: Sequence[Any]) -> list[Any]:
        if not column:
            return self._select(table, kind)
        conditions = (table.c[column].in_(some) for some in _slices(values))
        return [row for each in conditions for row in self._select(table, kind, each)]

    def _select(self, table: Table, kind: Any, *conditions: Any) -> list[Any]:
        query = select(*(table.c[each.name] for each in fields(kind)))
        query = query.where(table.c.tree_id == self._tree_id, *conditions)
        return [kind(*row) for row in self._tx.execute(query)]


def _slices(values: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (values[at : at + _NAMES_AT_ONCE] for at in range(0, len(values), _NAMES_AT_ONCE))
