"""A 64-bit hash of each value, the same however the value was saved, and 0 if it is missing.

Trees store these hashes, so they never change. Each depends on its value alone.

| Value | Known by |
| Whole number | All its digits. True and False are 1 and 0. |
| Fraction | Its first 24 bits; from 2^24 up, the nearest multiple of 1/1024. |
| Time | Its millisecond in UTC. A date is its midnight. |
| List of numbers | Its numbers, in order. |
| Text | The value above that it spells; else its bytes, less the space around them. |
"""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from birchdb.arrays import Floats
from birchdb.sources import scanning
from birchdb.sources.raw import Packed, Raw, Typed

Hashes = NDArray[np.uint64]

_PADDING = bytes(range(33))


def hash_floats(numbers: NDArray[Any]) -> Hashes:
    """For an array of any shape. NaN is missing."""
    if numbers.dtype.itemsize < 8:
        numbers = _widened(numbers)
    hashes = np.empty(numbers.shape, np.uint64)
    scanning.hash_floats(_flat(numbers, np.float64), hashes.reshape(-1))
    return hashes


def hash_values(values: Raw | NDArray[Any]) -> Hashes:
    """For a column of any type, such as a batch's keys or categories."""
    raw = values if isinstance(values, Raw) else Raw(values)
    if typed := raw.typed():
        return _hash_typed(typed)
    if (matrix := raw.matrix()) is not None and np.isfinite(matrix).all():
        return _hash_vectors(matrix)
    return _hash_texts(raw.packed())


def compile_ahead() -> None:
    """Before a table is opened, so that no transaction waits on a new install."""
    for values in (np.zeros(1), np.zeros(1, np.int64), np.array([""], object)):
        hash_values(values)


def _hash_typed(typed: Typed) -> Hashes:
    array, kind = typed.array, typed.array.dtype.kind
    if kind == "f":
        hashes = hash_floats(array)
    elif kind in "biM" or (kind == "u" and array.max(initial=0) < 2**63):
        hashes = np.empty(len(array), np.uint64)
        numbers = array.astype("M8[us]").view(np.int64) if kind == "M" else array
        scanning.hash_integers(_flat(numbers, np.int64), kind == "M", hashes)
    else:
        hashes = _hash_texts(Raw.of(list(array)).packed())
    if typed.is_missing is not None:
        hashes[typed.is_missing] = 0
    return hashes


def _hash_texts(texts: Packed) -> Hashes:
    hashes, left = np.empty(len(texts.ends), np.uint64), np.empty(len(texts.ends), np.uint8)
    scanning.hash_texts(np.frombuffer(texts.data, np.uint8), texts.ends, hashes, left)

    def text(row: int) -> bytes:
        return texts.data[texts.ends[row - 1] if row else 0 : texts.ends[row]].strip(_PADDING)

    if len(rows := np.flatnonzero(left == scanning.NUMERAL)):
        numbers = np.array([float(text(row).replace(b",", b".")) for row in rows.tolist()])
        is_double = (numbers != 0) & (np.abs(numbers) < math.inf)  # 12e999 is a code.
        hashes[rows[is_double]] = hash_floats(numbers[is_double])
    for row in np.flatnonzero(left == scanning.NUMBER_LIST).tolist():
        with suppress(ValueError, TypeError):
            vector = np.array(orjson.loads(b"[%b]" % text(row)[1:-1]), np.float64)
            hashes[row] = _hash_vectors(vector.reshape(1, -1))[0]
    return hashes


def _hash_vectors(rows: Floats) -> Hashes:
    places = hash_floats(np.arange(rows.shape[1], dtype=np.float64)) | 1
    return np.asarray(hash_floats(rows) @ places)


def _widened(numbers: NDArray[Any]) -> Floats:
    """A large float32 is the number that is printed for it."""
    wide, is_large = numbers.astype(np.float64), np.abs(numbers) >= np.float32(2**24)
    wide[is_large] = numbers[is_large].astype(str).astype(np.float64)
    return wide


def _flat(array: NDArray[Any], dtype: type) -> NDArray[Any]:
    """Always read-only, or numba would compile twice."""
    flat: Any = np.ascontiguousarray(array, dtype).reshape(-1)
    flat.flags.writeable = False
    return flat
