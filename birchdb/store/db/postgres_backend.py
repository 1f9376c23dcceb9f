"""Transactions on PostgreSQL, and finding out what became of a commit that got no answer."""

import os
import select
import time
import weakref
from contextlib import suppress

from sqlalchemy import URL, Engine, NullPool, SingletonThreadPool, StaticPool, create_engine

from birchdb.errors import InvalidValueError, StorageError, import_extra
from birchdb.store.db.backend import Backend, Lease, Purpose, backends, first_line
from birchdb.store.db.json_values import ENGINE_OPTIONS
from birchdb.store.db.transaction import Transaction

# With these, a server that has vanished is noticed within a minute.
_CONNECTION_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "keepalives_count": 3,
    "client_encoding": "utf8",
}
_BEGIN = {
    Purpose.READ: "BEGIN ISOLATION LEVEL REPEATABLE READ; {wait}",
    Purpose.WRITE: "BEGIN ISOLATION LEVEL READ COMMITTED; {wait}",
    Purpose.HOLD: "BEGIN ISOLATION LEVEL READ COMMITTED; {wait}; "
    "SET LOCAL idle_in_transaction_session_timeout = 0",
}
# A restart or a crash changes this, and may hand out again the id of a lost transaction.
_SERVER_LIFE = """SELECT concat(extract(epoch FROM pg_postmaster_start_time()), ' ',
    extract(epoch FROM pg_stat_get_bgwriter_stat_reset_time()))"""
_ENQUIRY_SECONDS = 5.0
_IDLE = 0  # libpq's PQTRANS_IDLE.

_connected: weakref.WeakSet[Transaction] = weakref.WeakSet()


class PostgresBackend(Backend):
    def __init__(self, target: URL | Engine, address: str) -> None:
        if isinstance(target, Engine):
            if (target.get_execution_options().get("schema_translate_map") or {}).get(None):
                raise InvalidValueError(
                    "birchdb does not follow schema_translate_map; choose the schema in the URL, "
                    "with ?options=-csearch_path=NAME"
                )
            if isinstance(target.pool, StaticPool | SingletonThreadPool):
                raise InvalidValueError(
                    "on PostgreSQL a job needs more than this Engine's one connection; pass its URL"
                )
            super().__init__(target, address, is_borrowed=True)
            return
        import_extra("psycopg", "postgres")
        defaults = {k: v for k, v in _CONNECTION_DEFAULTS.items() if k not in target.query}
        engine = create_engine(target, poolclass=NullPool, connect_args=defaults, **ENGINE_OPTIONS)
        super().__init__(engine, address, is_borrowed=False)

    def begin(self, tx: Transaction, purpose: Purpose, timeout: float) -> None:
        if purpose is Purpose.NO_TRANSACTION:
            return
        facts = tx.connection.info
        if purpose is Purpose.WRITE and "birchdb_server_life" not in facts:
            facts["birchdb_server_life"] = tx.scalar(_SERVER_LIFE)
        # Compiling a plan takes longer than any of birchdb's queries gains by it.
        wait = f"SET LOCAL lock_timeout = {max(int(timeout * 1000), 1)}; SET LOCAL jit = off"
        tx.new_cursor().execute(_BEGIN[purpose].format(wait=wait), prepare=False)

    def commit(self, tx: Transaction, timeout: float) -> None:
        facts = tx.connection.info
        tx.close_cursors()
        # This also fails if an error has aborted the transaction, which COMMIT would not.
        transaction = tx.with_deferred("SELECT pg_current_xact_id()::text")
        try:
            tx.new_cursor().execute("COMMIT", prepare=False)
        except self.errors as error:
            if not tx.driver.closed:  # The server answered, and it said no.
                raise
            fate = self._fate(transaction, facts["birchdb_server_life"])
            if fate == "aborted":
                raise StorageError(
                    f"{self.address}: {first_line(error)}. The commit did not take effect"
                ) from error
            if fate != "committed":
                raise self.uncertain_commit(error) from error

    def run_alone(self, tx: Transaction, statement: str, timeout: float) -> None:
        tx.sql(statement)

    def require_unchanged(self, tx: Transaction) -> None:
        """REPEATABLE READ sees to it."""

    def _fate(self, transaction: str, server_life: str) -> str | None:
        """Ask on another connection. None if there is no telling."""
        deadline = time.monotonic() + _ENQUIRY_SECONDS
        with suppress(*self.errors):
            lease = Lease()
            lease.tx = tx = self._connect(_ENQUIRY_SECONDS)
            try:
                query = "SELECT pg_xact_status(?::text::xid8)"
                while (fate := tx.scalar(query, [transaction])) == "in progress":
                    if time.monotonic() > deadline:
                        return None
                    time.sleep(0.01)
                is_ours = fate == "aborted" or tx.scalar(_SERVER_LIFE) == server_life
                return fate if is_ours else None
            finally:
                self.give_back(lease)
        return None

    def _connect(self, timeout: float) -> Transaction:
        while True:
            connection = self.engine.connect()
            tx = Transaction(connection, self.address)
            was_used = "birchdb_was_used" in connection.info
            if not was_used or self._is_fresh(tx):
                break
            self._disconnect(tx)  # It died in a borrowed Engine's pool.
        connection.info["birchdb_was_used"] = True
        _connected.add(tx)
        # SQLAlchemy undoes this when the connection returns to a borrowed Engine.
        connection.execution_options(isolation_level="AUTOCOMMIT").begin()
        return tx

    def _is_fresh(self, tx: Transaction) -> bool:
        """A server has nothing to tell an idle connection, except that it is closing it."""
        waiting = select.poll()
        waiting.register(tx.driver.fileno(), select.POLLIN)
        return not waiting.poll(0)

    def _roll_back(self, tx: Transaction) -> None:
        tx.deferred.clear()
        tx.hints.clear()
        try:
            if tx.driver.pgconn.transaction_status != _IDLE:
                tx.driver.rollback()
        finally:
            tx.close_cursors()


def _leave_parents_connections() -> None:
    """A child must not speak on these sockets, nor keep a killed parent's locks alive by them."""
    with open(os.devnull, "r+b") as nowhere:
        for tx in list(_connected):
            if not tx.driver.closed:
                os.dup2(nowhere.fileno(), tx.driver.fileno(), inheritable=False)
    for backend in list(backends):
        if isinstance(backend, PostgresBackend):
            backend.close_idle()
            backend.engine.dispose(close=False)


os.register_at_fork(after_in_child=_leave_parents_connections)
