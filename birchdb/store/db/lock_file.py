"""Locks that are taken in turns, by threads and by the processes that share a SQLite file.

SQLite's own lock does not queue, so a busy writer starves the rest, and up to 3.51.2 a commit
that races another connection's checkpoint can corrupt the log. Writers take a lock here first.
"""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Hashable
from contextlib import suppress

_SHORTEST_PAUSE = 0.0001
_LONGEST_PAUSE = 0.004

# A process's own record locks never block it, so its threads settle matters here.
_holders: dict[tuple[Hashable, int], "Turn"] = {}
# One descriptor a file, since closing any would release all the process's locks on it.
_files: dict[str, tuple[int, set["Turn"]]] = {}
_files_lock = threading.RLock()


def _forget_parents_locks() -> None:
    global _files_lock
    _holders.clear()
    for descriptor, _ in _files.values():
        os.close(descriptor)
    _files.clear()
    _files_lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_parents_locks)


class Turn:
    """One holding of a numbered lock. A `subject` that is a path is locked across processes.

    `release` is safe however far `acquire` came, so Ctrl-C cannot leave the lock held.
    """

    def __init__(self, subject: Hashable, number: int = 0) -> None:
        self._subject = subject
        self._gate, self._lock = 2 * number, 2 * number + 1
        self._descriptor: int | None = None

    def acquire(self, timeout: float) -> bool:
        """The next in line holds a gate while it waits, so the holder cannot cut back in."""
        deadline = time.monotonic() + timeout
        if isinstance(self._subject, str):
            with _files_lock:
                if self._subject not in _files:
                    _files[self._subject] = _open(self._subject), set()
                self._descriptor, users = _files[self._subject]
                users.add(self)
        # All who wait for the gate ask equally often, or newcomers would overtake the others.
        if not self._take(self._gate, deadline, _LONGEST_PAUSE):
            return False
        is_held = self._take(self._lock, deadline, _SHORTEST_PAUSE)
        self._give(self._gate)
        return is_held

    def release(self) -> None:
        try:
            self._release()
        except BaseException:  # Such as Ctrl-C.
            self._release()
            raise

    def _release(self) -> None:
        self._give(self._gate)
        self._give(self._lock)
        if isinstance(self._subject, str):
            with _files_lock:
                descriptor, users = _files.get(self._subject, (0, set()))
                if self in users:
                    users.remove(self)
                    if not users:
                        del _files[self._subject]
                        os.close(descriptor)

    def _take(self, byte: int, deadline: float, pause: float) -> bool:
        key = self._subject, byte
        while _holders.setdefault(key, self) is not self or not self._lock_byte(byte):
            if time.monotonic() >= deadline:
                return False
            time.sleep(pause)
            pause = min(1.3 * pause, _LONGEST_PAUSE)
        return True

    def _lock_byte(self, byte: int) -> bool:
        if self._descriptor is None:
            return True
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            return False
        return True

    def _give(self, byte: int) -> None:
        key = self._subject, byte
        if _holders.get(key) is self:
            if self._descriptor is not None:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, byte)
            del _holders[key]


def _open(database: str) -> int:
    path = f"{database}-lock"
    while True:
        try:
            return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        except FileNotFoundError:
            with suppress(FileExistsError):
                return _create(path, database)
        except PermissionError:
            if not os.access(database, os.W_OK):
                raise
            _remove_if_unused(path)


def _create(path: str, database: str) -> int:
    """Like SQLite's own side files, it takes the database's owner and permissions."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
    with suppress(OSError):
        status = os.stat(database)
        os.fchmod(descriptor, status.st_mode & 0o666)
        os.fchown(descriptor, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
    return descriptor


def _remove_if_unused(path: str) -> None:
    """The database has been shared or handed over since its lock file was made."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            raise PermissionError(errno.EACCES, "another user's job holds it", path) from None
        os.unlink(path)
