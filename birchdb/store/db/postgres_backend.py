"""Transactions on PostgreSQL, and finding out what became of a commit that got no answer.

Behind a pooler each transaction may get another session, so there each brings its own settings
and prepares no statement. Only a connection that is known to be direct does either just once.
"""

import os
import select
import time
import weakref
from contextlib import suppress
from typing import Any

from sqlalchemy import URL, Engine, NullPool, SingletonThreadPool, StaticPool, create_engine

from birchdb.errors import InvalidValueError, StorageError, import_extra
from birchdb.store.db import grants
from birchdb.store.db.addresses import libpq_parameters
from birchdb.store.db.backend import Backend, Lease, Purpose, backends, first_line
from birchdb.store.db.json_values import ENGINE_OPTIONS
from birchdb.store.db.transaction import Transaction, quote

# With these, a server that has vanished is noticed within a minute.
_CONNECTION_DEFAULTS = {
    "connect_timeout": 10,
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "keepalives_count": 3,
    "client_encoding": "utf8",
}
_OLDEST_SERVER = 13
_SETTINGS = {
    # Keys are compared as text, so their spelling must not follow the role's taste.
    "TimeZone": "UTC",
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "extra_float_digits": "1",
    "bytea_output": "hex",
    "standard_conforming_strings": "on",
    "synchronize_seqscans": "off",  # Rows without a key are known by their order.
    "cursor_tuple_fraction": "1",
    "jit": "off",  # Compiling a plan takes longer than any of birchdb's queries gains by it.
    # A job's length follows from its rows, and only lock_timeout limits its waiting.
    "statement_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
}
_NEWER_TIMEOUTS = {"idle_session_timeout": 14, "transaction_timeout": 17}  # Since which version.
# The first schema of the path. But one that is there only as "$user" does not hide the next.
_HOME = """SELECT current_schemas(false)::text[], coalesce(?::text, (
        SELECT s.nspname::text FROM pg_class c JOIN pg_namespace s ON s.oid = c.relnamespace
        WHERE c.oid = to_regclass('birchdb_version') AND has_table_privilege(c.oid, 'SELECT')
            AND current_schema() = current_user
            AND strpos(current_setting('search_path'), '$user') > 0
    ), current_schema()::text)"""
# A restart or a crash changes this, and may hand out again the id of a lost transaction.
_SERVER_LIFE = """SELECT concat(extract(epoch FROM pg_postmaster_start_time()), ' ',
    extract(epoch FROM pg_stat_get_bgwriter_stat_reset_time()))"""
_LAST_QUERY = f"SELECT pg_current_xact_id()::text, {grants.CREATIONS}"
_ENQUIRY_SECONDS = 5.0
_IDLE = 0  # libpq's PQTRANS_IDLE.

_connected: weakref.WeakSet[Transaction] = weakref.WeakSet()


