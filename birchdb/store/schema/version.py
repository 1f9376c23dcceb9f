"""The format's version, which is checked before anything stored is decoded."""

import os
from pathlib import Path

from birchdb.errors import StorageError
from birchdb.store.db.dialects import dialect
from birchdb.store.db.transaction import Transaction

TABLE = "birchdb_version"
_PACKAGE = Path(__file__).resolve().parents[2]
# Inside the package once it is installed, and beside it in a checkout.
MIGRATIONS = (_PACKAGE if (_PACKAGE / "migrations").is_dir() else _PACKAGE.parent) / "migrations"
REVISIONS = sorted(name[:4] for name in os.listdir(MIGRATIONS / "versions") if name[:4].isdigit())


def stored(tx: Transaction) -> str | None:
    """None where birchdb has stored nothing yet."""
    if dialect(tx).describe(TABLE) is None:
        return None
    revision: str | None = tx.scalar(f"SELECT version_num FROM {TABLE}")
    if revision is not None:
        _require_known(revision)
    return revision


def require_latest(revision: str | None, address: str) -> None:
    if revision not in (None, REVISIONS[-1]):
        _require_known(revision)
        raise StorageError(f"{address} has the older format {revision}; run birchdb upgrade on it")


def _require_known(revision: str | None) -> None:
    if revision not in REVISIONS:
        raise StorageError(
            f"this database has format {revision}, from a newer birchdb; this one reads up to "
            f"{REVISIONS[-1]}. Nothing was changed; upgrade birchdb"
        )
