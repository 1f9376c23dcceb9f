"""One column's raw values, as a reader hands them over, turned into numbers, keys or categories.

They come as a numeric array (2-D for vectors), or as an array of Python objects.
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

Raw = NDArray[Any]

_NUMBERS = (int, float, Decimal, np.integer, np.floating)
_FLAGS = (bool, np.bool_)
_LISTS = (list, tuple, np.ndarray)
_PLAIN = {int, float, Decimal, np.float64, np.float32, np.int64, type(None)}
_FLAG_WORDS = {"true": 1.0, "false": 0.0}


class BadValueError(Exception):
    """A value that cannot be used. The caller knows the file, the column and the rows before."""

    def __init__(self, position: int, value: Any, problem: str) -> None:
        self.position = position
        shown = repr(value) if isinstance(value, str) else repr(str(value))[1:-1]
        super().__init__(f"{shown[:60]}{'...' if len(shown) > 60 else ''} {problem}")


def objects(values: Sequence[Any]) -> Raw:
    """A 1-D object array, even if the values are lists of one length."""
    return np.fromiter(values, dtype=object, count=len(values))


@dataclass
class Tally:
    """What a sample of one column holds."""

    kinds: Counter[str] = field(default_factory=Counter)
    widths: Counter[int] = field(default_factory=Counter)
    clues: Counter[str] = field(default_factory=Counter)

    def add(self, raw: Raw, most: int) -> None:
        """Count about `most` of the values that are not blank, evenly spread."""
        filled = [value for value in raw[:: max(1, len(raw) // most)] if not _is_blank(value)]
        if len(filled) < most // 2 and len(raw) >= 2 * most:
            filled = [value for value in raw if value is not None and not _is_blank(value)]
        for value in filled[:: max(1, len(filled) // most)]:
            self.kinds[self._note(value)] += 1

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

    def _note(self, value: Any) -> str:
        if isinstance(value, str):
            if not numerals.is_meant_as_number(value):
                return "flag" if value.strip().lower() in _FLAG_WORDS else "text"
            self.clues.update(numerals.clues_in(value))
            return "integer" if numerals.is_whole(value) else "number"
        if isinstance(value, _FLAGS):
            return "flag"
        if isinstance(value, _NUMBERS):
            return "integer" if _is_whole(value) else "number"
        if isinstance(value, _LISTS):
            first = next((item for item in value if item is not None), None)
            if isinstance(first, _NUMBERS) and not isinstance(first, _FLAGS):
                self.widths[len(value)] += 1
                return "vector"
            return "list"
        return "other"


def to_numbers(raw: Raw, style: NumberStyle, *, flags: bool) -> Raw:
    if raw.dtype != object:
        return raw
    if set(map(type, raw)) <= _PLAIN:
        try:
            return raw.astype(np.float64)
        except (OverflowError, ValueError):
            pass  # The loop below finds the value.

    def number(value: Any) -> float:
        if value is None:
            return math.nan
        if isinstance(value, str):
            flag = _FLAG_WORDS.get(value.strip().lower()) if flags else None
            return style.parse(value) if flag is None else flag
        if isinstance(value, _FLAGS) if flags else _is_number(value):
            return float(value)
        return style.parse(str(value))

    return np.array(_convert(raw, number), dtype=np.float64)


def to_vectors(raw: Raw, width: int) -> Raw:
    if raw.ndim == 2 and raw.shape[1] == width:
        return raw

    def vector(value: Any) -> Raw:
        if not isinstance(value, _LISTS):
            if _is_blank(value):
                return np.full(width, np.nan)
            raise ValueError(f"is not a list of {width:,} numbers")
        if len(value) != width:
            raise ValueError(f"has {len(value):,} values, where other rows have {width:,}")
        is_typed = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "fiu"
        if not is_typed and not all(map(_is_number, {type(v): v for v in value}.values())):
            raise ValueError("holds something other than numbers")
        return np.asarray(value, dtype=np.float64)

    return np.array(_convert(raw, vector)).reshape(len(raw), width)


def to_keys(raw: Raw) -> Raw:
    if raw.dtype.kind in "iu" and raw.max(initial=0) <= np.iinfo(np.int64).max:
        return raw.astype(np.int64, copy=False)
    listed = raw.tolist()
    if set(map(type, listed)) <= {str} and all(listed):
        return raw
    return objects([_text(value) or None for value in listed])


def to_categories(raw: Raw) -> Raw:
    texts = (_text(value).strip() for value in raw.tolist())
    return objects([None if numerals.is_missing_category(text) else text for text in texts])


def to_baskets(raw: Raw) -> Raw:
    def basket(value: Any) -> tuple[str, ...]:
        if not isinstance(value, (*_LISTS, set, frozenset)):
            if _is_blank(value):
                return ()
            raise ValueError("is not a list of items")
        items = [text for item in value if (text := _text(item).strip())]
        return tuple(sorted(items) if isinstance(value, set | frozenset) else items)

    return objects(_convert(raw, basket))


def _convert(raw: Raw, convert: Callable[[Any], Any]) -> list[Any]:
    converted: list[Any] = []
    try:
        for value in raw:
            converted.append(convert(value))
    except OverflowError:
        raise BadValueError(len(converted), "the number", "is too large for a double") from None
    except ValueError as error:
        raise BadValueError(len(converted), value, str(error)) from None
    return converted


def _text(value: Any) -> str:
    """Empty if missing. 7.0 gives 7, since a null turns a column of integers into floats."""
    if isinstance(value, str):
        return value
    if isinstance(value, float | np.floating):
        return "" if value != value else str(int(value) if _is_whole(value) else value)
    if isinstance(value, bytes):
        return value.hex()
    return "" if value is None else str(value)


def _is_number(value: Any) -> bool:
    return value is None or (isinstance(value, _NUMBERS) and not isinstance(value, _FLAGS))


def _is_whole(number: Any) -> bool:
    return isinstance(number, int | np.integer) or float(number).is_integer()


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return numerals.is_missing(value) or value.strip() in numerals.DASHES
    return value is None or (isinstance(value, float | np.floating) and value != value)
