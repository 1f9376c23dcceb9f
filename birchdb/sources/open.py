"""From a path, an array or a data frame to a source. Each reader is imported on first use."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from birchdb.errors import SourceError
from birchdb.forks import require_polars
from birchdb.sources.read_options import FORMATS, ReadOptions

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from birchdb.sources.interface import Source

_SIGNATURES = {
    rb"PAR1(?![^\0-\x08\x0e-\x1f]*[\r\n])": "parquet",  # Unless a line of text begins so.
    rb"\x93NUMPY": "npy",
    rb"PK\x03\x04": "zip",
    rb"\xd0\xcf\x11\xe0": "xlsx",
}
_SUFFIXES = {"ndjson": "jsonl", "json": "jsonl", "pq": "parquet"} | {f: f for f in FORMATS}
_DEFAULTS = ReadOptions()


def open_source(
    source: Any, options: ReadOptions = _DEFAULTS, *, name: str | None = None
) -> Source:
    """A local file, an array, a nested list or a data frame."""
    if isinstance(source, str | os.PathLike):
        return _open_path(os.fspath(source), options, name or os.fspath(source))
    if _is_instance(source, "pandas", "DataFrame"):
        from birchdb.sources.frames import PandasSource

        return PandasSource(source, options, name or "the data frame")
    if _is_instance(source, "polars", "DataFrame", "LazyFrame") or _is_instance(
        source, "pyarrow", "Table", "RecordBatch"
    ):
        require_polars(f"read {name or 'the data frame'}")
        from birchdb.sources.parquet import open_frame

        return open_frame(source, options, name or "the data frame")
    from birchdb.sources.arrays import open_array

    return open_array(source, options, name or "the array")


def is_plain_text(path: str, options: ReadOptions, name: str) -> bool:
    """Whether a file is lines that lie in it as they are, so that it can be cut between them."""
    from birchdb.sources.text.file import is_plain

    with _explained(name):
        is_text = _format_of(Path(path), path, options, name) not in ("parquet", "npy", "xlsx")
        return is_text and is_plain(Path(path))


def as_matrix(array: Any) -> NDArray[Any]:
    """Rows by features, C-contiguous, float64 or float32. Copies only if it must."""
    from birchdb.sources.arrays import as_floats, numeric_array

    return as_floats(numeric_array(array, "the array"))


def _is_instance(value: Any, module: str, *classes: str) -> bool:
    """A library that nobody has imported cannot have made the value."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in classes)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SourceError(f"cannot read {name}: {error.strerror}") from error


def _open_path(typed: str, options: ReadOptions, name: str) -> Source:
    path = Path(typed).absolute()
    with _explained(name):
        file_format = _format_of(path, typed, options, name)
    if file_format == "parquet":
        require_polars(f"read {name}")
        from birchdb.sources.parquet import open_parquet

        return open_parquet(path, options, name)
    if file_format == "npy":
        from birchdb.sources.arrays import open_npy

        return open_npy(path, options, name)
    if file_format == "xlsx":
        from birchdb.sources.excel import open_workbook

        return open_workbook(path, options, name)

    from birchdb.sources.text.file import TextFile

    text = TextFile(path, options, name)
    if file_format == "jsonl" or (file_format is None and text.looks_like_json()):
        from birchdb.sources.text.json_lines import JsonLinesSource

        return JsonLinesSource(text, options)
    from birchdb.sources.text.arff import ArffSource, looks_like_arff
    from birchdb.sources.text.delimited import open_delimited

    if file_format == "arff" or looks_like_arff(text.head):
        return ArffSource(text, options)
    return open_delimited(text, options)


def _format_of(path: Path, typed: str, options: ReadOptions, name: str) -> str | None:
    if not path.exists():
        if "://" in typed:
            # The URL is left out, since it may hold a password.
            raise SourceError("a source file must be a local path, not a URL; download it first")
        raise SourceError(f"there is no file {name}")
    if not path.is_file():
        raise SourceError(f"{name} is not a regular file; to read a pipe, pass - as the source")
    with path.open("rb") as file:
        start = file.read(2**16)
    if not start:
        raise SourceError(f"{name} is empty")
    signed = next((found for mark, found in _SIGNATURES.items() if re.match(mark, start)), None)
    if signed == "zip":
        from birchdb.sources.text.archive import is_workbook

        return options.format or ("xlsx" if is_workbook(path) else None)
    return options.format or signed or _SUFFIXES.get(path.suffix[1:].lower())
