"""Writing a report whole or not at all, and never over data."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from birchdb.errors import InvalidValueError, StorageError

_SIDE_FILES = ("", "-wal", "-shm", "-journal", "-lock")
_OPENING = b"<!doctype html"


def require_harmless(path: str | os.PathLike[str], database: str | None) -> None:
    """Refuse the database, by any of its names, and any other file that is not a web page."""
    target = Path(os.path.realpath(path))
    for file in [database + ending for ending in _SIDE_FILES] if database else []:
        with suppress(OSError):
            if str(target) == file or target.samefile(file):
                raise InvalidValueError(f"{path} belongs to the database; name another file")
    if os.path.isdir(target):
        raise InvalidValueError(f"{path} is a folder; name a file, such as report.html")
    if os.path.isfile(target) and target.suffix.lower() not in (".html", ".htm"):
        with suppress(OSError), target.open("rb") as earlier:
            if earlier.read(len(_OPENING)).lower() in (b"", _OPENING):
                return
        raise InvalidValueError(f"{path} exists and is not a web page; name another file")


def save(page: str, path: str | os.PathLike[str]) -> None:
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device.
            Path(path).write_text(page, "utf-8")
        else:
            _replace(Path(os.path.realpath(path)), page)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error


def _replace(target: Path, page: str) -> None:
    draft = target.with_name(f".birchdb-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(page)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
