"""Each database's own upkeep, kept to birchdb's tables."""

from birchdb.store.db.connection import Store
from birchdb.store.db.transaction import Transaction


def tidy(store: Store) -> None:
    with store.read() as tx:
        statements = _for_postgres(tx) if tx.is_postgres else _for_sqlite(tx)
    store.run_outside_transaction(statements)


def _for_postgres(tx: Transaction) -> list[str]:
    query = """SELECT format('%I.%I', schemaname, tablename) FROM pg_tables
        WHERE schemaname = ? AND starts_with(tablename, 'birchdb_')"""
    names = ", ".join(row[0] for row in tx.sql(query, [tx.schema]))
    return [f"VACUUM (ANALYZE, SKIP_LOCKED, TRUNCATE false) {names}"] if names else []


def _for_sqlite(tx: Transaction) -> list[str]:
    # VACUUM rewrites the whole file and may renumber rowids, so a shared file is left alone.
    is_shared = tx.scalar(
        """SELECT 1 FROM sqlite_master WHERE type = 'table'
        AND name NOT GLOB 'birchdb_*' AND name NOT GLOB 'sqlite_*'"""
    )
    is_mostly_free = 2 * tx.scalar("PRAGMA freelist_count") > tx.scalar("PRAGMA page_count")
    return ["VACUUM"] * (is_mostly_free and not is_shared) + ["PRAGMA wal_checkpoint(PASSIVE)"]
