"""Opening a database, beginning and ending its transactions, and explaining its failures."""

import os
import sqlite3
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import IntEnum
from typing import Any
from urllib.parse import quote as quote_path

from sqlalchemy import URL, Connection, Engine, NullPool, QueuePool, create_engine
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from birchdb.errors import (
    BirchDBError,
    InvalidValueError,
    LockTimeoutError,
    NotFoundError,
    StorageError,
    import_extra,
)
from birchdb.store import lock_file
from birchdb.store.addresses import parse_address, public_address
from birchdb.store.transaction import Transaction

Target = str | os.PathLike[str] | URL | Engine
DEFAULT_LOCK_TIMEOUT = 60.0
_LONGEST_WAIT_SECONDS = 2_000_000  # Both databases count milliseconds in 32 bits.


class Duty(IntEnum):
    """Work of many transactions that only one job at a time may do on a tree."""

    SYNC = 1
    PUBLISH = 2


class Store:
    """A database. Nothing is opened or created until the first transaction."""

    def __init__(self, target: Target, lock_timeout: float = DEFAULT_LOCK_TIMEOUT) -> None:
        if not lock_timeout >= 0:
            raise InvalidValueError(f"lock_timeout must be 0 or more seconds, not {lock_timeout}")
        self.lock_timeout = min(lock_timeout, _LONGEST_WAIT_SECONDS)
        self._is_borrowed = isinstance(target, Engine)
        self._is_closed = False
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        url = target.url if isinstance(target, Engine) else parse_address(target)
        self.is_postgres = url.get_backend_name() == "postgresql"
        self.address = public_address(url)
        self.path: str | None = None
        if isinstance(target, Engine):
            self._borrow(target)
        elif self.is_postgres:
            import_extra("psycopg", "postgres")
            waits = {} if "connect_timeout" in url.query else {"connect_timeout": 10}
            self._engine = create_engine(
                url,
                pool_pre_ping=True,
                max_overflow=-1,
                isolation_level="READ COMMITTED",
                connect_args=waits,
            )
        else:
            self._own_sqlite(url.database)
        self._driver_error: type[Exception] = self._engine.dialect.loaded_dbapi.Error
        _stores.add(self)

    def _borrow(self, engine: Engine) -> None:
        if engine.driver not in ("pysqlite", "psycopg"):
            raise InvalidValueError(
                f"birchdb cannot use an Engine on {engine.driver}; make it with a sqlite:// or "
                "postgresql+psycopg:// URL, or pass the URL itself"
            )
        self._engine = engine
        if not self.is_postgres:
            with self.read() as tx:
                file = tx.sql("PRAGMA database_list").fetchall()[0][2]
            self.path = os.path.realpath(file) if file else None

    def _own_sqlite(self, path: str | None) -> None:
        if path is None:  # Separate connections cannot share SQLite's own :memory:.
            self._scratch = tempfile.TemporaryDirectory(prefix="birchdb-")
            path = os.path.join(self._scratch.name, "memory.db")
        self.path = path
        folder_is_writable = os.access(os.path.dirname(path), os.W_OK)
        timeout = self.lock_timeout

        def open_file() -> sqlite3.Connection:
            # Reading a WAL database takes side files, which a read-only folder cannot be given.
            has_log = any(os.path.exists(path + end) for end in ("-wal", "-journal"))
            mode = "mode=rw" if folder_is_writable or has_log else "mode=ro&immutable=1"
            driver = sqlite3.connect(
                f"file:{quote_path(path)}?{mode}",
                uri=True,
                timeout=timeout,
                isolation_level=None,
                check_same_thread=False,
            )
            driver.execute("PRAGMA synchronous=FULL")
            driver.execute("PRAGMA cache_size=-16384")
            driver.execute("PRAGMA journal_size_limit=67108864")
            return driver

        pool: dict[str, Any] = {"poolclass": NullPool}
        if folder_is_writable:
            pool = {"poolclass": QueuePool, "max_overflow": -1, "pool_use_lifo": True}
        self._engine = create_engine("sqlite://", creator=open_file, **pool)

    def exists(self) -> bool:
        return self.path is None or os.path.exists(self.path)

    def create_file(self) -> None:
        """Give a new SQLite file its write-ahead log. A user's own file keeps its journal mode."""
        if self.path is None or self._is_borrowed:
            return
        with self._explained(), self._file_lock(0):
            if not self.exists():
                os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o644))
            if os.path.getsize(self.path) == 0:
                with self._connect() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode=WAL").all()

    @contextmanager
    def read(self) -> Iterator[Transaction]:
        """One snapshot. Leave it before writing: on SQLite it can block our own commit."""
        with self._explained(), self._connect() as connection:
            if self.is_postgres:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield self._begin(connection, "BEGIN")

    @contextmanager
    def write(self, patience: float | None = None) -> Iterator[Transaction]:
        """One durable transaction. On PostgreSQL, `catalog.current` takes the tree's lock."""
        with self._explained(), self._connect() as connection, self._file_lock(0, patience):
            if self.is_postgres and self._is_borrowed:
                connection.execution_options(isolation_level="READ COMMITTED")
            try:
                yield self._begin(connection, "BEGIN IMMEDIATE")
                connection.commit()
            except BaseException:
                self._abandon(connection)
                raise

    @contextmanager
    def exclusive(self, tree_id: int, duty: Duty) -> Iterator[None]:
        """Wait until no other job has this duty on the tree. A killed holder lets go at once."""
        number = tree_id * (len(Duty) + 1) + duty
        if not self.is_postgres:
            with self._explained(), self._file_lock(number):
                yield
            return
        with self.write() as tx:
            tx.sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            tx.sql(f"SELECT pg_advisory_xact_lock('birchdb_trees'::regclass::oid::int, {number})")
            yield

    def run_outside_transaction(self, statements: list[str]) -> None:
        """For housekeeping such as VACUUM, which no transaction may hold."""
        with self._explained(), self._connect() as connection, self._file_lock(0):
            connection.execution_options(isolation_level="AUTOCOMMIT")
            for statement in statements:
                Transaction(connection).sql(statement).close()

    def close(self) -> None:
        self._is_closed = True
        if not self._is_borrowed:
            self._engine.dispose()
        if self._scratch:
            self._scratch.cleanup()

    def _connect(self) -> Connection:
        if self._is_closed:
            raise StorageError(f"{self.address} has been closed; connect again")
        try:
            return self._engine.connect()
        except DBAPIError:
            if not self.exists():
                raise NotFoundError(f"there is no database at {self.address}") from None
            raise

    def _begin(self, connection: Connection, sqlite_begin: str) -> Transaction:
        connection.begin()
        tx = Transaction(connection)
        if self.is_postgres:
            tx.sql(f"SET LOCAL lock_timeout = {max(int(self.lock_timeout * 1000), 1)}")
            return tx
        if tx.driver.in_transaction:  # A borrowed Engine may send its own, weaker BEGIN.
            tx.sql("COMMIT")
        tx.sql(sqlite_begin)
        return tx

    def _abandon(self, connection: Connection) -> None:
        """Roll back before the lock goes, without hiding the error that led here."""
        try:
            connection.rollback()
            if not connection.invalidated:
                connection.connection.rollback()  # After a failed commit SQLAlchemy sends none.
        except (SQLAlchemyError, self._driver_error):
            connection.invalidate()

    def _file_lock(self, number: int, patience: float | None = None) -> AbstractContextManager[Any]:
        if self.path is None:
            return nullcontext()
        stack = ExitStack()
        try:
            stack.enter_context(lock_file.held(self.path, number, patience or self.lock_timeout))
        except TimeoutError:
            raise self.lock_timeout_error() from None
        except OSError as error:
            raise StorageError(f"cannot write to {self.address}: {error.strerror}") from error
        return stack

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            driver_error = self._engine.dialect.loaded_dbapi.Error
            if not isinstance(cause, (driver_error, SQLAlchemyError)):
                raise
            raise self._explain(cause) from cause

    def _explain(self, error: Exception) -> BirchDBError:
        code = getattr(error, "sqlstate", None) or getattr(error, "sqlite_errorname", "")
        if code == "55P03" or code.startswith("SQLITE_BUSY"):
            return self.lock_timeout_error()
        if code == "SQLITE_NOTADB":
            return StorageError(f"{self.address} is not a SQLite database")
        first_line = str(error).strip().partition("\n")[0]
        return StorageError(f"{self.address}: {first_line}")

    def lock_timeout_error(self) -> LockTimeoutError:
        return LockTimeoutError(
            f"another job kept {self.address} busy for {self.lock_timeout:g} s; "
            "try again, or raise --lock-timeout"
        )


_stores: weakref.WeakSet[Store] = weakref.WeakSet()


def _close_idle_files() -> None:
    """A child that inherited a SQLite connection would believe it held the parent's locks."""
    for store in list(_stores):
        if store.path and not store._is_borrowed:
            store._engine.dispose()


def _drop_parents_connections() -> None:
    for store in list(_stores):
        if store.is_postgres:
            store._engine.dispose(close=False)


os.register_at_fork(before=_close_idle_files, after_in_child=_drop_parents_connections)
