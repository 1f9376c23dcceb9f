"""The schema's version, and bringing it up to date. Alembic is imported only to migrate."""

from pathlib import Path

from birchdb.errors import StorageError
from birchdb.store.db.connection import Store
from birchdb.store.db.lock_file import Turn
from birchdb.store.db.transaction import Transaction

VERSION_TABLE = "birchdb_version"
REVISIONS = ("0001",)
_LOCK_SPACE = 0x62697263  # "birc"


def lock_in_schema(tx: Transaction, name: str) -> None:
    """A named lock until the transaction ends. On SQLite, a writer is alone already."""
    if tx.is_postgres:
        key = "hashtext(concat(current_schema(), ' ', ?::text))"
        tx.sql(f"SELECT pg_advisory_xact_lock({_LOCK_SPACE}, {key})", [name])


def require_latest(revision: str) -> None:
    if revision != REVISIONS[-1]:
        _require_known(revision)
        raise StorageError(f"this database has the older format {revision}; run birchdb upgrade")


def _require_known(revision: str) -> None:
    if revision not in REVISIONS:
        raise StorageError(
            f"this database has format {revision}, from a newer birchdb; this one reads up to "
            f"{REVISIONS[-1]}. Nothing was changed; upgrade birchdb"
        )


def _revision(tx: Transaction) -> str | None:
    if tx.is_postgres:
        # Not to_regclass: its cache can miss a table made while this transaction waited.
        query = "SELECT 1 FROM pg_tables WHERE tablename = ? AND schemaname = current_schema()"
    else:
        query = "SELECT 1 FROM sqlite_master WHERE name = ?"
    if not tx.scalar(query, [VERSION_TABLE]):
        return None
    revision: str | None = tx.scalar(f"SELECT version_num FROM {VERSION_TABLE}")
    if revision is not None:
        _require_known(revision)
    return revision


def stored_revision(store: Store) -> str | None:
    """None where birchdb has stored nothing yet."""
    if not store.exists():
        return None
    with store.read() as tx:
        return _revision(tx)


def upgrade(store: Store) -> str | None:
    """Create or migrate the schema in one transaction, and return the revision it had."""
    before = stored_revision(store)
    if before == REVISIONS[-1]:
        return before
    from alembic import command
    from alembic.config import Config

    config = Config()
    package = Path(__file__).resolve().parents[2]
    installed, in_checkout = package / "migrations", package.parent / "migrations"
    location = str(installed if installed.is_dir() else in_checkout)
    config.set_main_option("script_location", location.replace("%", "%%"))
    store.create_file()
    with store.write() as tx:
        lock_in_schema(tx, "migration")
        revision = _revision(tx)
        if revision == REVISIONS[-1]:
            return before
        if revision and tx.is_postgres:  # Every transaction on a tree reads this table first.
            tx.sql(f"LOCK TABLE {VERSION_TABLE}")
        config.attributes["connection"] = tx.connection
        config.attributes["schema"] = (
            tx.scalar("SELECT current_schema()::text") if tx.is_postgres else None
        )
        turn = Turn(command)  # Alembic keeps its context in module globals.
        try:
            if not turn.acquire(store.lock_timeout):
                raise store.lock_timeout_error()
            command.upgrade(config, "head")
        finally:
            turn.release()
    return before
