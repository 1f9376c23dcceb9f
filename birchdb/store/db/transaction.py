"""A connection's open transaction, with Core statements and the driver's faster plain SQL."""

import itertools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache, lru_cache, partial
from typing import Any

from sqlalchemy import Connection, CursorResult, Executable

_FLOAT8_ARRAY_OID = 1022
_cursor_numbers = itertools.count()


def quote(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


@lru_cache(maxsize=512)
def _numbered(statement: str) -> str:
    """Turn each ? outside quotes and users' SQL into PostgreSQL's $1, $2, ..."""
    numbers = itertools.count(1)
    return re.sub(
        r"""(?s)/\*verbatim\*/.*?/\*end verbatim\*/|"[^"]*"|'[^']*'|\?""",
        lambda match: f"${next(numbers)}" if match[0] == "?" else match[0],
        statement,
    )


@lru_cache(maxsize=512)
def _combined(writes: tuple[str, ...], query: str) -> str:
    steps = ", ".join(f"write_{number} AS ({write})" for number, write in enumerate(writes))
    return f"WITH {steps} {query}" if writes else query


class EncodedDoubles(bytes):
    """A float8[] that is in PostgreSQL's binary form already."""


@cache
def _doubles_dumper() -> type:
    from psycopg.adapt import Dumper
    from psycopg.pq import Format

    class DoublesDumper(Dumper):
        format = Format.BINARY

        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            # On the class, it would displace a borrowed connection's own dumper for this type.
            self.oid = _FLOAT8_ARRAY_OID

        def dump(self, obj: EncodedDoubles) -> bytes:
            return obj

    return DoublesDumper


class Transaction:
    """Valid inside the `Store.read` or `Store.write` that gave it."""

    def __init__(self, connection: Connection, address: str) -> None:
        self.connection = connection
        driver: Any = connection.connection.driver_connection
        self.driver = driver
        self.is_postgres = connection.dialect.name == "postgresql"
        self.address = address
        self.schema: str | None = "main"  # Where birchdb's tables live, if there is such a place.
        self.granted_on_purpose: set[str] = set()  # New relations that need not be made private.
        self.reported: set[str] = set()  # What this database's user has been told already.
        self._cursors: list[Callable[[], Any]] = []
        self.deferred: dict[str, tuple[str, Sequence[Any]]] = {}  # By table.
        # What the last statement told besides its answer. Any other may make it untrue.
        self.hints: dict[Any, Any] = {}
        if self.is_postgres:
            from psycopg import RawCursor, RawServerCursor
            from psycopg.rows import tuple_row

            driver.adapters.register_dumper(EncodedDoubles, _doubles_dumper())
            self.new_cursor = partial(RawCursor, self.driver, row_factory=tuple_row)
            self._new_stream = partial(RawServerCursor, self.driver, row_factory=tuple_row)

    def execute(self, statement: Executable, parameters: Any = None) -> CursorResult[Any]:
        self._catch_up()
        try:
            result = self.connection.execute(statement, parameters)
        except Exception as error:
            self._claim(error)
            raise
        if result.cursor is not None and not self.is_postgres:
            self._cursors.append(weakref.ref(result.cursor))
        return result

    def sql(self, statement: str, parameters: Sequence[Any] = ()) -> Any:
        """Run plain SQL with ? placeholders, and return the driver's cursor."""
        self._catch_up()
        try:
            if self.is_postgres:
                return self.new_cursor().execute(_numbered(statement), parameters, binary=True)
            cursor = self.driver.execute(statement, parameters)
        except Exception as error:
            self._claim(error)
            raise
        if cursor.description:
            self._cursors.append(weakref.ref(cursor))
        return cursor

    def defer(self, table: str, write: str, parameters: Sequence[Any]) -> None:
        """A write that reads and changes this table alone, and whose answer is not wanted.

        PostgreSQL gets it before whatever is sent next, in one statement with others like it.
        """
        if not self.is_postgres:
            self.sql(write, parameters)
            return
        self.hints.clear()
        if table in self.deferred:  # The parts of a statement do not see each other's rows.
            self._catch_up()
        self.deferred[table] = write, parameters

    def with_deferred(self, query: str) -> Any:
        """Send the deferred writes with a query that reads no table, and return its row."""
        writes, self.deferred = self.deferred.values(), {}
        statement = _combined(tuple(write for write, _ in writes), query)
        bound = [value for _, values in writes for value in values]
        return self.sql(statement, bound).fetchone()

    def _catch_up(self) -> None:
        self.hints.clear()
        if self.deferred:
            self.with_deferred("SELECT 1")

    def scalar(self, statement: str, parameters: Sequence[Any] = ()) -> Any:
        """The first value of the first row, or None."""
        rows = self.sql(statement, parameters).fetchall()
        return rows[0][0] if rows else None

    def stream(
        self, statement: str, parameters: Sequence[Any] = (), rows: int = 10_000
    ) -> Iterator[list[tuple[Any, ...]]]:
        """A query's rows in lists, without ever holding them all."""
        self._catch_up()
        if self.is_postgres:
            cursor: Any = self._new_stream(f"birchdb_{next(_cursor_numbers)}")
            self._cursors.append(lambda: cursor)  # Kept alive, since it must be closed.
            cursor.execute(_numbered(statement), parameters, binary=True)
        else:
            cursor = self.sql(statement, parameters)
        while chunk := cursor.fetchmany(rows):
            yield chunk
        cursor.close()

    @contextmanager
    def copy(self, statement: str) -> Iterator[Any]:
        """PostgreSQL's COPY."""
        self._catch_up()
        try:
            with closing(self.new_cursor()) as cursor, cursor.copy(statement) as copy:
                yield copy
        except Exception as error:
            self._claim(error)
            raise

    def close_cursors(self) -> None:
        """A half-read one, kept by a traceback, would hold its lock into later transactions."""
        while self._cursors:
            if (cursor := self._cursors.pop()()) is not None:
                cursor.close()

    def _claim(self, error: Exception) -> None:
        """A job may have two databases open, and the message must name the right one."""
        vars(error).setdefault("birchdb_address", self.address)
