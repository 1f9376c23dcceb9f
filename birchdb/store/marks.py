"""How far each append source has been read, and the contents by which it is recognised."""

from collections.abc import Container
from dataclasses import asdict, dataclass, fields
from itertools import count
from typing import Any

from sqlalchemy import Table, delete, insert, select, update

from birchdb.store.db.transaction import Transaction
from birchdb.store.schema import tables

# A keyed tree's rows are one source. Its mark is read through `rows_stamp` and `synced_file`.
KEYED_ROWS = "keyed rows"


@dataclass(frozen=True)
class Mark:
    source: str  # The name that its labels carry.
    path: str | None = None  # Where it was last read.
    rows_done: int = 0
    cursor: dict[str, Any] | None = None
    opening: str | None = None  # The digest of its first few different rows.


@dataclass(frozen=True)
class Content:
    """An edition of a source that format 0001 counted. Each begins with the one before."""

    source: str
    edition: int
    n_rows: int
    rows_digest: str
    is_distinctive: bool  # Too varied for another source to begin the same way by chance.
    n_bytes: int | None = None
    bytes_digest: str | None = None
    open_end: dict[str, Any] | None = None  # The last row, if its line had no end yet.
    column_order: list[int] | None = None  # Of the features in the digests, if a merge changed it.


def _read(tx: Transaction, table: Table, kind: Any, tree_id: int, *conditions: Any) -> list[Any]:
    columns = [table.c[each.name] for each in fields(kind)]
    query = select(*columns).where(table.c.tree_id == tree_id, *conditions)
    return [kind(*row) for row in tx.execute(query.order_by(*table.primary_key))]


def all_marks(tx: Transaction, tree_id: int) -> list[Mark]:
    return _read(tx, tables.marks, Mark, tree_id)


def find_mark(tx: Transaction, tree_id: int, source: str) -> Mark:
    found = _read(tx, tables.marks, Mark, tree_id, tables.marks.c.source == source)
    return found[0] if found else Mark(source)


def rows_stamp(tx: Transaction, tree_id: int) -> int:
    """How many commits have changed a keyed tree's rows."""
    return find_mark(tx, tree_id, KEYED_ROWS).rows_done


def synced_file(tx: Transaction, tree_id: int) -> str | None:
    """The digest of a file that would change none of them, if one is known."""
    return find_mark(tx, tree_id, KEYED_ROWS).path


def save_stamp(tx: Transaction, tree_id: int, stamp: int, file_digest: str | None = None) -> None:
    save_mark(tx, tree_id, Mark(KEYED_ROWS, file_digest, stamp))


def table_mark(tx: Transaction, tree_id: int, name: str) -> Mark | None:
    """The mark of the table last read under this name, or else the one that has it."""
    namesakes = (mark for mark in all_marks(tx, tree_id) if name in (mark.path, mark.source))
    return max(namesakes, key=lambda mark: mark.path == name, default=None)


def free_name(name: str, taken: Container[str]) -> str:
    names = (name if number == 1 else f"{name} ({number})" for number in count(1))
    return next(each for each in names if each not in taken)


def save_mark(tx: Transaction, tree_id: int, mark: Mark) -> None:
    tx.sql("DELETE FROM birchdb_marks WHERE tree_id = ? AND source = ?", [tree_id, mark.source])
    tx.execute(insert(tables.marks).values(tree_id=tree_id, **asdict(mark)))


def rename_mark(tx: Transaction, tree_id: int, source: str, name: str) -> None:
    for table in (tables.marks, tables.bands, tables.contents):
        tx.execute(update(table).filter_by(tree_id=tree_id, source=source).values(source=name))


def all_contents(tx: Transaction, tree_id: int) -> list[Content]:
    return _read(tx, tables.contents, Content, tree_id)


def delete_mark(tx: Transaction, tree_id: int, source: str) -> None:
    for table in (tables.marks, tables.contents):
        tx.execute(delete(table).filter_by(tree_id=tree_id, source=source))


def save_content(tx: Transaction, tree_id: int, content: Content) -> None:
    key = {"tree_id": tree_id, "source": content.source, "edition": content.edition}
    tx.execute(delete(tables.contents).filter_by(**key))
    tx.execute(insert(tables.contents).values(tree_id=tree_id, **asdict(content)))
