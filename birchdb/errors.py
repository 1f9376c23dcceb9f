"""Every error that birchdb raises. Each message names the cause and, if there is one, the cure."""

from importlib import import_module
from types import ModuleType


class BirchDBError(Exception):
    """A failure that birchdb can explain."""


class InvalidValueError(BirchDBError, ValueError):
    """An option or a data value that cannot be used."""


class SourceError(InvalidValueError):
    """A file, table or frame that cannot be read as asked."""


class NotFoundError(BirchDBError, LookupError):
    """A database, tree or run that does not exist."""


class ConflictError(BirchDBError):
    """A name is taken, or another job changed what this one relied on."""


class StorageError(BirchDBError):
    """The database could not be opened, read or written."""


class LockTimeoutError(StorageError):
    """Another writer held the lock for too long."""


class CorruptionError(StorageError):
    """Stored rows break an invariant."""


class MissingExtraError(BirchDBError, ImportError):
    """An optional dependency is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs {module}, from birchdb's '{extra}' extra; "
            f'in the birchdb source folder, run: pip install ".[{extra}]"'
        ) from error
