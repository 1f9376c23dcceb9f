"""A text file, perhaps compressed, as blocks of whole lines in UTF-8."""

from __future__ import annotations

import bz2
import gzip
import io
import logging
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import chardet

from birchdb.errors import SourceError
from birchdb.limits import MAX_LINE_BYTES
from birchdb.sources.read_options import ReadOptions
from birchdb.sources.text.archive import open_member

_HEAD_BYTES = 2**17
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_ZIP = b"PK\x03\x04"
_OPENERS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}

logger = logging.getLogger("birchdb")


def is_plain(path: Path) -> bool:
    """Neither compressed nor in an encoding of several bytes a letter."""
    with path.open("rb") as file:
        start = file.read(256)
    return not (_opener_for(start) or start.startswith(_ZIP)) and b"\0" not in start


def _opener_for(start: bytes) -> Callable[..., Any] | None:
    return next((opener for mark, opener in _OPENERS.items() if re.match(mark, start)), None)


class _Range(io.RawIOBase):
    """Part of a file, whatever is appended to it while it is read."""

    def __init__(self, file: io.FileIO, start: int, stop: int) -> None:
        self._file = file
        self._left = stop - file.seek(start)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(memoryview(buffer)[: self._left])
        self._left -= count
        return count


class Lines:
    """An open file. Lines end in LF or CRLF, and none is longer than the limit."""

    def __init__(self, stream: IO[Any], name: str) -> None:
        self._stream = stream
        self._name = name

    def block(self, size: int, prefix: bytes = b"") -> bytes:
        """The next `size` bytes and the rest of their last line; at the end, only `prefix`."""
        start, rest = self._stream.read(size), self._stream.readline(MAX_LINE_BYTES + 1)
        if isinstance(start, str):
            start, rest = start.encode(), rest.encode()
        if len(start) - start.rfind(b"\n") - 1 + len(rest) > MAX_LINE_BYTES:
            raise SourceError(
                f"{self._name} has a line past the limit of {MAX_LINE_BYTES // 2**20} MiB"
            )
        return b"".join((prefix, start, rest))

    def line(self) -> bytes:
        return self.block(0)


class TextFile:
    def __init__(self, path: Path, options: ReadOptions, name: str) -> None:
        self.name = name
        self.skipped_lines = options.skip_rows or 0
        self.start = options.start
        self._stop = sys.maxsize if options.stop is None else options.stop
        self._path = path
        self._encoding = options.encoding or "utf-8"
        with self._explained(), self._open_bytes() as file:
            start = file.read(_HEAD_BYTES)
        self.is_short = len(start) < _HEAD_BYTES  # Starting threads would cost more than it saves.
        if options.encoding is None:
            self._encoding = self._detect_encoding(start)
        # Decoding only to encode again would add a quarter to the time of reading a CSV.
        self._is_ready = self._encoding == "utf-8" and not re.search(rb"\r[^\n]|\A\xef", start)
        with self.open() as lines:
            self.head = lines.block(_HEAD_BYTES).decode()
            while self.head.count("\n") < 5 and (line := lines.line()):
                self.head += line.decode()
        if not self.head.strip():
            below = f" below line {self.skipped_lines:,}" if self.skipped_lines else ""
            raise SourceError(f"{name} is empty{below}")

    def looks_like_json(self) -> bool:
        return re.match(r'\s*(\{\s*["}]|\[\s*[\[{"]|\[[^\]]*,.*\]\s*\n)', self.head) is not None

    @contextmanager
    def open(self, start: int = 0) -> Iterator[Lines]:
        """Positioned at that byte, or else after the lines that the user asked to skip."""
        with self._explained(), self._open_bytes(start) as file:
            encoding = "utf-8-sig" if self._encoding == "utf-8" else self._encoding
            lines = Lines(file if self._is_ready else io.TextIOWrapper(file, encoding), self.name)
            for _ in range(0 if start else self.skipped_lines):
                if not lines.line():
                    break
            yield lines

    def _detect_encoding(self, start: bytes) -> str:
        found = chardet.detect(start, include_encodings=_ENCODINGS)
        if found["encoding"] is None and found["mime_type"] != "application/octet-stream":
            raise SourceError(
                f"{self.name} is not in a format that birchdb reads: "
                f"it looks like {found['mime_type']}"
            )
        if found["encoding"] == "Windows-1252":
            logger.info("%s is read as Windows-1252; if it is not, pass --encoding", self.name)
        return (found["encoding"] or "ascii").replace("ascii", "utf-8")

    @contextmanager
    def _open_bytes(self, start: int = 0) -> Iterator[IO[bytes]]:
        with io.FileIO(self._path) as raw:
            if (signature := raw.read(8)).startswith(_ZIP):
                with open_member(raw, self.name) as member:
                    yield io.BufferedReader(member)  # type: ignore[type-var]
                return
            opener = _opener_for(signature)
            file = io.BufferedReader(_Range(raw, start, self._stop))
            with opener(file, "rb") if opener else file as opened:
                yield opened

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise SourceError(
                f"{self.name} is not {self._encoding} text ({getattr(error, 'reason', error)}); "
                "give its encoding, as in --encoding cp1252"
            ) from error
        except EOFError as error:
            raise SourceError(
                f"{self.name} is cut short: its compressed data ends early"
            ) from error
        except (OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise SourceError(f"cannot read {self.name}: {error}") from error
