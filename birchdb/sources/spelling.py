"""One text for a value, whichever type held it. Trees store what comes of these spellings."""

import unicodedata
from datetime import timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import orjson

from birchdb.sources.notation import in_standard_notation

_LONGEST_WHOLE = 1000  # Decimal("1e999999") is not written out.


def spelling(value: Any) -> str:
    """Empty if missing. Never fails."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    try:
        return _spelling(value)
    except Exception:  # A frame may hold any object.
        return type(value).__name__


def category(value: Any) -> str:
    """The same for 7, 7.0 and "7.0", for True and "TRUE", and for each ISO form of a time."""
    text = spelling(value).replace("\0", "").strip()  # Fixed-width exports pad with NUL.
    return in_standard_notation(unicodedata.normalize("NFC", text))


def _spelling(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, float | np.floating):
        return "" if value != value else str(value)
    if isinstance(value, int | Decimal):
        exact = Decimal(value)
        return format(exact, "f") if abs(exact.adjusted()) < _LONGEST_WHOLE else str(exact)
    if isinstance(value, bytes | bytearray | memoryview):
        return value.hex()
    if isinstance(value, np.timedelta64):
        value = value.astype("m8[us]").item()
        return "" if value is None else str(value)
    if isinstance(value, timedelta):
        return timedelta.__str__(value)  # pandas has another way.
    if isinstance(value, list | tuple | dict | set | frozenset | np.ndarray):
        try:
            return orjson.dumps(value, _for_json, orjson.OPT_NON_STR_KEYS).decode()
        except TypeError:  # As for a number past 64 bits.
            return str(value)
    text = str(value)
    return "" if text in ("NaT", "<NA>") else text


def _for_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.number | np.bool_):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(map(spelling, value))
    return float(value) if isinstance(value, Decimal) else spelling(value)
