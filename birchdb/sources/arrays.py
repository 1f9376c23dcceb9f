"""NumPy arrays, nested lists and .npy files. Their columns are x0, x1, ..."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from birchdb.errors import SourceError
from birchdb.sources.interface import Batch, Column, Selection
from birchdb.sources.raw import Raw
from birchdb.sources.read_options import ReadOptions
from birchdb.sources.tabular import (
    BASKET_COLUMN,
    MAX_COLUMNS,
    Chunk,
    TabularSource,
    Wanted,
    rows_per_chunk,
    too_many_columns,
)

_CONTENTS = {
    "c": "complex numbers",
    "U": "text",
    "S": "text",
    "T": "text",
    "M": "dates",
    "m": "durations",
    "V": "records (make a data frame of them)",
}


def open_array(source: Any, options: ReadOptions, name: str) -> TabularSource:
    if options.baskets:
        if not isinstance(source, Sequence | np.ndarray):
            raise SourceError(f"baskets must be a list of lists, not {type(source).__name__}")
        return BasketListSource(source, options, name)
    array = _two_dimensional(source, name)
    if array.dtype.kind in "UST":
        # NumPy turns a list's numbers into text if one value is text.
        array = array.astype(object) if array is source else np.array(source, dtype=object)
    elif array.dtype != object:
        array = numeric_array(array, name)
    return ArraySource(lambda: array, options, name)


def open_npy(path: Path, options: ReadOptions, name: str) -> TabularSource:
    def mapped() -> NDArray[Any]:
        """Mapped anew for each batch: the pages of one lasting map would all stay in memory."""
        try:
            return np.lib.format.open_memmap(path, mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise SourceError(f"cannot read {name} as a NumPy array: {error}") from error

    if options.baskets:
        raise SourceError(f"{name} is an array, and --baskets needs lists of items")
    if _two_dimensional(mapped(), name).dtype.kind != "U":
        numeric_array(mapped(), name)
    return ArraySource(mapped, options, name)


def numeric_array(source: Any, name: str) -> NDArray[Any]:
    """A 2-D array of real numbers, in any layout."""
    array = _two_dimensional(source, name)
    if array.dtype == object:
        if any(isinstance(value, str | bytes) for value in array.flat):
            raise SourceError(f"{name} holds text, and features must be real numbers")
        try:
            return array.astype(np.float64)
        except (TypeError, ValueError, OverflowError) as error:
            raise SourceError(f"{name} holds more than real numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise SourceError(
            f"{name} holds {_CONTENTS[array.dtype.kind]}, and features must be real numbers"
        )
    return array


def as_floats(array: NDArray[Any]) -> NDArray[Any]:
    is_single = array.dtype.kind == "f" and array.dtype.itemsize <= 4
    return np.require(array, np.float32 if is_single else np.float64, ["C", "A", "E"])


def _two_dimensional(source: Any, name: str) -> NDArray[Any]:
    if hasattr(source, "toarray"):
        raise SourceError(f"{name} is sparse; make it dense with .toarray()")
    if isinstance(source, np.ndarray) and hasattr(source, "mask") and np.any(source.mask):
        raise SourceError(f"{name} has masked values; use .filled(), or drop their rows")
    try:
        array = np.asarray(source)
    except ValueError as error:
        raise SourceError(f"the rows of {name} differ in length") from error
    if array.ndim == 0:
        raise SourceError(
            f"cannot read rows from {type(source).__name__!r}; "
            "pass a path, a 2-D array, a list of rows or a data frame"
        )
    if array.dtype.names:
        raise SourceError(f"{name} holds {_CONTENTS['V']}")
    if array.ndim != 2:
        hint = "; use .reshape(-1, 1) for one feature, or .reshape(1, -1) for one row"
        raise SourceError(
            f"{name} must be 2-D, rows by features, but has shape {array.shape}"
            f"{hint if array.ndim == 1 and array.size else ''}"
        )
    if array.shape[1] == 0:
        raise SourceError(f"{name} has no columns")
    if array.shape[1] > MAX_COLUMNS:
        raise SourceError(too_many_columns(name))
    return array


class ArraySource(TabularSource):
    is_named = False

    def __init__(self, array: Callable[[], NDArray[Any]], options: ReadOptions, name: str) -> None:
        super().__init__(options, name)
        self._array = array
        self._n_rows, self._width = array().shape
        self._is_numeric = array().dtype.kind in "biuf"
        self._is_float = array().dtype.kind == "f"

    @cached_property
    def _names(self) -> Sequence[str]:
        return [f"x{position}" for position in range(self._width)]

    def _declared(self, position: int) -> Column | None:
        column = Column(self._names[position], "number" if self._is_float else "integer")
        return column if self._is_numeric else None

    def batches(self, selection: Selection) -> Iterator[Batch]:
        if self._is_numeric and not self._na.numbers and selection == Selection(tuple(self._names)):
            return (Batch(np.require(part, np.float64, ["C", "A", "E"])) for part in self._parts())
        return super().batches(selection)

    def _chunks(self, request: Wanted) -> Iterator[Chunk]:
        for part in self._parts():
            rows = part.astype(object) if part.dtype.kind == "U" else part
            yield Chunk(len(part), {p: Raw(rows[:, p]) for p in request.positions})

    def _parts(self) -> Iterator[NDArray[Any]]:
        size = rows_per_chunk(self._width)
        for start in range(0, self._n_rows, size):
            part = self._array()[start : start + size]
            yield np.array(part, order="C") if isinstance(part, np.memmap) else part


class BasketListSource(TabularSource):
    _names = (BASKET_COLUMN,)

    def __init__(self, baskets: Any, options: ReadOptions, name: str) -> None:
        super().__init__(options, name)
        self._baskets = baskets

    def _chunks(self, request: Wanted) -> Iterator[Chunk]:
        size = rows_per_chunk(16)
        for start in range(0, len(self._baskets), size):
            part = self._baskets[start : start + size]
            yield Chunk(len(part), {0: Raw.of(part)})
