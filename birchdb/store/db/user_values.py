"""The SQL that fetches any value of a user's table whole, whatever its type."""

from collections.abc import Callable, Sequence
from typing import Any

from birchdb.store.db.transaction import Transaction, quote
from birchdb.store.db.user_tables import TableColumn

TIME_TYPES = ("date", "timestamp", "timestamptz")
_NATIVE_TYPES = ("int2", "int4", "int8", "float8", "bool", "bytea")


def verbatim(tx: Transaction, column: TableColumn) -> str:
    """What this gives goes through `restorer`."""
    value = f"s.{quote(column.name)}"
    if not tx.is_postgres:
        # Text comes as bytes, since it need not be valid, and so a blob comes as text.
        return f"""CASE typeof({value}) WHEN 'text' THEN CAST({value} AS BLOB)
            WHEN 'blob' THEN hex({value}) ELSE {value} END"""
    if not column.is_readable:
        return "NULL::text"
    value += "::numeric" * (column.type_name == "money")
    return value if column.type_name in _NATIVE_TYPES else f"{value}::text"


def restorer(tx: Transaction) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if tx.is_postgres:
        return lambda values: values
    encoding = tx.scalar("PRAGMA encoding")

    def restored(value: Any) -> Any:
        if type(value) is bytes:
            return value.decode(encoding, "replace")
        return bytes.fromhex(value) if type(value) is str else value

    return lambda values: (
        list(map(restored, values)) if {bytes, str} & set(map(type, values)) else values
    )


def seconds(column: TableColumn) -> str:
    """Since 1970, for one of PostgreSQL's TIME_TYPES."""
    return f"extract(epoch FROM s.{quote(column.name)})::float8"
