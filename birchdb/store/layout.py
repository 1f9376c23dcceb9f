"""A tree's columns and keys, and their names in SQL. Settled by the first rows, then fixed."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

from birchdb.limits import MAX_NARROW_FEATURES

LABEL_FIELDS = ("cluster_id", "distance", "is_outlier", "run_id")
# PostgreSQL cuts a name at 63 bytes; this leaves room for a number and the longest suffix.
_STEM_BYTES = 48


def sql_name(name: str) -> str:
    """`Body Mass (g)` gives `body_mass_g`."""
    words = re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).lower()).strip("_")
    stem = words.encode()[:_STEM_BYTES].decode(errors="ignore").rstrip("_")
    return f"_{stem}" if stem[:1].isdigit() else stem


def sql_names(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """SQL names that differ from each other and from those taken."""
    used = set(taken)
    result = []
    for position, name in enumerate(names):
        stem = candidate = sql_name(name) or f"x{position}"
        number = 1
        while candidate in used:
            number += 1
            candidate = f"{stem}_{number}"
        used.add(candidate)
        result.append(candidate)
    return result


@dataclass(frozen=True)
class Key:
    name: str
    field: str
    is_integer: bool
    cast: str | None = None  # The PostgreSQL type, such as uuid, that views show the text as.


@dataclass(frozen=True)
class Layout:
    kind: Literal["numeric", "categorical", "baskets"]
    columns: list[str]
    vector_widths: dict[str, int]
    unnamed_columns: int  # How many columns the first source had, if it had no names for them.
    fields: list[str]  # One a feature; none past the narrow limit.
    keys: list[Key]
    tracks_rows: bool
    weight: str | None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(**{**stored, "keys": [Key(**key) for key in stored["keys"]]})

    @property
    def is_named(self) -> bool:
        return not self.unnamed_columns

    @property
    def is_numeric(self) -> bool:
        return self.kind == "numeric"

    @cached_property
    def feature_names(self) -> list[str]:
        return feature_names(self.columns, self.vector_widths)

    @property
    def width(self) -> int:
        return len(self.feature_names)

    @property
    def has_value_columns(self) -> bool:
        """Whether stored rows have a column per value, so that SQL can compare them."""
        return self.is_numeric and not self.vector_widths and self.width <= MAX_NARROW_FEATURES

    @property
    def probability_field(self) -> str:
        """A key may have the plain name."""
        return sql_names(["probability"], [key.field for key in self.keys])[0]

    @property
    def key_columns(self) -> list[str]:
        """The keys' columns in birchdb's own tables."""
        return [f"k{position}" for position in range(len(self.keys))]


def feature_names(columns: list[str], vector_widths: dict[str, int]) -> list[str]:
    names = []
    for column in columns:
        width = vector_widths.get(column)
        names += [column] if width is None else [f"{column}[{index}]" for index in range(width)]
    return names
