"""The kinds of column by name. Each is a file that is loaded on first use."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from birchdb.encoding.kind import Kind

_CLASSES = {
    "number": "Number",
    "category": "Category",
    "time": "Time",
    "place": "Place",
    "vector": "Vector",
}


def find_kind(name: str) -> type[Kind]:
    kind: type[Kind] = getattr(import_module(f"birchdb.encoding.{name}"), _CLASSES[name])
    return kind
