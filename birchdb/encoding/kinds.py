"""The kinds of column by name. Each is a module that is loaded on first use."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol, cast

if TYPE_CHECKING:
    from birchdb.arrays import Flags

_MODULES = {"numeric": "number", "categorical": "category", "baskets": "category"}


class Kind(Protocol):
    DTYPE: type
    EXPECTED: str  # What a sound value is, for messages.

    def inspect(self, values: Any) -> tuple[Any, Flags | None, Flags | None]:
        """The values in one spelling, and which are missing and which are refused, if any."""

    def has_enough(self, values: Any) -> Flags:
        """The rows that can be clustered."""


def find_kind(name: str) -> Kind:
    return cast(Kind, import_module(f"birchdb.encoding.{_MODULES[name]}"))
