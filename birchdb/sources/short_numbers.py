"""The commonest block of a long CSV, read three times as fast as Polars does: short numerals.

Up to 15 digits are a whole number that a double holds exactly, and so is a power of ten up to
1e22. One division or product of the two is then the correctly rounded value, as from `float`.
This reader settles nothing else: at the first other cell it leaves the whole block to Polars.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.compiled.jit import kernel, subroutine

_MOST_DIGITS = 15
_POWERS = np.array([float(10**exponent) for exponent in range(23)])
_LF, _CR, _QUOTE, _PLUS, _MINUS, _POINT, _ZERO, _E, _CAPITAL_E, _TILDE = b'\n\r"+-.0eE~'
_ONE = np.uint64(1)  # With unsigned positions, numba has no negative index to look for.


def short_numbers(
    lines: memoryview, delimiter: str, width: int, positions: Sequence[int]
) -> Floats | None:
    """These columns of each line, NaN where empty; or None if any line is in the least doubt."""
    data = np.frombuffer(lines, np.uint8)
    if data[-1] != _LF:  # It is what stops every loop of the kernel.
        return None
    places = np.full(width, -1)
    places[list(positions)] = range(len(positions))
    n_rows = np.count_nonzero(data == _LF)
    if n_rows * width > len(data):  # Short lines under a wide header must not claim its memory.
        return None
    matrix = np.empty((n_rows, len(positions)))
    return matrix if _fill(matrix, data, ord(delimiter), places, _POWERS) else None


@subroutine(_nrt=False, inline="always")
def _digits(data: Any, at: Any, value: Any) -> tuple[Any, Any]:
    """Where the digits from `at` end, and `value` with them appended."""
    while np.uint8(data[at] - _ZERO) < 10:
        value = 10 * value + (np.int64(data[at]) - _ZERO)
        at += _ONE
    return at, value


@kernel(_nrt=False)
def _fill(matrix: Floats, data: Any, delimiter: int, places: Ints, powers: Floats) -> bool:
    at = np.uint64(0)
    for row in range(len(matrix)):
        has_number = False
        for column in range(len(places)):
            place = places[column]
            if place < 0:
                while data[at] != delimiter and data[at] > _CR:
                    if data[at] == _QUOTE or data[at] > _TILDE:
                        return False
                    at += _ONE
            elif data[at] == delimiter or data[at] <= _CR:
                matrix[row, place] = np.nan
            else:
                is_negative = data[at] == _MINUS
                start = at + np.uint64(is_negative)
                at, whole = _digits(data, start, 0)
                n_digits, exponent = np.int64(at - start), 0
                if data[at] == _POINT:
                    start = at + _ONE
                    at, whole = _digits(data, start, whole)
                    exponent = -int(np.int64(at - start))
                    n_digits -= exponent
                if data[at] == _E or data[at] == _CAPITAL_E:
                    sign = data[at + _ONE]
                    start = at + _ONE + np.uint64((sign == _MINUS) | (sign == _PLUS))
                    at, power = _digits(data, start, 0)
                    if not 0 < np.int64(at - start) <= 3:
                        return False
                    exponent += -power if sign == _MINUS else power
                if not 0 < n_digits <= _MOST_DIGITS or abs(exponent) >= len(powers):
                    return False
                size = whole * powers[exponent] if exponent > 0 else whole / powers[-exponent]
                matrix[row, place] = size * (1 - 2 * is_negative)
                has_number = True
            is_last = column == len(places) - 1
            at += np.uint64(is_last and data[at] == _CR)
            if data[at] != (_LF if is_last else delimiter):
                return False
            at += _ONE
        if not has_number:  # It may be a blank line, which is no row.
            return False
    return True
