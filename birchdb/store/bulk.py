"""Many rows at once, by each driver's fastest path, and vectors in rows."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import orjson
from sqlalchemy import ARRAY, BigInteger, Boolean, Double, Integer, LargeBinary, Table, Text

from birchdb.arrays import Floats, Ints
from birchdb.errors import CorruptionError
from birchdb.limits import MAX_NARROW_FEATURES
from birchdb.store.transaction import Transaction, quote

_VARIABLES_PER_STATEMENT = 2_000  # Past this, preparing the statement costs more than it saves.
_FEW_ROWS = 16
_COPY_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
_COPY_TRAILER = b"\xff\xff"
_FLOAT8_OID = 701
# Subclasses come first. An encoded vector is sent as the bytes that it already is.
_POSTGRES_TYPES = (
    (BigInteger, "int8", ">i8"),
    (Integer, "int4", ">i4"),
    (Double, "float8", ">f8"),
    (Boolean, "bool", "?"),
    (Text, "text", None),
    ((LargeBinary, ARRAY), "bytea", None),
)


def insert_rows(tx: Transaction, table: Table, columns: Mapping[str, Any]) -> None:
    """Insert columns given as arrays or lists. A plain int is the same in every row.

    NaN is stored as NULL on SQLite and as NaN on PostgreSQL.
    """
    count = next(len(values) for values in columns.values() if not isinstance(values, int))
    if count:
        (_copy if tx.is_postgres else _insert_many)(tx, table, columns, count)


def upsert_rows(tx: Transaction, table: Table, columns: Mapping[str, Any]) -> None:
    """Like `insert_rows`, replacing stored rows. The key is a tree id and one array of ids."""
    tree_column, id_column = table.primary_key.columns.keys()
    ids = columns[id_column]
    if tx.is_postgres and len(ids) > _FEW_ROWS:
        condition, parameters = among(tx, id_column, ids)
        statement = f"DELETE FROM {table.name} WHERE {tree_column} = ? AND {condition}"
        tx.sql(statement, (columns[tree_column], *parameters))
        _copy(tx, table, columns, len(ids))
    elif len(ids):
        if tx.is_postgres:  # Only COPY takes a vector in its encoded form.
            columns = {name: _as_arrays(values) for name, values in columns.items()}
        _insert_many(tx, table, columns, len(ids), _on_conflict(table))


def _as_arrays(values: Any) -> Any:
    if not (isinstance(values, list) and isinstance(values[0], bytes)):
        return values
    return np.frombuffer(b"".join(values), _array_format_of(values[0]))["cells"]["value"].tolist()


def among(tx: Transaction, column: str, ids: Ints) -> tuple[str, tuple[Any, ...]]:
    """A condition that a column is one of these ids, and its parameters."""
    if len(ids) == 1:
        return f"{column} = ?", (int(ids[0]),)
    listed = orjson.dumps(ids.tolist()).decode()
    if tx.is_postgres:
        return f"{column} = ANY(?::text::int8[])", ("{" + listed[1:-1] + "}",)
    return f"{column} IN (SELECT value FROM json_each(?))", (listed,)


@cache
def _on_conflict(table: Table) -> str:
    key = ",".join(table.primary_key.columns.keys())
    changes = [f"{c.name}=excluded.{c.name}" for c in table.columns if not c.primary_key]
    return f" ON CONFLICT ({key}) DO UPDATE SET {','.join(changes)}"


def _as_list(values: Any) -> Sequence[Any]:
    if not isinstance(values, np.ndarray):
        return values
    # sqlite3 binds an int at once, but looks for an adapter for every bool.
    return (values.view(np.int8) if values.dtype == bool else values).tolist()


def _insert_many(
    tx: Transaction, table: Table, columns: Mapping[str, Any], count: int, tail: str = ""
) -> None:
    bound = [values for values in columns.values() if not isinstance(values, int)]
    row = ",".join(str(values) if isinstance(values, int) else "?" for values in columns.values())
    head = f"INSERT INTO {table.name} ({','.join(map(quote, columns))}) VALUES "
    width = len(bound)
    flat: list[Any] = [None] * (count * width)
    for position, values in enumerate(bound):
        flat[position::width] = _as_list(values)
    start, rows = 0, count if count <= _FEW_ROWS else max(_VARIABLES_PER_STATEMENT // width, 1)
    while start < len(flat):
        # Few statement sizes, so that the driver's cache of prepared statements holds them all.
        while start + rows * width > len(flat):
            rows = max(rows // 8, 1)
        statement = head + ",".join([f"({row})"] * rows) + tail
        while (stop := start + rows * width) <= len(flat):
            tx.sql(statement, flat[start:stop])
            start = stop


def _copy(tx: Transaction, table: Table, columns: Mapping[str, Any], count: int) -> None:
    types = [
        next(rest for kind, *rest in _POSTGRES_TYPES if isinstance(table.c[name].type, kind))
        for name in columns
    ]
    is_fixed = all(
        dtype and isinstance(values, int | np.ndarray) and np.asarray(values).dtype != object
        for (_, dtype), values in zip(types, columns.values(), strict=True)
    )
    statement = f"COPY {table.name} ({','.join(map(quote, columns))}) FROM STDIN (FORMAT BINARY)"
    with tx.driver.cursor() as cursor, cursor.copy(statement) as copy:
        if is_fixed:
            dtypes = [dtype for _, dtype in types]
            copy.write(
                _COPY_HEADER + _packed(list(columns.values()), dtypes, count) + _COPY_TRAILER
            )
            return
        copy.set_types([name for name, _ in types])
        lists = [
            [values] * count if isinstance(values, int) else _as_list(values)
            for values in columns.values()
        ]
        for row in zip(*lists, strict=True):
            copy.write_row(row)


def _packed(columns: list[Any], dtypes: list[Any], count: int) -> bytes:
    """Rows of fixed-width values in COPY's binary format: a field count, then sized fields."""
    fields = [("fields", ">i2")]
    for position, dtype in enumerate(dtypes):
        fields += [(f"size{position}", ">i4"), (f"value{position}", dtype)]
    rows = np.empty(count, fields)
    rows["fields"] = len(columns)
    for position, (values, dtype) in enumerate(zip(columns, dtypes, strict=True)):
        rows[f"size{position}"] = np.dtype(dtype).itemsize
        rows[f"value{position}"] = values
    return rows.tobytes()


