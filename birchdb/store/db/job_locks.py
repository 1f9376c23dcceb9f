"""A lock on PostgreSQL that outlasts transactions, and so needs none open and no session.

Invariants:

1. The lock is a row of birchdb_locks. Its holder is the job whose token is in that row.
2. A rival takes the row only when the holder seems dead: it has stopped renewing the row, its
   connection to the server has gone, or its process on the rival's machine has.
3. Every commit of the holder renews the row, and is rolled back if the token is another's. So a
   holder that only seemed dead can commit nothing, and being wrong in 2 loses no data.
"""

import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from birchdb.errors import ConflictError, InvalidValueError, StorageError
from birchdb.store.db.backend import Backend, Lease
from birchdb.store.db.postgres_backend import PostgresBackend
from birchdb.store.db.transaction import Transaction

LIFE_SECONDS = 15.0
_RENEWALS_PER_LIFE = 5
_LONGEST_PAUSE = 0.05

_of_this_job: ContextVar[tuple["JobLock", ...]] = ContextVar("job locks", default=())
_live_tokens: set[int] = set()


def fence(backend: Backend, tx: Transaction) -> None:
    """Just before a commit. Until then, the row's own lock keeps any rival from taking it."""
    for lock in _of_this_job.get():
        if lock.backend is backend and not tx.sql(lock.renewal()).rowcount:
            raise _lost()


def _lost() -> ConflictError:
    return ConflictError(
        "this job was out of touch with the server for so long that another took its lock. "
        "It has written nothing since; run it again"
    )


class JobLock:
    def __init__(self, backend: PostgresBackend, tree_id: int, duty: int, timeout: float) -> None:
        self.backend = backend
        self._timeout = timeout
        self._key = f"{tree_id}, {duty}"
        self._token = secrets.randbits(63)
        self._mine = f"(tree_id, duty, token) = ({self._key}, {self._token})"
        self._lease = Lease()
        self._may_have_row = False

    @contextmanager
    def held(self) -> Iterator[bool]:
        """Gives False if the wait ran out."""
        outer, done = _of_this_job.get(), threading.Event()
        keeper = threading.Thread(target=self._keep, args=[done], name="birchdb-lock", daemon=True)
        try:
            _live_tokens.add(self._token)
            if is_held := self._acquire():
                _of_this_job.set((*outer, self))
                keeper.start()
            yield is_held
        except InvalidValueError as error:  # What it refused may be a rival's doing.
            done.set()
            if keeper.is_alive():
                keeper.join()
            if self._is_lost():
                raise _lost() from error
            raise
        finally:
            _of_this_job.set(outer)
            _live_tokens.discard(self._token)
            done.set()
            if keeper.is_alive():
                keeper.join()
            self._release()

    def renewal(self) -> str:
        return f"UPDATE birchdb_locks SET expires_at = {_expiry()} WHERE {self._mine}"

    def _acquire(self) -> bool:
        deadline, pause, dead = time.monotonic() + self._timeout, 0.001, -1
        while True:
            tx, self._may_have_row = self._connection(), True
            ((token, machine, process),) = self._send(
                tx,
                f"""INSERT INTO birchdb_locks AS l VALUES ({self._key}, {self._token}, {_expiry()},
                    {self._server_pid(tx)}, '{_machine()}', {os.getpid()})
                ON CONFLICT (tree_id, duty) DO UPDATE
                SET (token, expires_at, server_pid, machine, client_pid) = (excluded.token,
                    excluded.expires_at, excluded.server_pid, excluded.machine, excluded.client_pid)
                WHERE l.token = {dead} OR l.expires_at < clock_timestamp()
                    OR NOT EXISTS (SELECT FROM pg_stat_get_activity(l.server_pid));
                SELECT token, machine, client_pid FROM birchdb_locks
                WHERE (tree_id, duty) = ({self._key})""",
            )
            if token == self._token:
                return True
            if machine and machine == _machine() and _has_ended(process, token):
                dead = token
            elif time.monotonic() >= deadline:
                return False
            else:
                time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))

    def _keep(self, done: threading.Event) -> None:
        while not done.wait(LIFE_SECONDS / _RENEWALS_PER_LIFE):
            with suppress(StorageError, *self.backend.errors):  # The next may get through.
                tx = self._connection()
                self._send(
                    tx,
                    f"""UPDATE birchdb_locks SET expires_at = {_expiry()},
                    server_pid = {self._server_pid(tx)} WHERE {self._mine}""",
                )

    def _is_lost(self) -> bool:
        for _ in range(2):  # Again on a new connection, if need be.
            with suppress(StorageError, *self.backend.errors):
                query = f"SELECT 1 FROM birchdb_locks WHERE {self._mine}"
                return not self._send(self._connection(), query)
        return False

    def _release(self) -> None:
        try:
            # Again on a new connection, if need be. Failing that, it lapses by itself.
            for _ in range(2 * self._may_have_row):
                with suppress(StorageError, *self.backend.errors):
                    self._send(self._connection(), f"DELETE FROM birchdb_locks WHERE {self._mine}")
                    break
        finally:
            self.backend.give_back(self._lease)

    def _connection(self) -> Transaction:
        return self._lease.tx or self.backend.take(self._lease, self._timeout)

    def _server_pid(self, tx: Transaction) -> str:
        """Behind a pooler, no process of the server is ours."""
        return "pg_backend_pid()" if self.backend.is_direct(tx) else "NULL"

    def _send(self, tx: Transaction, statements: str) -> list[Any]:
        try:
            return self.backend.commit_at_once(tx, statements, self._timeout)
        except BaseException:
            self.backend.give_back(self._lease)
            raise


def _expiry() -> str:
    return f"clock_timestamp() + interval '{LIFE_SECONDS} s'"


@cache
def _machine() -> str:
    """What processes that see each other's ids have in common. Empty where there is no telling."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return ""


def _has_ended(process: int, token: int) -> bool:
    if process == os.getpid():
        return token not in _live_tokens
    try:
        os.kill(process, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
