"""One column of some rows, as a reader hands it over, and the forms that it can be had in."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from birchdb.arrays import Flags, Floats, Ints
from birchdb.sources.numerals import NumberStyle
from birchdb.sources.spelling import spelling

_NONE = type(None)
_TYPED: list[tuple[set[type], type]] = [({int}, np.int64), ({float, np.float64}, np.float64)]


class Typed(NamedTuple):
    """Numbers, booleans or datetime64. NaN and NaT are missing whatever `is_missing` says."""

    array: NDArray[Any]
    is_missing: Flags | None = None


class Packed(NamedTuple):
    """Texts end to end in UTF-8. A missing one is empty."""

    data: bytes
    ends: Ints


def objects(values: Sequence[Any]) -> NDArray[Any]:
    """A 1-D object array, even if the values are lists of one length."""
    return np.fromiter(values, dtype=object, count=len(values))


class Raw:
    """Over a NumPy array. The columns of Polars and pandas have quicker ways to each form."""

    def __init__(self, values: Any) -> None:
        self._values = values

    @staticmethod
    def of(values: Sequence[Any]) -> Raw:
        return Raw(objects(values))

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, rows: Ints | slice) -> Raw:
        return type(self)(self._values[rows])

    def verbatim(self) -> NDArray[Any]:
        """Numbers in their own type, or else Python objects, with None where one is missing."""
        return self._values

    def typed(self) -> Typed | None:
        values = self.verbatim()
        if values.dtype != object:
            return Typed(values)
        types = set(map(type, values))
        for alike, dtype in _TYPED:
            if types - {_NONE} <= alike:
                is_missing = np.equal(values, np.array(None))
                with suppress(OverflowError):
                    return Typed(np.where(is_missing, 0, values).astype(dtype), is_missing)
        return None

    def matrix(self) -> Floats | None:
        """The rows, if they are lists of numbers of one length that need no Python objects."""
        return None

    def plain_numbers(self, style: NumberStyle) -> tuple[Floats, Ints]:
        """The numbers that can be had all at once from text, and the rows that are left."""
        return np.full(len(self), np.nan), np.arange(len(self))

    def distinct(self) -> tuple[NDArray[Any], Sequence[Any]]:
        """Each row's place in a list of values, and that list, which is short where it can be."""
        if typed := self.typed():
            found, codes = np.unique(typed.array, return_inverse=True)
            if typed.is_missing is not None:
                codes[typed.is_missing] = len(found)
            return codes, [*found, None]
        listed = self.verbatim().tolist()
        if not set(map(type, listed)) <= {str, _NONE}:  # Lists have no hash, and True equals 1.
            return np.arange(len(listed)), listed
        places = {value: place for place, value in enumerate(dict.fromkeys(listed))}
        return np.fromiter(map(places.__getitem__, listed), np.intp, len(listed)), list(places)

    def packed(self) -> Packed:
        """Each value's spelling, without Unicode's wider spaces around it."""
        texts = self.verbatim().tolist()
        if set(map(type, texts)) != {str}:
            texts = list(map(spelling, texts))
        if (joined := "".join(texts)).isascii():
            data = joined.encode()
        else:
            texts = [text.strip().encode(errors="surrogatepass") for text in texts]
            data = b"".join(texts)
        return Packed(data, np.fromiter(map(len, texts), np.int64, len(texts)).cumsum())