def encode_blobs(matrix: Floats) -> list[bytes]:
    """Each row as little-endian doubles."""
    return [row.tobytes() for row in np.ascontiguousarray(matrix, "<f8")]


def decode_blobs(blobs: Sequence[Any], width: int) -> Floats:
    if any(not isinstance(blob, bytes) or len(blob) != 8 * width for blob in blobs):
        raise CorruptionError(f"a stored vector does not have {width} values")
    return np.frombuffer(bytearray().join(blobs), "<f8").reshape(len(blobs), width)


@cache
def _array_format(width: int) -> np.dtype[Any]:
    """PostgreSQL's binary form of a float8[] without nulls."""
    return np.dtype([("head", ">i4", 5), ("cells", [("size", ">i4"), ("value", ">f8")], (width,))])


def _array_format_of(encoded: bytes) -> np.dtype[Any]:
    return _array_format((len(encoded) - _array_format(0).itemsize) // 12)


def encode_vectors(tx: Transaction, matrix: Floats) -> list[Any]:
    """Rows as `insert_rows` takes them for a VECTOR column."""
    count, width = matrix.shape
    if tx.is_postgres:
        arrays = np.empty(count, _array_format(width))
        arrays["head"] = (1, 0, _FLOAT8_OID, width, 1)
        arrays["cells"]["size"] = 8
        arrays["cells"]["value"] = matrix
        return [array.tobytes() for array in arrays]
    if width > MAX_NARROW_FEATURES:
        return encode_blobs(matrix)
    text = orjson.dumps(np.ascontiguousarray(matrix), option=orjson.OPT_SERIALIZE_NUMPY).decode()
    return text[1:-1].replace("],", "]\n").splitlines()


def select_vector(tx: Transaction, column: str) -> str:
    """The SQL that reads a VECTOR column for `decode_vectors`."""
    return f"array_send({column})" if tx.is_postgres else column


def decode_vectors(tx: Transaction, values: Sequence[Any], width: int) -> Floats:
    if not tx.is_postgres and width > MAX_NARROW_FEATURES:
        return decode_blobs(values, width)
    try:
        if not tx.is_postgres:
            parsed = orjson.loads("[" + ",".join(values) + "]")
            return np.array(parsed, np.float64).reshape(len(values), width)
        layout = _array_format(width)
        if any(len(value) != layout.itemsize for value in values):
            raise ValueError
        return np.frombuffer(b"".join(values), layout)["cells"]["value"].astype(np.float64)
    except (TypeError, ValueError):
        raise CorruptionError(f"a stored vector does not have {width} values") from None
