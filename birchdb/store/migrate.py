"""The schema's version, and bringing it up to date. Alembic is imported only to migrate."""

import threading
from importlib.resources import files

from birchdb.errors import StorageError
from birchdb.store.connection import Store
from birchdb.store.transaction import Transaction

VERSION_TABLE = "birchdb_version"
REVISIONS = ("0001",)
_MIGRATION_LOCK = 0x6269726368  # "birch"

# Alembic keeps its context in module globals.
_alembic_lock = threading.Lock()


def _revision(tx: Transaction) -> str | None:
    if tx.is_postgres:
        # Not to_regclass: its cache can miss a table made while this transaction waited.
        query = "SELECT 1 FROM pg_tables WHERE tablename = ? AND schemaname = current_schema()"
    else:
        query = "SELECT 1 FROM sqlite_master WHERE name = ?"
    if not tx.scalar(query, [VERSION_TABLE]):
        return None
    revision: str | None = tx.scalar(f"SELECT version_num FROM {VERSION_TABLE}")
    if revision is not None and revision not in REVISIONS:
        raise StorageError(
            f"this database has format {revision}, from a newer birchdb; this one reads up to "
            f"{REVISIONS[-1]}. Nothing was changed; upgrade birchdb"
        )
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
    location = str(files("birchdb.migrations"))
    config.set_main_option("script_location", location.replace("%", "%%"))
    store.create_file()
    with _alembic_lock, store.write() as tx:
        if tx.is_postgres:
            tx.sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
        if _revision(tx) != REVISIONS[-1]:
            config.attributes["connection"] = tx.connection
            command.upgrade(config, "head")
    return before
