"""Where a job's rows come from: a file, standard input, something in memory, or a table."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from birchdb.errors import InvalidValueError, SourceError
from birchdb.jobs.open_tree import OpenTree
from birchdb.options import IngestOptions, ReadingOptions
from birchdb.sources.fingerprint import file_digest
from birchdb.sources.interface import Source
from birchdb.store.connection import Store
from birchdb.store.source_tables import table_name

_FOR_EVERY_SOURCE: tuple[str, ...] = ("missing", "max_missing", "batch_size")
_WRITTEN_WHOLE = (".gz", ".npy", ".parquet", ".xlsx")
_FOR_ONE_SOURCE = ("mode", "cursor", "lookback")


@dataclass
class Input:
    name: str  # Marks and labels go by this, so a file's is its absolute path.
    data: Any = None  # A path, or something in memory.
    options: dict[str, Any] = field(default_factory=dict)
    table: str | None = None
    store: Store | None = None  # The table's database.
    is_stream: bool = False
    address: dict[str, Any] | None = None  # What finds it again; None if nothing can.

    @property
    def path(self) -> str | None:
        return self.data if isinstance(self.data, str) and os.path.isfile(self.data) else None

    @cached_property
    def file_print(self) -> tuple[int, str] | tuple[None, None]:
        """A file's length and digest, taken before it is parsed."""
        if self.path is None:
            return None, None
        try:
            self._first_state = self._state()
            return self._first_state[0], file_digest(self.path, self._first_state[0])
        except OSError as error:
            raise SourceError(f"cannot read {self.name}: {error.strerror}") from error

    def settled_print(self) -> tuple[int, str] | tuple[None, None]:
        """The same, unless the file has changed since: then it may not be what was parsed."""
        taken = self.file_print
        return taken if self.path and self._state() == self._first_state else (None, None)

    def _state(self) -> tuple[int, ...]:
        status = os.stat(self.data)
        return status.st_size, status.st_mtime_ns, status.st_ino

    def begins_with(self, n_bytes: int | None, digest: str | None) -> bool:
        return bool(self.path and n_bytes) and file_digest(self.data, n_bytes or 0) == digest

    def ends_mid_line(self) -> bool:
        """Whether this is a plain text file whose last line may still be being written."""
        n_bytes = self.file_print[0]
        if not n_bytes or self.is_stream or self.name.lower().endswith(_WRITTEN_WHOLE):
            return False
        with open(self.data, "rb") as file:
            file.seek(n_bytes - 1)
            return file.read(1) != b"\n"

    @contextmanager
    def opened(self, *, baskets: bool) -> Iterator[Source]:
        """A table is read on one snapshot, which must end before the job writes."""
        if self.store and self.table:
            from birchdb.jobs.table_source import TableSource

            with self.store.read() as tx:
                yield TableSource(tx, self.table, self.store.address, baskets=baskets)
            return
        from birchdb.sources.opening import ReadOptions, open_source

        name = self.name if self.is_stream else None
        yield open_source(self.data, ReadOptions(**self.options, baskets=baskets), name=name)


@contextmanager
def resolved(tree: OpenTree, source: Any, options: ReadingOptions) -> Iterator[Input | None]:
    """The source that was given, or else the stored one, or else None."""
    stored = tree.record.source.get("address") or {}
    if source is not None and options.table:
        raise InvalidValueError("give a file or a table, not both")
    if source is None and not options.table:
        source, options = stored.get("path"), options.over(stored)
    with ExitStack() as stack:
        if options.table:
            yield _table(tree.store, options, stack)
        elif options.source_db is not None:
            raise InvalidValueError("source_db needs a table to read from it")
        elif source is None:
            yield None
        elif isinstance(source, str) and source == "-":
            yield _stream("standard input", sys.stdin.buffer, options, stack)
        elif hasattr(source, "read") and not hasattr(source, "shape"):
            yield _stream("stream", getattr(source, "buffer", source), options, stack)
        elif isinstance(source, str | os.PathLike):
            yield _file(os.fspath(source), options, stored)
        else:
            yield Input("frame" if hasattr(source, "columns") else "array", source, options.given())


def with_stored(tree: OpenTree, found: Input, given: IngestOptions) -> IngestOptions:
    """Rules for missing values carry over to any source; the mode and cursor only to their own."""
    stored = tree.record.source
    same_source = found.address is not None and stored.get("name") == found.name
    names = _FOR_EVERY_SOURCE + (_FOR_ONE_SOURCE if same_source else ())
    return given.over({name: stored[name] for name in names if name in stored})


def source_to_store(
    stored: dict[str, Any], found: Input, options: IngestOptions, means: list[float] | None
) -> dict[str, Any]:
    """Overrides of a guard, such as max_delete, are not kept: they are meant for one run."""
    names = _FOR_EVERY_SOURCE
    if found.address:
        names += _FOR_ONE_SOURCE
        stored = {name: stored[name] for name in stored if name not in names}
        stored |= {"name": found.name, "address": found.address}
    kept = {name: value for name, value in options.given().items() if name in names}
    return {**stored, **kept, "means": stored.get("means") or means}


def require(found: Input | None, tree: OpenTree) -> Input:
    if found is None:
        raise InvalidValueError(
            f"tree {tree.record.name!r} has no stored source; give a file, - or --table"
        )
    return found


def _file(typed: str, options: ReadingOptions, stored: dict[str, Any]) -> Input:
    if "://" in typed:
        raise SourceError("a source is a local file; for another database, use --source-db")
    path = os.path.abspath(os.path.expanduser(typed))
    if not os.path.exists(path):
        raise SourceError(f"there is no file {typed}")
    given = (options.over(stored) if stored.get("path") == path else options).given()
    name = path.encode(errors="backslashreplace").decode()
    return Input(name, path, given, address={"path": path, **given})


def _stream(name: str, stream: Any, options: ReadingOptions, stack: ExitStack) -> Input:
    try:
        copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="birchdb-"))  # noqa: SIM115
        shutil.copyfileobj(stream, copy)
        copy.flush()
    except (OSError, TypeError) as error:
        raise SourceError(
            f"cannot copy the bytes of {name} to a temporary file: {error}"
        ) from error
    return Input(name, copy.name, options.given(), is_stream=True)


def _table(home: Store, options: ReadingOptions, stack: ExitStack) -> Input:
    if unused := options.given().keys() - {"table", "source_db"}:
        raise InvalidValueError(f"{min(unused)} is for files, not for tables")
    store, address = home, dict[str, Any]()
    if options.source_db is not None:
        other = Store(options.source_db, home.lock_timeout)
        stack.callback(other.close)
        if other.address != home.address:
            store, address["source_db"] = other, other.address
    with store.read() as tx:  # Its own name, so that another spelling is not another source.
        address["table"] = table_name(tx, str(options.table), store.address)
    return Input(table_label(address), table=address["table"], store=store, address=address)


def table_label(address: dict[str, Any]) -> str:
    elsewhere = f" in {address['source_db']}" if "source_db" in address else ""
    return f"table {address['table']}{elsewhere}"