class PostgresBackend(Backend):
    def __init__(self, target: URL | Engine, address: str, schema: str | None) -> None:
        self._schema = schema
        self._reported: set[str] = set()
        self._settings: list[str] = []  # Known after the first connection.
        if isinstance(target, Engine):
            if (target.get_execution_options().get("schema_translate_map") or {}).get(None):
                raise InvalidValueError(
                    "birchdb does not follow schema_translate_map; pass schema=NAME to connect"
                )
            if isinstance(target.pool, StaticPool | SingletonThreadPool):
                raise InvalidValueError(
                    "on PostgreSQL a job needs more than this Engine's one connection; pass its URL"
                )
            super().__init__(target, address, is_borrowed=True)
            return
        import_extra("psycopg", "postgres")
        engine = create_engine(
            "postgresql+psycopg://",
            poolclass=NullPool,
            connect_args=_CONNECTION_DEFAULTS | libpq_parameters(target),
            use_native_hstore=False,
            **ENGINE_OPTIONS,
        )
        super().__init__(engine, address, is_borrowed=False)

    def begin(self, tx: Transaction, purpose: Purpose, timeout: float) -> None:
        if purpose is Purpose.NO_TRANSACTION:
            return
        facts = tx.connection.info
        if purpose is Purpose.WRITE and "birchdb_server_life" not in facts:
            facts["birchdb_server_life"] = tx.scalar(_SERVER_LIFE)
        isolation = "REPEATABLE READ" if purpose is Purpose.READ else "READ COMMITTED"
        begin = self._beginning(tx, isolation, timeout)
        # To take it for 0 is always safe, and at worst costs the commit a search in vain.
        if purpose is Purpose.WRITE and (facts.get("birchdb_creations") or not self.is_direct(tx)):
            ((facts["birchdb_creations"],),) = _last_rows(tx, f"{begin}; SELECT {grants.CREATIONS}")
        else:
            tx.new_cursor().execute(begin, prepare=False)

    def commit_at_once(self, tx: Transaction, statements: str, timeout: float) -> list[Any]:
        """A transaction in one exchange, which a crash may undo. Returns its last query's rows."""
        begin = self._beginning(tx, "READ COMMITTED", timeout)
        return _last_rows(tx, f"{begin}; SET LOCAL synchronous_commit = off; {statements}; COMMIT")

    def is_direct(self, tx: Transaction) -> bool:
        return bool(tx.connection.info["birchdb_is_direct"])

    def _beginning(self, tx: Transaction, isolation: str, timeout: float) -> str:
        begin = f"BEGIN ISOLATION LEVEL {isolation}"
        if timeout == tx.connection.info.get("birchdb_session_timeout"):
            return begin
        return f"{begin}; {self._setting('LOCAL', timeout)}"

    def _setting(self, scope: str, timeout: float) -> str:
        settings = [f"lock_timeout = {max(int(timeout * 1000), 1)}", *self._settings]
        return "; ".join(f"SET {scope} {setting}" for setting in settings)

    def commit(self, tx: Transaction, timeout: float) -> None:
        facts = tx.connection.info
        tx.close_cursors()
        # This also fails if an error has aborted the transaction, which COMMIT would not.
        transaction, creations = tx.with_deferred(_LAST_QUERY)
        if creations != (facts.get("birchdb_creations") or 0):
            grants.before_commit(tx)
        facts["birchdb_creations"] = creations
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
        try:
            tx.sql(statement)
        except self.errors as error:
            # Behind a pooler it cannot shed statement_timeout. Autovacuum will do the same work.
            if getattr(error, "sqlstate", None) != "57014":
                raise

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
            was_used = "birchdb_is_direct" in connection.info
            if not was_used or self._is_fresh(tx):
                break
            self._disconnect(tx)  # It died in a borrowed Engine's pool.
        _connected.add(tx)
        # SQLAlchemy undoes this when the connection returns to a borrowed Engine.
        connection.execution_options(isolation_level="AUTOCOMMIT").begin()
        try:
            self._settle_in(tx, timeout)
        except BaseException:
            self._disconnect(tx)
            raise
        return tx

    def _settle_in(self, tx: Transaction, timeout: float) -> None:
        facts, driver = tx.connection.info, tx.driver
        if "birchdb_is_direct" not in facts:
            # A pooler makes up the process id that it gives a client.
            ((process,),) = _last_rows(tx, "SELECT pg_backend_pid()")
            facts["birchdb_is_direct"] = process == driver.info.backend_pid
        if not self.is_direct(tx):  # For good: a borrowed connection's own would fail there too.
            driver.prepare_threshold = None
        self._settings = self._settings or self._choose_settings(tx)
        tx.schema, tx.reported = self._schema, self._reported
        if self.is_direct(tx) and not self.is_borrowed:
            _last_rows(tx, self._setting("SESSION", timeout))
            facts["birchdb_session_timeout"] = timeout

    def _choose_settings(self, tx: Transaction) -> list[str]:
        if (server := tx.driver.info.server_version // 10_000) < _OLDEST_SERVER:
            raise StorageError(
                f"{self.address} is PostgreSQL {server}; birchdb needs {_OLDEST_SERVER} or newer"
            )
        path, schema = tx.sql(_HOME, [self._schema]).fetchone()
        usable = "SELECT has_schema_privilege(oid, 'USAGE') FROM pg_namespace WHERE nspname = ?"
        if self._schema and tx.scalar(usable, [schema]) is False:  # The path would pass over it.
            raise StorageError(f"{self.address}: permission denied for schema {schema}")
        self._schema = schema
        search = ", ".join(map(quote, dict.fromkeys([schema] * bool(schema) + path))) or "''"
        wanted = _SETTINGS | {
            name: "0" for name, since in _NEWER_TIMEOUTS.items() if server >= since
        }
        return [f"search_path = {search}", *(f"{name} = '{wanted[name]}'" for name in wanted)]

    def _is_fresh(self, tx: Transaction) -> bool:
        """A server has nothing to tell an idle connection, except that it is closing it."""
        waiting = select.poll()
        waiting.register(tx.driver.fileno(), select.POLLIN)
        return not waiting.poll(0)

    def _roll_back(self, tx: Transaction) -> None:
        tx.deferred.clear()
        tx.hints.clear()
        tx.granted_on_purpose.clear()
        try:
            if tx.driver.pgconn.transaction_status != _IDLE:
                tx.driver.rollback()
        finally:
            tx.close_cursors()


def _last_rows(tx: Transaction, script: str) -> list[Any]:
    """Send several statements in one exchange, and return the last query's rows."""
    cursor = tx.new_cursor().execute(script, prepare=False)
    rows: list[Any] = []
    while True:
        rows = cursor.fetchall() if cursor.rownumber is not None else rows
        if not cursor.nextset():
            return rows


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
