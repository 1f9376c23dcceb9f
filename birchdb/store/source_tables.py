"""Users' tables and views: their columns, and the queries that read them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from birchdb.errors import SourceError
from birchdb.store.db.transaction import Transaction, quote
from birchdb.store.db.value_lists import among

Kind = Literal["integer", "number", "vector", "text", "empty", "other"]
Condition = tuple[str, list[Any]]  # SQL, and its parameters.
_EVERY_ROW: Condition = ("1 = 1", [])
_SAMPLE_ROWS = 1000
_POSTGRES_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("int2", "int4", "int8"), "integer"),
    **dict.fromkeys(("float4", "float8", "numeric"), "number"),
    **dict.fromkeys(("_int2", "_int4", "_int8", "_float4", "_float8", "_numeric"), "vector"),
    **dict.fromkeys(("vector", "halfvec"), "vector"),
    **dict.fromkeys(("text", "varchar", "bpchar", "citext"), "text"),
}
_POSTGRES_SETTINGS = ", ".join(
    f"set_config('{name}', '{value}', true)"
    for name, value in {
        # Keys are compared as text, so their spelling must not follow the session's settings.
        "TimeZone": "UTC",
        "DateStyle": "ISO",
        "extra_float_digits": 1,
        "bytea_output": "hex",
        "synchronize_seqscans": "off",  # Rows without a key are known by their order.
        "cursor_tuple_fraction": 1,
        "jit": "off",
    }.items()
)
# Types that a key is shown as, so that labels join the source without a cast.
_KEY_CASTS = ("uuid", "date", "timestamp", "timestamptz", "numeric", "float8", "bool", "bytea")


@dataclass(frozen=True)
class TableColumn:
    name: str
    kind: Kind
    type_name: str
    width: int = 1
    role: str | None = None

    @property
    def key_cast(self) -> str | None:
        return self.type_name if self.type_name in _KEY_CASTS else None


def table_name(tx: Transaction, typed: str, address: str) -> str:
    """The one spelling of a table's name, whichever was typed."""
    return _find(tx, typed, address)[0]


def _find(tx: Transaction, typed: str, address: str) -> tuple[str, str]:
    query = """SELECT name, 'main', name FROM sqlite_master
        WHERE type IN ('table', 'view') AND name = ? COLLATE NOCASE ORDER BY name = ? DESC"""
    if tx.is_postgres:
        query = """SELECT coalesce(short, long), s.nspname::text, c.relname::text
            FROM pg_class c JOIN pg_namespace s ON s.oid = c.relnamespace,
                LATERAL (SELECT s.nspname || '.' || c.relname AS long,
                    CASE WHEN pg_table_is_visible(c.oid) THEN c.relname::text END AS short) n
            WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND lower(?) IN (lower(short), lower(long))
            ORDER BY ? IN (coalesce(short, long), long) DESC"""
    for name, schema, table in tx.sql(query, [typed, typed]).fetchall():
        return name, f"{quote(schema)}.{quote(table)}"
    raise SourceError(f"{address} has no table or view named {typed!r}")


