"""Parquet files, and Polars and Arrow frames."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from birchdb.errors import SourceError
from birchdb.sources.interface import Column, Kind
from birchdb.sources.read_options import ReadOptions
from birchdb.sources.series import PolarsRaw
from birchdb.sources.tabular import Chunk, TabularSource, Wanted, rows_per_chunk

# Given the columns' names and a number of rows, the frame in pieces of about that many.
Pieces = Callable[[list[str], int], Iterable[pl.DataFrame]]

_SAMPLE_ROWS = 1000
_KINDS: dict[Any, Kind] = {
    pl.Null: "empty",
    pl.Boolean: "boolean",
    pl.Date: "time",
    pl.Datetime: "time",
    pl.Categorical: "text",
    pl.Enum: "text",
}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def open_parquet(path: Path, options: ReadOptions, name: str) -> TabularSource:
    what = f"{name} as Parquet"
    with _explained(what):
        frame = _scanned(path)
    source = open_frame(frame, options, name, what)
    source.partitions = set(_partition_values(path))
    return source


def _scanned(path: Path) -> pl.LazyFrame:
    """With a column for each folder named key=value, unless the file has it too."""
    frame = pl.scan_parquet(path, glob=False, low_memory=True, hive_partitioning=False)
    if not (partitions := _partition_values(path)):
        return frame
    stored = frame.collect_schema()
    return frame.with_columns(
        value.alias(key) for key, value in partitions.items() if key not in stored
    )


def _partition_values(path: Path) -> dict[str, pl.Expr]:
    """From the whole path, so that a file gives the same columns alone as in its folder."""
    found = {}
    for key, sign, text in (folder.partition("=") for folder in path.parent.parts):
        if key and sign:
            found[unquote(key)] = _literal(unquote(text))
    return found


def _literal(text: str) -> pl.Expr:
    if text in ("", _NULL_PARTITION):
        return pl.lit(None)
    if re.fullmatch("-?[0-9]{1,18}", text):
        return pl.lit(int(text), pl.Int64)
    return pl.lit(text, pl.String)


def open_frame(frame: Any, options: ReadOptions, name: str, what: str = "") -> ColumnarSource:
    def pieces(names: list[str], n_rows: int) -> Iterable[pl.DataFrame]:
        chosen = frame.select(pl.selectors.by_name(names) if is_polars else names)
        if isinstance(chosen, pl.LazyFrame):
            return chosen.collect_batches(chunk_size=n_rows)
        starts = range(0, len(chosen), n_rows)
        return (pl.DataFrame(chosen.slice(start, n_rows)) for start in starts)

    def all_pieces(names: list[str], n_rows: int) -> Iterator[pl.DataFrame]:
        with _explained(what or name):
            yield from pieces(names, n_rows)

    is_polars = isinstance(frame, pl.DataFrame | pl.LazyFrame)
    with _explained(what or name):
        schema = (frame if is_polars else pl.DataFrame(frame.slice(0, 0))).collect_schema()
    return ColumnarSource(schema, all_pieces, options, name)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise SourceError(f"cannot read {what}: {cause}") from error


class ColumnarSource(TabularSource):
    def __init__(self, schema: pl.Schema, pieces: Pieces, options: ReadOptions, name: str) -> None:
        super().__init__(options, name)
        self._schema = list(schema.items())
        self._column_names = schema.names()
        self._pieces = pieces
        self.partitions: set[str] = set()

    @property
    def _names(self) -> Sequence[str]:
        return self._column_names

    def _role(self, position: int) -> str | None:
        return "partition column" if self._names[position] in self.partitions else None

    def _declared(self, position: int) -> Column | None:
        name, dtype = self._schema[position]
        if dtype.is_numeric():
            return Column(name, "integer" if dtype.is_integer() else "number")
        if dtype in (pl.String, pl.List, pl.Array, pl.Object, pl.Binary):
            return None
        return Column(name, _KINDS.get(dtype.base_type(), "other"))

    def _chunks(self, request: Wanted) -> Iterator[Chunk]:
        n_rows = _SAMPLE_ROWS if request.is_sample else rows_per_chunk(self._n_values(request))
        names = [self._names[position] for position in request.positions or [0]]
        for piece in self._pieces(names, n_rows):
            series = {column.name: column for column in piece.get_columns()}
            columns = {p: PolarsRaw(series[self._names[p]]) for p in request.positions}
            yield Chunk(piece.height, columns)
