"""Somewhere to keep what was parsed, so that a source is read once and checked before any write."""

import mmap
import pickle
import tempfile
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO, Generic, TypeVar

import numpy as np

from birchdb.arrays import Floats
from birchdb.errors import StorageError
from birchdb.sources.interface import Batch

Item = TypeVar("Item")
_MEMORY_BYTES = 8 * 2**20
# Linux backs a larger write with huge pages, which a virtual machine can be slow to supply.
_BYTES_PER_WRITE = 2**18
_MAPPING = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)


def _scratch_file() -> IO[bytes]:
    """It has no name, so that not even a kill leaves it behind."""
    return tempfile.SpooledTemporaryFile(_MEMORY_BYTES)


@contextmanager
def _appending(file: IO[bytes]) -> Iterator[None]:
    try:
        file.seek(0, 2)
        yield
        file.flush()
    except OSError as error:
        raise StorageError(
            f"cannot keep the parsed rows in {tempfile.gettempdir()}: {error.strerror}; "
            "free some space, or set TMPDIR"
        ) from error


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # What a full disk left unwritten is no longer wanted.
        file.close()


class Spool(Generic[Item]):
    """A list on disk."""

    def __init__(self) -> None:
        self._file = _scratch_file()
        self._offsets = [0]

    def append(self, item: Item) -> None:
        with _appending(self._file):
            pickle.dump(item, self._file, protocol=5)
        self._offsets.append(self._file.tell())

    def __getitem__(self, position: int) -> Item:
        self._file.seek(self._offsets[position])
        item: Item = pickle.load(self._file)
        return item

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self._offsets) - 1))

    def close(self) -> None:
        _discard(self._file)


class RowSpool:
    """Rows on disk, to read back in any ranges. Numbers lie flat, so that no range is joined."""

    def __init__(self) -> None:
        self.starts = [0]  # Of each batch, and of the next.
        self._numbers = _scratch_file()
        self._width = 0
        self._rest: Spool[Batch] = Spool()
        self._last_read: tuple[int, Batch] | None = None

    def append(self, batch: Batch) -> None:
        if batch.values.dtype != object:
            self._width = batch.values.shape[1]
            with _appending(self._numbers):
                data = batch.values.ravel().view(np.uint8).data
                for start in range(0, len(data), _BYTES_PER_WRITE):
                    self._numbers.write(data[start : start + _BYTES_PER_WRITE])
            batch = replace(batch, values=np.empty((len(batch), 0)))
        self._rest.append(batch)
        self.starts.append(self.starts[-1] + len(batch))

    def rows(self, start: int, stop: int) -> Batch:
        """At least one."""
        starts = self.starts
        rest = Batch.joined(
            [
                self._part(part)[max(start - starts[part], 0) : stop - starts[part]]
                for part in range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
            ]
        )
        if not self._width:
            return rest
        values = self._stored(start * self._width, (stop - start) * self._width)
        return replace(rest, values=values.reshape(-1, self._width))

    def without_numbers(self) -> Iterator[Batch]:
        return iter(self._rest)

    def _stored(self, first: int, count: int) -> Floats:
        """Read-only. From a file they are mapped, which spares a copy, for as long as they live."""
        offset, size = 8 * first, 8 * count
        if self._numbers.seek(0, 2) <= _MEMORY_BYTES:
            self._numbers.seek(offset)
            return np.frombuffer(self._numbers.read(size))
        slack = offset % mmap.ALLOCATIONGRANULARITY
        window = mmap.mmap(
            self._numbers.fileno(), slack + size, _MAPPING, mmap.PROT_READ, offset=offset - slack
        )
        return np.frombuffer(window, offset=slack)

    def _part(self, position: int) -> Batch:
        if not self._last_read or self._last_read[0] != position:
            self._last_read = position, self._rest[position]
        return self._last_read[1]

    def close(self) -> None:
        _discard(self._numbers)
        self._rest.close()
