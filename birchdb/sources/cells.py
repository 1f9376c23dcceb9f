"""One column's cells, as any reader hands them over, turned into numbers, keys or categories.

Cells come as a numeric array (2-D for vectors), or as an array of Python objects.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from birchdb.sources import numerals
from birchdb.sources.interface import Column, Kind
from birchdb.sources.numerals import NumberStyle

Cells = NDArray[Any]

_NUMBERS = (int, float, Decimal, np.integer, np.floating)
_FLAGS = (bool, np.bool_)
_LISTS = (list, tuple, np.ndarray)
_PLAIN = {int, float, Decimal, np.float64, np.float32, np.int64, type(None)}
_FLAG_WORDS = {"true": 1.0, "false": 0.0}


class BadCellError(Exception):
    """A cell that cannot be used. The caller knows the file, the column and the rows before."""

    def __init__(self, position: int, value: Any, problem: str) -> None:
        self.position = position
        shown = repr(value) if isinstance(value, str) else repr(str(value))[1:-1]
        super().__init__(f"{shown[:60]}{'...' if len(shown) > 60 else ''} {problem}")


def objects(values: Sequence[Any]) -> Cells:
    """A 1-D object array, even if the values are lists of one length."""
    return np.fromiter(values, dtype=object, count=len(values))


@dataclass
class Tally:
    """What a sample of one column holds."""

    kinds: Counter[str] = field(default_factory=Counter)
    widths: Counter[int] = field(default_factory=Counter)
    clues: Counter[str] = field(default_factory=Counter)

    def add(self, cells: Cells, most: int) -> None:
        """Count about `most` of the cells with values, evenly spread."""
        filled = [cell for cell in cells[:: max(1, len(cells) // most)] if not _is_blank(cell)]
        if len(filled) < most // 2 and len(cells) >= 2 * most:
            filled = [cell for cell in cells if cell is not None and not _is_blank(cell)]
        for cell in filled[:: max(1, len(filled) // most)]:
            self.kinds[self._note(cell)] += 1

    @property
    def is_flags(self) -> bool:
        return 2 * self.kinds["flag"] > self.kinds.total()

    def column(self, name: str) -> Column:
        """Numeric if half of the values are: the rest are then errors, not a cause to skip it."""
        total = self.kinds.total()
        kind: Kind
        if total == 0:
            kind = "empty"
        elif 2 * self.kinds["vector"] >= total:
            return Column(name, "vector", self.widths.most_common(1)[0][0])
        elif 2 * (self.kinds["integer"] + self.kinds["number"]) >= total:
            kind = "number" if self.kinds["number"] else "integer"
        else:
            kind = "text" if 2 * self.kinds["text"] >= total else "other"
        return Column(name, kind)

    def _note(self, cell: Any) -> str:
        if isinstance(cell, str):
            if not numerals.is_meant_as_number(cell):
                return "flag" if cell.strip().lower() in _FLAG_WORDS else "text"
            self.clues.update(numerals.clues_in(cell))
            return "integer" if numerals.is_whole(cell) else "number"
        if isinstance(cell, _FLAGS):
            return "flag"
        if isinstance(cell, _NUMBERS):
            return "integer" if _is_whole(cell) else "number"
        if isinstance(cell, _LISTS):
            first = next((item for item in cell if item is not None), None)
            if isinstance(first, _NUMBERS) and not isinstance(first, _FLAGS):
                self.widths[len(cell)] += 1
                return "vector"
            return "list"
        return "other"


def to_numbers(cells: Cells, style: NumberStyle, *, flags: bool) -> Cells:
    if cells.dtype != object:
        return cells
    if set(map(type, cells)) <= _PLAIN:
        try:
            return cells.astype(np.float64)
        except (OverflowError, ValueError):
            pass  # The loop below finds the cell.

    def number(cell: Any) -> float:
        if cell is None:
            return math.nan
        if isinstance(cell, str):
            flag = _FLAG_WORDS.get(cell.strip().lower()) if flags else None
            return style.parse(cell) if flag is None else flag
        if isinstance(cell, _FLAGS) if flags else _is_number(cell):
            return float(cell)
        return style.parse(str(cell))

    return np.array(_convert(cells, number), dtype=np.float64)


def to_vectors(cells: Cells, width: int) -> Cells:
    if cells.ndim == 2 and cells.shape[1] == width:
        return cells

    def vector(cell: Any) -> Cells:
        if not isinstance(cell, _LISTS):
            if _is_blank(cell):
                return np.full(width, np.nan)
            raise ValueError(f"is not a list of {width:,} numbers")
        if len(cell) != width:
            raise ValueError(f"has {len(cell):,} values, where other rows have {width:,}")
        is_typed = isinstance(cell, np.ndarray) and cell.ndim == 1 and cell.dtype.kind in "fiu"
        if not is_typed and not all(map(_is_number, {type(v): v for v in cell}.values())):
            raise ValueError("holds something other than numbers")
        return np.asarray(cell, dtype=np.float64)

    return np.array(_convert(cells, vector)).reshape(len(cells), width)


def to_keys(cells: Cells) -> Cells:
    if cells.dtype.kind in "iu" and cells.max(initial=0) <= np.iinfo(np.int64).max:
        return cells.astype(np.int64, copy=False)
    values = cells.tolist()
    if set(map(type, values)) <= {str} and all(values):
        return cells
    return objects([_text(cell) or None for cell in values])


def to_categories(cells: Cells) -> Cells:
    texts = (_text(cell).strip() for cell in cells.tolist())
    return objects([None if numerals.is_missing_category(text) else text for text in texts])


def to_baskets(cells: Cells) -> Cells:
    def basket(cell: Any) -> tuple[str, ...]:
        if not isinstance(cell, (*_LISTS, set, frozenset)):
            if _is_blank(cell):
                return ()
            raise ValueError("is not a list of items")
        items = [text for item in cell if (text := _text(item).strip())]
        return tuple(sorted(items) if isinstance(cell, set | frozenset) else items)

    return objects(_convert(cells, basket))


def _convert(cells: Cells, convert: Callable[[Any], Any]) -> list[Any]:
    converted: list[Any] = []
    try:
        for cell in cells:
            converted.append(convert(cell))
    except OverflowError:
        raise BadCellError(len(converted), "the number", "is too large for a double") from None
    except ValueError as error:
        raise BadCellError(len(converted), cell, str(error)) from None
    return converted


def _text(cell: Any) -> str:
    """Empty if missing. 7.0 gives 7, since a null turns a column of integers into floats."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, float | np.floating):
        return "" if cell != cell else str(int(cell) if _is_whole(cell) else cell)
    if isinstance(cell, bytes):
        return cell.hex()
    return "" if cell is None else str(cell)


def _is_number(cell: Any) -> bool:
    return cell is None or (isinstance(cell, _NUMBERS) and not isinstance(cell, _FLAGS))


def _is_whole(number: Any) -> bool:
    return isinstance(number, int | np.integer) or float(number).is_integer()


def _is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return numerals.is_missing(cell) or cell.strip() in numerals.DASHES
    return cell is None or (isinstance(cell, float | np.floating) and cell != cell)