class SourceTable:
    """Valid for the one transaction, so that all its queries see one snapshot."""

    def __init__(self, tx: Transaction, name: str, address: str) -> None:
        self.tx = tx
        self.name, self._relation = _find(tx, name, address)
        columns = self._describe_postgres() if tx.is_postgres else self._describe_sqlite()
        self.columns = {column.name: column for column in columns}
        self.primary_key = [column.name for column in columns if column.role == "primary key"]

    def _describe_sqlite(self) -> list[TableColumn]:
        stored = self.name
        query = 'SELECT "from" FROM pragma_foreign_key_list(?)'
        foreign = {row[0] for row in self.tx.sql(query, [stored])}
        query = "SELECT name, lower(type), pk FROM pragma_table_xinfo(?) WHERE hidden <> 1"
        declared = self.tx.sql(query, [stored]).fetchall()
        kinds = [_declared_kind(type_name) for _, type_name, _ in declared]
        # The shell's .import declares every column as text.
        all_text = all(kind == "text" for kind in kinds)
        columns = []
        for (column, type_name, in_key), kind in zip(declared, kinds, strict=True):
            if kind is None or all_text:
                kind = self._sampled_kind(stored, column, all_text)
            role = "primary key" if in_key else "foreign key" if column in foreign else None
            affinity = "text" if all_text else "blob" if type_name == "blob" else ""
            columns.append(TableColumn(column, kind, affinity, role=role))
        return columns

    def _sampled_kind(self, table: str, column: str, read_text: bool) -> Kind:
        query = f"""SELECT {quote(column)} FROM {quote(table)}
            WHERE {quote(column)} <> '' LIMIT {_SAMPLE_ROWS}"""
        values = [row[0] for row in self.tx.sql(query)]
        if not values:
            return "empty"
        types = [_spelled_type(value) if read_text else type(value) for value in values]
        if 2 * (types.count(int) + types.count(float)) <= len(types):
            return "text"
        return "number" if float in types else "integer"

    def _describe_postgres(self) -> list[TableColumn]:
        self.tx.sql(f"SELECT {_POSTGRES_SETTINGS}")
        relation = self._relation
        declared = self.tx.sql(
            """SELECT a.attname::text, coalesce(b.typname, t.typname)::text,
                (SELECT max(k.contype::text) FROM pg_constraint k WHERE k.conrelid = a.attrelid
                    AND k.contype IN ('p', 'f') AND a.attnum = ANY (k.conkey))
            FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
            LEFT JOIN pg_type b ON b.oid = t.typbasetype
            WHERE a.attrelid = ?::text::regclass AND a.attnum > 0 AND NOT a.attisdropped
            ORDER BY a.attnum""",
            [relation],
        ).fetchall()
        columns = []
        for column, type_name, constraint in declared:
            kind, width = _POSTGRES_KINDS.get(type_name, "other"), 1
            if kind == "vector":
                width = self.tx.scalar(
                    f"""SELECT cardinality({quote(column)}::real[]) FROM {relation}
                    WHERE cardinality({quote(column)}::real[]) > 0 LIMIT 1"""
                )
            role = {"p": "primary key", "f": "foreign key"}.get(constraint)
            columns.append(
                TableColumn(column, kind if width else "empty", type_name, width or 1, role)
            )
        return columns

    def number(self, name: str) -> str:
        """The SQL for a column as a double, or as an array of them."""
        column, value = self.columns[name], f"s.{quote(name)}"
        if not self.tx.is_postgres or column.kind == "text":
            return value
        if column.type_name in ("vector", "halfvec"):
            value += "::real[]"
        if column.type_name == "bool":
            value += "::int"
        return value + (
            "::float8[]" if column.type_name[0] == "_" or column.kind == "vector" else "::float8"
        )

    def text(self, name: str) -> str:
        value = f"s.{quote(name)}"
        if self.tx.is_postgres:
            return f'{value}::text COLLATE "C"'
        if self.columns[name].type_name == "blob":
            return f"nullif(hex({value}), '')"
        return f"CAST({value} AS TEXT) COLLATE BINARY"

    def items(self, name: str) -> str:
        """The SQL for a basket: an array on PostgreSQL, else text."""
        is_array = self.tx.is_postgres and self.columns[name].type_name[0] == "_"
        return f"s.{quote(name)}::text[]" if is_array else self.text(name)

    def is_integer(self, name: str) -> bool:
        column = self.columns[name]
        return column.kind == "integer" and (self.tx.is_postgres or column.type_name != "text")

    def key(self, name: str) -> str:
        return f"s.{quote(name)}" if self.is_integer(name) else self.text(name)

    def is_view(self) -> bool:
        """On SQLite."""
        query = "SELECT type = 'view' FROM sqlite_master WHERE name = ?"
        return bool(self.tx.scalar(query, [self.name]))

    def is_unique(self, names: Sequence[str]) -> bool:
        return bool(self.primary_key) and set(self.primary_key) <= set(names)

    def count(self, condition: Condition = _EVERY_ROW) -> int:
        where = "" if condition is _EVERY_ROW else f"WHERE {condition[0]}"
        return int(self.tx.scalar(f"SELECT count(*) FROM {self._relation} s {where}", condition[1]))

    def keys_query(self, names: Sequence[str]) -> str:
        keys = ", ".join(f"{self.key(name)} AS k{index}" for index, name in enumerate(names))
        return f"SELECT {keys} FROM {self._relation} s"

    def read(
        self, fields: Sequence[str], rows: int, start: int = 0
    ) -> Iterator[list[tuple[Any, ...]]]:
        """In the order in which the rows were added, as far as the database can tell.

        Only SQLite takes a `start`.
        """
        order = "" if self.tx.is_postgres else "NOT INDEXED"
        if len(self.primary_key) == 1 and self.is_integer(self.primary_key[0]):
            order = f"ORDER BY s.{quote(self.primary_key[0])}"
        query = f"SELECT {', '.join(fields)} FROM {self._relation} s {order}"
        return self.tx.stream(query + f" LIMIT -1 OFFSET {start}" * bool(start), rows=rows)

    def read_differing(
        self,
        fields: Sequence[str],
        rows: int,
        stored: str,
        keys: Sequence[str],
        compared: dict[str, str],
    ) -> Iterator[list[tuple[Any, ...]]]:
        """The rows that are not in the stored table as they are here, or were skipped there."""
        same_key = " AND ".join(f"r.k{index} = {self.key(name)}" for index, name in enumerate(keys))
        differs = "IS DISTINCT FROM" if self.tx.is_postgres else "IS NOT"
        changes = [f"{self.number(name)} {differs} r.{field}" for field, name in compared.items()]
        query = f"""SELECT {", ".join(fields)} FROM {self._relation} s
            LEFT JOIN {stored} r ON {same_key}
            WHERE r.k0 IS NULL OR r.entry_id < 0 OR {" OR ".join(changes)}
            ORDER BY {", ".join(map(self.key, keys))}"""
        return self.tx.stream(query, rows=rows)

    def read_along(
        self, cursor: str, condition: Condition, fields: Sequence[str], rows: int
    ) -> Iterator[list[tuple[Any, ...]]]:
        """In the cursor's order, with its value as the last field."""
        column = f"s.{quote(cursor)}"
        query = f"""SELECT {", ".join(fields)}, {column} FROM {self._relation} s
            WHERE {condition[0]} ORDER BY {column}"""
        return self.tx.stream(query, condition[1], rows)

    def beyond(self, name: str, value: Any) -> Condition:
        return self._compare(name, ">", value)

    def between(self, name: str, low: Any, high: Any, operator: str = "<") -> Condition:
        above, below = self._compare(name, ">=", low), self._compare(name, operator, high)
        return f"{above[0]} AND {below[0]}", above[1] + below[1]

    def in_gaps(self, name: str, holes: Any, spans: Sequence[Sequence[int]]) -> Iterator[Condition]:
        column = f"s.{quote(name)}"
        if len(holes):
            yield among(self.tx, [column], [holes])
        if spans:
            yield " OR ".join(f"{column} BETWEEN {int(a)} AND {int(b)}" for a, b in spans), []

    def any_value(self, name: str) -> Any:
        return self.tx.scalar(f"SELECT s.{quote(name)} FROM {self._relation} s LIMIT 1")

    def prefer_indexes(self) -> None:
        """Until it has statistics on a table, PostgreSQL would scan all of it for a few rows."""
        if self.tx.is_postgres:
            self.tx.sql("SET LOCAL enable_seqscan = off")

    def has_null(self, name: str) -> bool:
        query = f"SELECT 1 FROM {self._relation} s WHERE s.{quote(name)} IS NULL LIMIT 1"
        return bool(self.tx.scalar(query))

    def _compare(self, name: str, operator: str, value: Any) -> Condition:
        """None is no bound."""
        if value is None:
            return _EVERY_ROW
        if not self.tx.is_postgres:
            return f"s.{quote(name)} {operator} ?", [value]
        type_name = quote(self.columns[name].type_name)
        return f"s.{quote(name)} {operator} ?::{type_name}", [str(value)]


def _declared_kind(type_name: str) -> Kind | None:
    """By SQLite's rules of affinity. None where only the values can tell."""
    if "int" in type_name:
        return "integer"
    if any(part in type_name for part in ("char", "clob", "text")):
        return "text"
    if any(part in type_name for part in ("real", "floa", "doub", "dec", "numer")):
        return "number"
    if any(part in type_name for part in ("blob", "bool", "date", "time")):
        return "other"
    return None


def _spelled_type(value: Any) -> type:
    for kind in (int, float):
        try:
            kind(value)
        except ValueError:
            continue
        return kind
    return str
