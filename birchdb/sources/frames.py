"""pandas frames, read through their own methods, so neither Arrow nor Polars is needed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from birchdb.sources.interface import Column
from birchdb.sources.read_options import ReadOptions
from birchdb.sources.tabular import Chunk, TabularSource, Wanted, rows_per_chunk
from birchdb.sources.values import Raw

_SAMPLE_ROWS = 4096


class PandasSource(TabularSource):
    """The named levels of the index follow the columns, so that they can be keys."""

    def __init__(self, frame: Any, options: ReadOptions, name: str) -> None:
        super().__init__(options, name)
        self._n_rows, self._n_columns = frame.shape
        labels = list(frame.columns)
        self.is_named = labels != list(range(len(labels)))
        names = [_name(label) if self.is_named else f"x{label}" for label in labels]
        self._arrays = [series.array for _, series in frame.items()]
        for level, label in enumerate(frame.index.names):
            if label is not None and _name(label) not in names:
                names.append(_name(label))
                self._arrays.append(frame.index.get_level_values(level).array)
        self._column_names = names

    @property
    def _names(self) -> Sequence[str]:
        return self._column_names

    def _role(self, position: int) -> str | None:
        return "the frame's index" if position >= self._n_columns else None

    def _declared(self, position: int) -> Column | None:
        name, dtype = self._names[position], self._arrays[position].dtype
        if dtype.kind in "iuf":
            return Column(name, "number" if dtype.kind == "f" else "integer")
        return None if dtype.kind in "OU" and dtype.name != "category" else Column(name, "other")

    def _chunks(self, request: Wanted) -> Iterator[Chunk]:
        if request.is_sample:
            size = _SAMPLE_ROWS
        else:
            size = rows_per_chunk(sum(self._columns[p].width for p in request.positions))
        for start in range(0, self._n_rows, size):
            rows = slice(start, start + size)
            columns = {p: _numbers(self._arrays[p][rows]) for p in request.numbers}
            columns |= {p: _verbatim(self._arrays[p][rows]) for p in request.verbatim}
            yield Chunk(min(size, self._n_rows - start), columns)


def _name(label: Any) -> str:
    if isinstance(label, tuple):
        return "_".join(str(part) for part in label if part != "")
    return str(label)


def _numbers(array: Any) -> Raw:
    if array.dtype.kind in "iufb":
        return array.to_numpy(dtype=np.float64, na_value=np.nan)
    return _verbatim(array)


def _verbatim(array: Any) -> Raw:
    if array.dtype.name == "category" and array.categories.dtype.kind in "iu":
        array = array.astype("Int64")
    missing = np.asarray(array.isna())
    if array.dtype.kind in "iu" and not missing.any():
        return np.asarray(array, dtype=f"{array.dtype.kind}8")
    values = np.array(array.to_numpy(dtype=object))
    values[missing] = None
    return values
