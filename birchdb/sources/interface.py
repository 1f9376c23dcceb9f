"""What every source offers: named columns, and their rows in batches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from birchdb.arrays import Floats

Kind = Literal["integer", "number", "vector", "text", "empty", "other"]


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    width: int = 1  # A vector column's length.
    role: str | None = None  # "primary key" or "foreign key", where the source declares it.


@dataclass(frozen=True)
class Selection:
    """The columns to read, by the source's own names."""

    features: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    weight: str | None = None
    categorical: bool = False  # Read the features as text.


@dataclass(frozen=True)
class Batch:
    """Consecutive rows. Blank rows of a file are not rows."""

    # C-contiguous rows by features, vectors flattened, NaN where missing. A categorical batch
    # has an object array of str or None; a basket is one value that holds a tuple of str.
    values: NDArray[Any]
    # One array a key column: int64 where the source types it so, else objects, str or None.
    keys: list[NDArray[Any]] = field(default_factory=list)
    weights: Floats | None = None  # NaN where missing.

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> Batch:
        weights = None if self.weights is None else self.weights[rows]
        return Batch(self.values[rows], [key[rows] for key in self.keys], weights)

    @staticmethod
    def joined(parts: list[Batch]) -> Batch:
        import numpy as np

        if len(parts) == 1:
            return parts[0]
        keys = [np.concatenate(key) for key in zip(*(part.keys for part in parts), strict=True)]
        weights = [part.weights for part in parts if part.weights is not None]
        values = np.concatenate([part.values for part in parts])
        return Batch(values, keys, np.concatenate(weights) if weights else None)


class Source(Protocol):
    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def is_named(self) -> bool:
        """False where the column names are made up (x0, x1, ...), so position is all there is."""

    def columns(self) -> list[Column]: ...

    def batches(self, selection: Selection) -> Iterator[Batch]:
        """Every row, in order, some megabytes at a time."""
