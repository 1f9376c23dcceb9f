"""Locks between the threads and processes that share a SQLite file.

SQLite's own lock does not queue, so a busy writer starves the rest, and up to 3.51.2 a commit
that races another connection's checkpoint can corrupt the log. Writers take a lock here first.
"""

import errno
import fcntl
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_POLL_SECONDS = 0.002


class _SharedFile:
    """One descriptor a process, since closing any would release all its locks on the file."""

    def __init__(self, path: str, mode: int) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, mode)
        self.users = 0
        self._thread_locks: dict[int, threading.Lock] = defaultdict(threading.Lock)

    @contextmanager
    def byte(self, offset: int, deadline: float) -> Iterator[None]:
        with _registry_lock:
            thread_lock = self._thread_locks[offset]
        if not thread_lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            raise TimeoutError
        try:
            while not self._try_lock(offset):
                if time.monotonic() >= deadline:
                    raise TimeoutError
                time.sleep(_POLL_SECONDS)
            yield
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN, 1, offset)
            thread_lock.release()

    def _try_lock(self, offset: int) -> bool:
        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            return False
        return True


_files: dict[str, _SharedFile] = {}
_registry_lock = threading.Lock()


def _forget_parents_locks() -> None:
    global _registry_lock
    _files.clear()
    _registry_lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_parents_locks)


@contextmanager
def _opened(database: str) -> Iterator[_SharedFile]:
    with _registry_lock:
        if database not in _files:
            _files[database] = _SharedFile(f"{database}-lock", 0o666)
        file = _files[database]
        file.users += 1
    try:
        yield file
    finally:
        with _registry_lock:
            file.users -= 1
            if not file.users and _files.get(database) is file:
                os.close(_files.pop(database).descriptor)


@contextmanager
def held(database: str, number: int, timeout: float) -> Iterator[None]:
    """Hold the database's lock of this number, or raise TimeoutError.

    The next in line holds a gate while it waits, so the holder cannot leave and cut back in.
    """
    deadline = time.monotonic() + timeout
    with _opened(database) as file, ExitStack() as stack:
        with file.byte(2 * number, deadline):
            stack.enter_context(file.byte(2 * number + 1, deadline))
        yield
