"""The kinds of column by name. Each is a file that is loaded on first use."""

from __future__ import annotations

from importlib import import_module
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from birchdb.encoding.kind import Kind

_CLASSES = {
    "number": "Number",
    "category": "Category",
    "time": "Time",
    "place": "Place",
    "vector": "Vector",
}


def kind_named(name: str) -> type[Kind]:
    kind: type[Kind] = getattr(import_module(f"birchdb.encoding.{name}"), _CLASSES[name])
    return kind


def find_kind(name: str) -> Any:
    return SimpleNamespace(DTYPE=float if name == "numeric" else object)
