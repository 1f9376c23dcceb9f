"""Every statement that reaches a driver, handed to a function that may watch it or spoil it."""

import os
import socket
import sqlite3
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from birchdb.store.db import sqlite_backend

_SPEAK_BY_THE_CLOCK = ("birchdb-lock", "birchdb-pulse")


@dataclass
class Statement:
    text: str
    driver: Any
    send: Any

    @property
    def is_commit(self):
        return self.text == "COMMIT"

    def fail(self):
        """As if the database had refused it."""
        if isinstance(self.driver, sqlite3.Connection):
            error = sqlite3.OperationalError("disk I/O error")
            error.sqlite_errorname = "SQLITE_IOERR_FSYNC"
            raise error
        self.driver.execute("SELECT 1 / 0")

    def cut(self):
        """Break the connection to a server, and raise what the driver then raises."""
        if isinstance(self.driver, sqlite3.Connection):
            self.fail()
        cut_off(self.driver)
        self.driver.execute("SELECT 1")


def cut_off(driver):
    with socket.socket(fileno=os.dup(driver.fileno())) as line, suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)


class Tap:
    """`listener` is given each Statement, and must send it. Its own statements pass unheard."""

    listener = None

    def wrap(self, method):
        def tapped(target, text="ROLLBACK", *arguments, **options):
            def send():
                given = () if method.__name__ == "rollback" else (text, *arguments)
                return method(target, *given, **options)

            if threading.current_thread().name in _SPEAK_BY_THE_CLOCK:
                return send()
            listener, self.listener = self.listener, None
            if listener is None:
                return send()
            try:
                return listener(Statement(text, getattr(target, "connection", target), send))
            finally:
                self.listener = listener

        return tapped


@contextmanager
def tapped(is_postgres):
    """Connect inside this: a SQLite connection that is open already is not heard."""
    tap = Tap()
    with ExitStack() as stack:
        if is_postgres:
            from psycopg import Connection, Cursor, ServerCursor

            methods = [(Cursor, name) for name in ("execute", "executemany", "copy")]
            for owner, name in [*methods, (ServerCursor, "execute"), (Connection, "rollback")]:
                stack.enter_context(patch.object(owner, name, tap.wrap(getattr(owner, name))))
        else:

            class TappedCursor(sqlite3.Cursor):
                execute = tap.wrap(sqlite3.Cursor.execute)
                executemany = tap.wrap(sqlite3.Cursor.executemany)

            class TappedConnection(sqlite_backend._Connection):
                execute = tap.wrap(sqlite3.Connection.execute)
                executemany = tap.wrap(sqlite3.Connection.executemany)

                def cursor(self):
                    return super().cursor(TappedCursor)

            stack.enter_context(patch.object(sqlite_backend, "_Connection", TappedConnection))
        yield tap
