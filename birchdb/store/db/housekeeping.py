"""Each database's own upkeep, kept to birchdb's tables."""

from birchdb.store.db.connection import Store
from birchdb.store.db.transaction import Transaction, quote


def tidy(store: Store) -> None:
    with store.read() as tx:
        statements = _for_postgres(tx) if tx.is_postgres else _for_sqlite(tx)
    store.run_outside_transaction(statements)


def _for_postgres(tx: Transaction) -> list[str]:
    query = """SELECT relname::text FROM pg_class
        WHERE relkind = 'r' AND starts_with(relname, 'birchdb_') AND pg_table_is_visible(oid)"""
    names = ", ".join(quote(row[0]) for row in tx.sql(query))
    return [f"VACUUM (ANALYZE, SKIP_LOCKED, TRUNCATE false) {names}"] if names else []


def _for_sqlite(tx: Transaction) -> list[str]:
    # VACUUM rewrites the whole file and may renumber rowids, so a shared file is left alone.
    is_shared = tx.scalar(
        """SELECT 1 FROM sqlite_master WHERE type = 'table'
        AND name NOT GLOB 'birchdb_*' AND name NOT GLOB 'sqlite_*'"""
    )
    is_mostly_free = 2 * tx.scalar("PRAGMA freelist_count") > tx.scalar("PRAGMA page_count")
    return ["VACUUM"] * (is_mostly_free and not is_shared) + ["PRAGMA wal_checkpoint(PASSIVE)"]
