"""One open transaction, with Core statements and the driver's faster plain SQL."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, CursorResult, Executable

_cursor_numbers = itertools.count()


def quote(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


@lru_cache(maxsize=512)
def _numbered(statement: str) -> str:
    """Turn each ? outside quotes into PostgreSQL's $1, $2, ..."""
    numbers = itertools.count(1)
    return re.sub(
        r""""[^"]*"|'[^']*'|\?""",
        lambda match: f"${next(numbers)}" if match[0] == "?" else match[0],
        statement,
    )


class Transaction:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.driver: Any = connection.connection.driver_connection
        self.is_postgres = connection.dialect.name == "postgresql"

    def execute(self, statement: Executable, parameters: Any = None) -> CursorResult[Any]:
        return self.connection.execute(statement, parameters)

    def sql(self, statement: str, parameters: Sequence[Any] = ()) -> Any:
        """Run plain SQL with ? placeholders, and return the driver's cursor."""
        if not self.is_postgres:
            return self.driver.execute(statement, parameters)
        from psycopg import RawCursor
        from psycopg.rows import tuple_row

        cursor = RawCursor(self.driver, row_factory=tuple_row)
        return cursor.execute(_numbered(statement), parameters, binary=True)

    def scalar(self, statement: str, parameters: Sequence[Any] = ()) -> Any:
        """The first value of the first row, or None."""
        rows = self.sql(statement, parameters).fetchall()
        return rows[0][0] if rows else None

    def stream(
        self, statement: str, parameters: Sequence[Any] = (), rows: int = 10_000
    ) -> Iterator[list[tuple[Any, ...]]]:
        """A query's rows in lists, without ever holding them all."""
        if self.is_postgres:
            from psycopg import RawServerCursor
            from psycopg.rows import tuple_row

            name = f"birchdb_{next(_cursor_numbers)}"
            cursor: Any = RawServerCursor(self.driver, name, row_factory=tuple_row)
            cursor.execute(_numbered(statement), parameters, binary=True)
        else:
            cursor = self.sql(statement, parameters)
        with closing(cursor):
            while chunk := cursor.fetchmany(rows):
                yield chunk
