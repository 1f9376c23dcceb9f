"""Incremental BIRCH clustering whose CF-tree lives as rows in SQLite or PostgreSQL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from birchdb import forks as forks
from birchdb.errors import (
    BirchDBError,
    ConflictError,
    CorruptionError,
    InvalidValueError,
    LockTimeoutError,
    MissingExtraError,
    NotFoundError,
    SourceError,
    StorageError,
)

if TYPE_CHECKING:
    from birchdb.api.database import Database, connect
    from birchdb.api.tree import Tree
    from birchdb.cf.features import Features
    from birchdb.estimator import Birch as Birch
    from birchdb.results import Run

__version__ = "0.1.0"
__all__ = [
    "BirchDBError",
    "ConflictError",
    "CorruptionError",
    "Database",
    "Features",
    "InvalidValueError",
    "LockTimeoutError",
    "MissingExtraError",
    "NotFoundError",
    "Run",
    "SourceError",
    "StorageError",
    "Tree",
    "connect",
    "include_name",
]

# Loaded on first use, so that `birchdb --help` does not wait for SQLAlchemy or NumPy.
_HOMES = {
    "Birch": "estimator",
    "Database": "api.database",
    "Features": "cf.features",
    "Run": "results",
    "Tree": "api.tree",
    "connect": "api.database",
}


def include_name(name: str | None, type_: str, parent_names: Any) -> bool:
    """For a host's Alembic `context.configure`: has autogenerate pass over birchdb's tables."""
    return not (type_ == "table" and (name or "").startswith("birchdb_"))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'birchdb' has no attribute {name!r}")
    return getattr(import_module(f"birchdb.{_HOMES[name]}"), name)
