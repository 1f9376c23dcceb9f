"""pandas frames, read through their own methods, so neither Arrow nor Polars is needed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from birchdb.sources.interface import Column
from birchdb.sources.raw import Raw, Typed
from birchdb.sources.read_options import ReadOptions
from birchdb.sources.tabular import Chunk, TabularSource, Wanted, rows_per_chunk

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
        if dtype.kind in "bM":
            return Column(name, "boolean" if dtype.kind == "b" else "time")
        if dtype.name == "category":
            return Column(name, "text" if dtype.categories.dtype.kind in "OU" else "other")
        return None if dtype.kind in "OUS" else Column(name, "other")

    def _chunks(self, request: Wanted) -> Iterator[Chunk]:
        size = _SAMPLE_ROWS if request.is_sample else rows_per_chunk(self._n_values(request))
        for start in range(0, self._n_rows, size):
            rows = slice(start, start + size)
            columns = {p: PandasRaw(self._arrays[p][rows]) for p in request.positions}
            yield Chunk(min(size, self._n_rows - start), columns)


def _name(label: Any) -> str:
    if isinstance(label, tuple):
        return "_".join(str(part) for part in label if part != "")
    return str(label)


class PandasRaw(Raw):
    def verbatim(self) -> NDArray[Any]:
        array = self._values
        if array.dtype.name == "category" and array.categories.dtype.kind in "iu":
            array = array.astype("Int64")
        missing = np.asarray(array.isna())
        if array.dtype.kind in "iu" and not missing.any():
            return np.asarray(array, dtype=f"{array.dtype.kind}8")
        values = np.array(array.to_numpy(dtype=object))
        values[missing] = None
        return values

    def typed(self) -> Typed | None:
        array, dtype = self._values, self._values.dtype
        if dtype.kind == "f":
            size = min(getattr(dtype, "itemsize", 8), 8)
            return Typed(array.to_numpy(dtype=f"f{size}", na_value=np.nan))
        if dtype.kind in "iub":
            whole = (
                array.to_numpy(dtype=f"{dtype.kind}8", na_value=0)
                if dtype.kind != "b"
                else array.to_numpy(dtype=bool, na_value=False)
            )
            missing = np.asarray(array.isna())
            return Typed(whole, missing if missing.any() else None)
        if hasattr(array, "tz_convert"):
            return Typed(np.asarray(array if array.tz is None else array.tz_convert(None)))
        return super().typed() if dtype.name in ("object", "category") else None

    def distinct(self) -> tuple[NDArray[Any], Sequence[Any]]:
        if self._values.dtype.type is not str and self._values.dtype.name != "category":
            return super().distinct()
        codes, found = self._values.factorize()
        return np.where(codes < 0, len(found), codes), [*found.tolist(), None]
