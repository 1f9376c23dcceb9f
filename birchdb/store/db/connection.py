"""A database: its transactions, the locks around them, and what its failures mean."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from enum import IntEnum
from typing import NoReturn

from sqlalchemy import URL, Engine
from sqlalchemy.exc import DBAPIError

from birchdb.errors import (
    BirchDBError,
    ConflictError,
    CorruptionError,
    InvalidValueError,
    LockTimeoutError,
    NotFoundError,
    StorageError,
)
from birchdb.store.db import job_locks
from birchdb.store.db.addresses import parse_address, public_address, with_schema
from birchdb.store.db.backend import Backend, Lease, Purpose, first_line
from birchdb.store.db.lock_file import Turn
from birchdb.store.db.postgres_backend import PostgresBackend
from birchdb.store.db.sqlite_backend import OwnSQLiteBackend, SQLiteBackend
from birchdb.store.db.transaction import Transaction

Target = str | os.PathLike[str] | URL | Engine
DEFAULT_LOCK_TIMEOUT = 60.0
_LONGEST_WAIT_SECONDS = 2_000_000  # PostgreSQL counts milliseconds in 32 bits.


class DeniedError(StorageError):
    """This user may not do that here, or the database is read-only."""


class Duty(IntEnum):
    """Work of many transactions that only one job at a time may do on a tree."""

    SYNC = 1
    PUBLISH = 2


def _backend_for(target: URL | Engine, url: URL, address: str) -> Backend:
    if isinstance(target, Engine) and target.driver not in ("pysqlite", "psycopg"):
        raise InvalidValueError(
            f"birchdb cannot use an Engine on {target.driver}; make it with a sqlite:// or "
            "postgresql+psycopg:// URL, or pass the URL itself"
        )
    if url.get_backend_name() == "postgresql":
        return PostgresBackend(target, address, url.normalized_query.get("schema", [None])[-1])
    if isinstance(target, Engine):
        return SQLiteBackend(target, address)
    return OwnSQLiteBackend(target.database, address)


class Store:
    """A database. Nothing is opened or created until the first transaction."""

    def __init__(
        self, target: Target, lock_timeout: float = DEFAULT_LOCK_TIMEOUT, schema: str | None = None
    ) -> None:
        if not (hasattr(lock_timeout, "__float__") and lock_timeout >= 0):
            raise InvalidValueError(f"lock_timeout must be 0 or more seconds, not {lock_timeout}")
        self.lock_timeout = min(lock_timeout, _LONGEST_WAIT_SECONDS)
        target = target if isinstance(target, Engine) else parse_address(target)
        url = with_schema(target.url if isinstance(target, Engine) else target, schema)
        self._url, self._schema = url, schema
        self.is_postgres = url.get_backend_name() == "postgresql"
        self.has_schemas = self.may_end_idle_transactions = self.is_postgres
        self.address = public_address(url)
        self._backend = backend = _backend_for(target, url, self.address)
        self._has_one_connection = isinstance(backend, SQLiteBackend) and backend.has_one_connection
        self._is_known_writable = False
        if backend.is_borrowed and not self.is_postgres:
            with self.read() as tx:
                file = tx.sql("PRAGMA database_list").fetchall()[0][2]
            backend.path = os.path.realpath(file) if file else None

    @property
    def path(self) -> str | None:
        """The SQLite file. A server and an Engine in memory have none."""
        return self._backend.path

    def exists(self) -> bool:
        return self.path is None or os.path.exists(self.path)

    def another(self, target: Target) -> "Store":
        """A second database for the same job. If it is this one again, so is its schema."""
        url = target.url if isinstance(target, Engine) else parse_address(target)
        is_same = public_address(url) == public_address(
            self._url.difference_update_query(["schema"])
        )
        return Store(target, self.lock_timeout, self._schema if is_same else None)

    def is_one_file_with(self, other: "Store") -> bool:
        """Then a reader of the one could block a commit of the other."""
        return not self.is_postgres and (other is self or other.path == (self.path or ""))

    def create_file(self) -> None:
        if isinstance(self._backend, OwnSQLiteBackend):
            turn = self._turn()
            try:
                self._wait_for(turn, self.lock_timeout, creating=True)
                self._backend.create(self.lock_timeout)
            except self._backend.errors as error:
                self._explain(error)
            finally:
                turn.release()

    def read(self) -> AbstractContextManager[Transaction]:
        """One snapshot. Leave it before writing: on SQLite it can block our own commit."""
        return self._transaction(Purpose.READ, self.lock_timeout)

    def write(self, patience: float | None = None) -> AbstractContextManager[Transaction]:
        """One durable transaction. On PostgreSQL, `catalog.current` takes the tree's lock."""
        return self._transaction(Purpose.WRITE, self.lock_timeout if patience is None else patience)

    @contextmanager
    def exclusive(self, tree_id: int, duty: Duty) -> Iterator[None]:
        """Wait until no other job has this duty on the tree. A killed holder lets go."""
        if isinstance(self._backend, PostgresBackend):
            lock = job_locks.JobLock(self._backend, tree_id, duty, self.lock_timeout)
            with ExitStack() as holding:
                try:
                    if not holding.enter_context(lock.held()):
                        raise self.lock_timeout_error()
                except self._backend.errors as error:
                    self._explain(error)
                yield
            return
        turn = self._turn(tree_id * (len(Duty) + 1) + duty)
        try:
            self._wait_for(turn, self.lock_timeout)
            yield
        finally:
            turn.release()

    def run_outside_transaction(self, statements: list[str]) -> None:
        """For housekeeping such as VACUUM, which no transaction may hold."""
        with self._transaction(Purpose.NO_TRANSACTION, self.lock_timeout) as tx:
            for statement in statements:
                self._backend.run_alone(tx, statement, self.lock_timeout)

    def close(self) -> None:
        self._backend.close()

    def lock_timeout_error(self) -> LockTimeoutError:
        return LockTimeoutError(
            f"another job kept {self.address} busy for {self.lock_timeout:g} s; "
            "try again, or raise --lock-timeout"
        )

    @contextmanager
    def _transaction(self, purpose: Purpose, timeout: float) -> Iterator[Transaction]:
        backend, lease, turn = self._backend, Lease(), None
        try:
            if self._has_one_connection or not (purpose is Purpose.READ or self.is_postgres):
                turn = self._turn()
                self._wait_for(turn, timeout)
            tx = backend.take(lease, timeout)
            backend.begin(tx, purpose, timeout)
            yield tx
            if purpose is Purpose.WRITE:
                job_locks.fence(backend, tx)
                backend.commit(tx, timeout)
            else:
                backend.require_unchanged(tx)
        except Exception as error:
            if lease.tx:  # A torn read shows itself as any kind of damage.
                backend.require_unchanged(lease.tx)
            if isinstance(error, backend.errors):
                self._explain(error)
            raise
        finally:
            try:
                self._end(lease, turn)
            except BaseException:  # Ctrl-C in there must not leave a lock held.
                self._end(lease, turn)
                raise

    def _end(self, lease: Lease, turn: Turn | None) -> None:
        try:
            self._backend.give_back(lease)
        finally:
            if turn:
                turn.release()

    def _turn(self, number: int = 0) -> Turn:
        return Turn(self.path or self._backend.engine.pool, number)

    def _wait_for(self, turn: Turn, timeout: float, *, creating: bool = False) -> None:
        if self.path and not self._is_known_writable:
            self._require_writable(self.path, creating)
        try:
            if not turn.acquire(timeout):
                raise self.lock_timeout_error()
        except OSError as error:
            raise StorageError(f"cannot use {self.path}-lock: {error.strerror}") from error

    def _require_writable(self, path: str, creating: bool) -> None:
        """Checked first, so that a job that cannot write leaves no lock file behind."""
        folder, exists = os.path.dirname(path), os.path.exists(path)
        if not (exists or creating):
            raise NotFoundError(f"there is no database at {self.address}")
        if not os.path.isdir(folder):
            raise StorageError(f"cannot create {self.address}: there is no folder {folder}")
        if exists and not os.access(path, os.W_OK):
            raise DeniedError(f"cannot write to {self.address}: the file is read-only")
        if not os.access(folder, os.W_OK):
            raise DeniedError(f"cannot write to {self.address}: its folder is read-only")
        self._is_known_writable = exists

    def _explain(self, error: Exception) -> NoReturn:
        cause = error.orig if isinstance(error, DBAPIError) and error.orig else error
        raise self._meaning(cause, getattr(error, "birchdb_address", self.address)) from cause

    def _meaning(self, error: BaseException, address: str) -> BirchDBError:
        code = getattr(error, "sqlstate", None) or getattr(error, "sqlite_errorname", "")
        said = first_line(error)
        if code == "55P03" or code.startswith("SQLITE_BUSY"):
            return self.lock_timeout_error()
        if code == "42501" and "birchdb_" in said and "owner" not in said:
            return DeniedError(
                f"{address}: {said}. birchdb's tables show single rows, so a role needs their "
                "owner's GRANT on them to run its commands"
            )
        if code in ("42501", "25006", "3F000") or code.startswith("SQLITE_READONLY"):
            return DeniedError(f"{address}: {said}")
        if "unsupported startup parameter" in said:
            return StorageError(f"{address}: {said}. A pooler takes no options=; see --schema")
        if code == "40P01":
            return ConflictError(
                f"{address}: this job and another session were waiting for each other, so its last "
                "step was undone; run it again"
            )
        if code == "SQLITE_NOTADB":
            return StorageError(f"{address} is not a SQLite database")
        if code.startswith("SQLITE_CORRUPT"):
            return CorruptionError(f"{address}: {said}; restore it from a backup")
        if code in ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE", "53100"):
            return StorageError(
                f"{address}: {said}. What was committed is kept; free some space and run again"
            )
        if code == "2BP01":
            dependents = str(error).partition("DETAIL:")[2].partition("HINT:")[0].strip()
            return ConflictError(
                f"nothing was dropped, since {'; '.join(dependents.splitlines()[:3])}; "
                "drop what depends on the tree first"
            )
        return StorageError(f"{address}: {said}")
