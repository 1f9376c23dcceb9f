"""Somewhere to keep what was parsed, so that a source is read once and checked before any write."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Generic, TypeVar

from birchdb.errors import StorageError

Item = TypeVar("Item")
_MEMORY_BYTES = 8 * 2**20


class Spool(Generic[Item]):
    """A list on disk, in a file that has no name, so that not even a kill leaves it behind."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        self._offsets = [0]

    def append(self, item: Item) -> None:
        try:
            self._file.seek(self._offsets[-1])
            pickle.dump(item, self._file, protocol=5)
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"cannot keep the parsed rows in {tempfile.gettempdir()}: {error.strerror}; "
                "free some space, or set TMPDIR"
            ) from error
        self._offsets.append(self._file.tell())

    def __iter__(self) -> Iterator[Item]:
        for offset in self._offsets[:-1]:
            self._file.seek(offset)
            yield pickle.load(self._file)

    def close(self) -> None:
        with suppress(OSError):  # What a full disk left unwritten is no longer wanted.
            self._file.close()
