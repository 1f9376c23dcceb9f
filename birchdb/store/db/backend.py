"""What the two databases share: connections, kept between transactions and out of forks' way."""

import weakref
from abc import ABC, abstractmethod
from contextlib import suppress
from enum import Enum

from sqlalchemy import Engine
from sqlalchemy.exc import SQLAlchemyError

from birchdb.errors import StorageError
from birchdb.store.db.transaction import Transaction

_MOST_IDLE = 4


class Purpose(Enum):
    READ = "read"
    WRITE = "write"
    NO_TRANSACTION = "no transaction"


class Lease:
    """One use of a connection. Ending it twice is safe, so an end cut short can be repeated."""

    tx: Transaction | None = None


class Backend(ABC):
    """Transactions are begun and ended on the driver: SQLAlchemy's own cost more than an insert."""

    path: str | None = None

    def __init__(self, engine: Engine, address: str, *, is_borrowed: bool) -> None:
        self.engine = engine
        self.address = address
        self.is_borrowed = is_borrowed
        self.errors = (engine.dialect.loaded_dbapi.Error, SQLAlchemyError)
        self.idle: list[Transaction] = []
        self._is_closed = False
        backends.add(self)

    def take(self, lease: Lease, timeout: float) -> Transaction:
        """A connection with no transaction open. `give_back` must follow, even if this fails."""
        if self._is_closed:
            raise StorageError(f"{self.address} has been closed; connect again")
        while (tx := self._pop_idle()) and not self._is_fresh(tx):
            self._disconnect(tx)
        lease.tx = tx = tx or self._connect(timeout)
        return tx

    def give_back(self, lease: Lease) -> None:
        """Roll back what is uncommitted, without hiding an error that may have led here."""
        if (tx := lease.tx) is None:
            return
        try:
            self._roll_back(tx)
            if tx.connection.invalidated or not self._may_keep(tx):
                tx.connection.close()
            else:
                lease.tx = None
                self.idle.append(tx)
        except self.errors:
            self._disconnect(tx)
        lease.tx = None

    def close_idle(self) -> None:
        while tx := self._pop_idle():
            self._disconnect(tx)

    def close(self) -> None:
        self._is_closed = True
        self.close_idle()

    def uncertain_commit(self, error: Exception) -> StorageError:
        return StorageError(
            f"{self.address}: {first_line(error)}. This was during a commit, which may or may not "
            "have taken effect, though never in part. It is safe to run a job again; before "
            "repeating an insert or a forget by value, look at the tree's n"
        )

    def _pop_idle(self) -> Transaction | None:
        try:
            return self.idle.pop()
        except IndexError:
            return None

    def _may_keep(self, tx: Transaction) -> bool:
        return not (self.is_borrowed or self._is_closed) and len(self.idle) < _MOST_IDLE

    def _disconnect(self, tx: Transaction) -> None:
        with suppress(*self.errors):
            tx.connection.invalidate()
            tx.connection.close()

    @abstractmethod
    def begin(self, tx: Transaction, purpose: Purpose, timeout: float) -> None: ...

    @abstractmethod
    def commit(self, tx: Transaction, timeout: float) -> None: ...

    @abstractmethod
    def run_alone(self, tx: Transaction, statement: str, timeout: float) -> None:
        """Run a statement outside any transaction."""

    @abstractmethod
    def require_unchanged(self, tx: Transaction) -> None:
        """Raise if what was read may not have been one snapshot."""

    @abstractmethod
    def _connect(self, timeout: float) -> Transaction: ...

    @abstractmethod
    def _is_fresh(self, tx: Transaction) -> bool:
        """Whether an idle connection still leads to the database."""

    @abstractmethod
    def _roll_back(self, tx: Transaction) -> None: ...


backends: weakref.WeakSet[Backend] = weakref.WeakSet()


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
