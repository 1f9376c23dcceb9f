"""Databases that last for one job: an empty one, and a moment of another."""

import copy
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

from sqlalchemy import create_engine
from sqlalchemy.pool import StaticPool

from birchdb.store.db.connection import Store
from birchdb.store.db.transaction import Transaction

_PULSE_SECONDS = 0.25


@contextmanager
def scratch_store() -> Iterator[Store]:
    """SQLite keeps it in a temporary file without a name, so not even a kill leaves any of it."""
    with closing(sqlite3.connect("", check_same_thread=False)) as connection:
        connection.execute("PRAGMA cache_size = -65536")
        engine = create_engine("sqlite://", creator=lambda: connection, poolclass=StaticPool)
        with closing(Store(engine)) as store:
            store.address = "the temporary database"
            yield store


@contextmanager
def held_still(store: Store) -> Iterator[Store]:
    """Every read of it sees one snapshot, whatever is written meanwhile."""
    if store._has_one_connection:  # Which a snapshot would keep from every other use.
        yield store
        return
    with store.read() as tx, ExitStack() as cleanup:
        still: Any = copy.copy(store)
        in_use = threading.RLock()
        still.read = partial(_step, tx, in_use)
        if store.may_end_idle_transactions:
            done = threading.Event()
            pulse = threading.Thread(
                target=_keep_alive, args=(tx, in_use, done), name="birchdb-pulse", daemon=True
            )
            pulse.start()
            cleanup.callback(pulse.join)
            cleanup.callback(done.set)
        yield still


def _keep_alive(tx: Transaction, in_use: Any, done: threading.Event) -> None:
    """A pooler has its own limit on idle transactions, which no setting of ours can lift."""
    while not done.wait(_PULSE_SECONDS):
        if in_use.acquire(blocking=False):
            try:
                with suppress(Exception):  # The next step will meet it too.
                    tx.new_cursor().execute("SELECT 1", prepare=False)
            finally:
                in_use.release()


@contextmanager
def _step(tx: Transaction, in_use: Any) -> Iterator[Transaction]:
    """It ends as a reading transaction does, without its settings and temporary views."""
    with in_use:
        tx.sql("SAVEPOINT birchdb_step")
        try:
            yield tx
        except Exception:
            with suppress(Exception):  # The first error is the one to report.
                _undo_step(tx)
            raise
        _undo_step(tx)


def _undo_step(tx: Transaction) -> None:
    tx.close_cursors()
    tx.sql("ROLLBACK TO birchdb_step")
    tx.sql("RELEASE birchdb_step")
