"""Keys in the types that a tree keeps them in."""

import math
import re
from contextlib import suppress
from typing import Any

import numpy as np

from birchdb.errors import SourceError
from birchdb.limits import MAX_KEY_BYTES
from birchdb.sources.notation import WHOLE_NUMBERS, in_notation
from birchdb.sources.raw import objects
from birchdb.store.layout import Key


def typed_key(key: Key, values: Any, source: str, position: int) -> Any:
    if key.is_real:
        exact = [None if each is None else exact_number(str(each)) for each in values.tolist()]
        if None not in exact:
            return np.array(exact, object)
        row = exact.index(None)
        found = "null" if values[row] is None else f"{values[row]!r}, but this tree's are numbers"
        raise SourceError(f"{source}, row {position + row + 1:,}: the key {key.name!r} is {found}")
    if values.dtype != object:
        if key.is_integer:
            return values
        values = values.astype(str).astype(object)
    texts = values.tolist()
    if None not in texts:
        texts = in_notation(texts, WHOLE_NUMBERS if key.is_integer else key.notation)
        values = objects(texts)
    if None not in texts and not key.is_integer:
        longest = max(map(len, texts), default=0)
        if 4 * longest <= MAX_KEY_BYTES and "\0" not in "".join(texts):
            return values
    if None not in texts and key.is_integer:
        with suppress(ValueError, OverflowError):
            numbers = list(map(int, texts))
            if list(map(str, numbers)) == texts:
                return np.array(numbers, np.int64)
    for row, text in enumerate(texts, position + 1):
        if fault := _key_fault(text, key):
            raise SourceError(f"{source}, row {row:,}: the key {key.name!r} {fault}")
    return values


def exact_number(text: str) -> str | None:
    """One spelling for each number. SQLite may misread the shortest; 17 digits leave it room."""
    with suppress(ValueError):
        return str(int(text))
    with suppress(ValueError):
        number = float(text)
        if math.isfinite(number):
            return str(int(number)) if number.is_integer() else f"{number:.17g}"
        return None if math.isnan(number) else "-" * (number < 0) + "9e999"
    return None


def _key_fault(text: str | None, key: Key) -> str | None:
    if text is None:
        return "is null"
    if len(text.encode()) > MAX_KEY_BYTES or "\0" in text:
        return f"is longer than {MAX_KEY_BYTES:,} bytes, or holds a NUL character"
    if key.is_integer:
        is_plain = re.fullmatch("0|-?[1-9][0-9]{0,18}", text)
        if not is_plain or not -(2**63) <= int(text) < 2**63:
            return f"is {text!r}, but this tree's keys are 64-bit integers"
    return None
