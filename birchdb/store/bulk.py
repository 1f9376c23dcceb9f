"""Many rows at once, by each driver's fastest path, and vectors in rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson
from sqlalchemy import ARRAY, BigInteger, Boolean, Double, Integer, LargeBinary, Table, Text

from birchdb.arrays import Floats
from birchdb.errors import CorruptionError
from birchdb.limits import MAX_NARROW_FEATURES
from birchdb.store.transaction import Transaction, quote

_VARIABLES_PER_STATEMENT = 2_000  # Past this, preparing the statement costs more than it saves.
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


def _as_list(values: Any) -> Sequence[Any]:
    if not isinstance(values, np.ndarray):
        return values
    # sqlite3 binds an int at once, but looks for an adapter for every bool.
    return (values.view(np.int8) if values.dtype == bool else values).tolist()


def _insert_many(tx: Transaction, table: Table, columns: Mapping[str, Any], count: int) -> None:
    bound = [values for values in columns.values() if not isinstance(values, int)]
    row = ",".join(str(values) if isinstance(values, int) else "?" for values in columns.values())
    head = f"INSERT INTO {table.name} ({','.join(map(quote, columns))}) VALUES "
    width = len(bound)
    flat: list[Any] = [None] * (count * width)
    for position, values in enumerate(bound):
        flat[position::width] = _as_list(values)
    start, rows = 0, max(_VARIABLES_PER_STATEMENT // width, 1)
    while start < len(flat):
        # Few statement sizes, so that the driver's cache of prepared statements holds them all.
        while start + rows * width > len(flat):
            rows = max(rows // 8, 1)
        statement = head + ",".join([f"({row})"] * rows)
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


def _array_format(width: int) -> np.dtype[Any]:
    """PostgreSQL's binary form of a float8[] without nulls."""
    return np.dtype([("head", ">i4", 5), ("cells", [("size", ">i4"), ("value", ">f8")], (width,))])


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
