"""What every source offers: named columns, and their rows in batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from birchdb.arrays import Floats

Kind = Literal["integer", "number", "vector", "boolean", "time", "text", "empty", "other"]


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    width: int = 1  # A vector column's length.
    # Why it is no feature unless it is named, such as "primary key" or "partition column".
    role: str | None = None
    unit: str = ""  # What each of its numbers is written with, such as $, % or kg.


@dataclass(frozen=True)
class Selection:
    """The columns to read, by the source's own names."""

    features: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    weight: str | None = None
    categorical: bool = False  # Read the features as text.
    canonical: bool = False  # That text as `categories` has it, and not as it was typed.
    times: tuple[str, ...] = ()  # Those of the features that are read as seconds since 1970.
    categories: tuple[str, ...] = ()  # Read as categories beside the features.
    coded_at: tuple[int, ...] = ()  # Where each of those goes among the values too, as its code.
    others: tuple[str, ...] = ()  # Of any type, and only hashed.
    is_sample: bool = False  # Only the first rows are wanted, so nothing is read ahead.


@dataclass(frozen=True)
class Categories:
    """One column of a batch. 7, 7.0 and "7.0" are all "7"."""

    codes: NDArray[Any]  # int32: each row's place in `values`, or -1 if it has none.
    values: list[str]  # All different. A slice keeps those that it no longer uses.

    def __getitem__(self, rows: Any) -> Categories:
        return Categories(self.codes[rows], self.values)

    def texts(self) -> NDArray[Any]:
        """Each row's str or None."""
        import numpy as np

        return np.array([*self.values, None], object)[self.codes]

    @staticmethod
    def recoded(codes: NDArray[Any], texts: Sequence[str | None]) -> Categories:
        """From places in a list that may have repeats and None."""
        import numpy as np

        places = {text: n for n, text in enumerate(dict.fromkeys(filter(None, texts)))}
        new = np.array([places[text] if text else -1 for text in texts], np.int32)
        return Categories(new[codes], list(places))

    @staticmethod
    def joined(parts: Sequence[Categories]) -> Categories:
        import numpy as np

        texts: list[str | None] = []
        codes = []
        for part in parts:
            codes.append(part.codes + len(texts) + 1)
            texts += [None, *part.values]
        return Categories.recoded(np.concatenate(codes), texts)


@dataclass(frozen=True)
class Batch:
    """Consecutive rows. Blank rows of a file are not rows."""

    # C-contiguous rows by features, vectors flattened, NaN where missing. A categorical batch
    # has an object array of str or None; a basket is one value that holds a tuple of str.
    values: NDArray[Any]
    # One array a key column: int64 where the source types it so, else objects, str or None.
    keys: list[NDArray[Any]] = field(default_factory=list)
    weights: Floats | None = None  # NaN where missing.
    others: NDArray[Any] | None = None  # uint64, rows by columns: see `hashes`.
    categories: list[Categories] = field(default_factory=list)
    texts: NDArray[Any] | None = None  # str or None, once a tree's encoder has noted them.

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> Batch:
        return Batch(
            self.values[rows],
            [key[rows] for key in self.keys],
            None if self.weights is None else self.weights[rows],
            None if self.others is None else self.others[rows],
            [column[rows] for column in self.categories],
            None if self.texts is None else self.texts[rows],
        )

    @staticmethod
    def joined(parts: list[Batch]) -> Batch:
        import numpy as np

        if len(parts) == 1:
            return parts[0]
        keys = [np.concatenate(key) for key in zip(*(part.keys for part in parts), strict=True)]
        weights = [part.weights for part in parts if part.weights is not None]
        others = [part.others for part in parts if part.others is not None]
        texts = [part.texts for part in parts if part.texts is not None]
        return Batch(
            np.concatenate([part.values for part in parts]),
            keys,
            np.concatenate(weights) if weights else None,
            np.concatenate(others) if others else None,
            list(map(Categories.joined, zip(*(part.categories for part in parts), strict=True))),
            np.concatenate(texts) if texts else None,
        )


class Source(Protocol):
    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def is_named(self) -> bool:
        """False where the column names are made up (x0, x1, ...), so position is all there is."""

    @property
    def names(self) -> list[str]:
        """Of the columns. These cost no look at the values."""

    def columns(self, names: Sequence[str] | None = None) -> list[Column]:
        """Those with these names, or all."""

    def batches(self, selection: Selection) -> Iterator[Batch]:
        """Every row, in order, some megabytes at a time."""
