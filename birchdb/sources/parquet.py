"""Parquet files, and Polars and Arrow frames."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from birchdb.errors import SourceError
from birchdb.sources.interface import Column
from birchdb.sources.read_options import ReadOptions
from birchdb.sources.tabular import Chunk, TabularSource, Wanted, rows_per_chunk
from birchdb.sources.values import Raw, objects

# Given the columns' names and a number of rows, the frame in pieces of about that many.
Pieces = Callable[[list[str], int], Iterable[pl.DataFrame]]

_SAMPLE_ROWS = 1000


def open_parquet(path: Path, options: ReadOptions, name: str) -> TabularSource:
    is_folder = path.is_dir()
    parts = parquet_parts(path, name) if is_folder else [path]
    with _explained(f"{name} as Parquet"):
        frame = pl.scan_parquet(parts, glob=False, low_memory=True, hive_partitioning=is_folder)
    return open_frame(frame, options, name, f"{name} as Parquet")


def open_frame(frame: Any, options: ReadOptions, name: str, what: str = "") -> TabularSource:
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


def parquet_parts(folder: Path, name: str) -> list[Path]:
    """Writers keep their own files, such as _SUCCESS and .crc, beside the parts."""
    parts = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in (".parquet", ".pq")
        and path.is_file()
        and not any(part.startswith(("_", ".")) for part in path.relative_to(folder).parts)
    )
    if not parts:
        raise SourceError(f"{name} is a folder without Parquet files; name a file in it")
    return parts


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

    @property
    def _names(self) -> Sequence[str]:
        return self._column_names

    def _declared(self, position: int) -> Column | None:
        name, dtype = self._schema[position]
        if dtype.is_numeric():
            return Column(name, "integer" if dtype.is_integer() else "number")
        if dtype in (pl.String, pl.List, pl.Array, pl.Object):
            return None
        return Column(name, "empty" if dtype == pl.Null else "other")

    def _chunks(self, request: Wanted) -> Iterator[Chunk]:
        if request.is_sample:
            n_rows = _SAMPLE_ROWS
        else:
            n_rows = rows_per_chunk(sum(self._columns[p].width for p in request.positions))
        names = [self._names[position] for position in request.positions or [0]]
        for piece in self._pieces(names, n_rows):
            series = {column.name: column for column in piece.get_columns()}
            columns = {p: _numbers(series[self._names[p]]) for p in request.numbers}
            columns |= {p: _verbatim(series[self._names[p]]) for p in request.verbatim}
            yield Chunk(piece.height, columns)


def _numbers(series: pl.Series) -> Raw:
    dtype = series.dtype
    if dtype.is_numeric() or dtype == pl.Boolean:
        return series.cast(pl.Float64).to_numpy()
    if isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_numeric():
        lengths = series.list.len() if dtype == pl.List else series.arr.len()
        if not series.has_nulls() and lengths.n_unique() == 1 and lengths[0] > 0:
            return series.explode().cast(pl.Float64).to_numpy().reshape(len(series), -1)
    return objects(series.to_list())


def _verbatim(series: pl.Series) -> Raw:
    is_wide = series.dtype in (pl.Int128, pl.UInt128)
    if series.dtype.is_integer() and not series.has_nulls() and not is_wide:
        return series.to_numpy()
    return objects(series.to_list())
