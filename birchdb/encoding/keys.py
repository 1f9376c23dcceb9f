"""Keys in the types that a tree keeps them in."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from birchdb.errors import SourceError
from birchdb.limits import MAX_KEY_BYTES
from birchdb.store.layout import Key


def typed_key(key: Key, values: Any, source: str, position: int) -> Any:
    if values.dtype != object:
        return values if key.is_integer else values.astype(str).astype(object)
    texts = values.tolist()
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
