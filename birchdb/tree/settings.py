"""The options that shape a tree. Importing this loads neither NumPy nor numba."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import NamedTuple

from birchdb.errors import InvalidValueError
from birchdb.limits import MAX_FEATURES, MAX_MAGNITUDE

ABSORPTIONS = ("radius", "diameter", "centroid")
DISTANCES = ("d0", "d1", "d2", "d3", "d4")
SCALES = ("none", "standard")
MAX_PAGE_ENTRIES = 4096
_MAX_BUDGET = 10**12


class Block(NamedTuple):
    """The coordinates of one column, which are scaled together."""

    coordinates: Sequence[int]
    kind: str  # "plain", a "number" that may be sparse, or a category's "indicators".
    weight: float = 1.0


@dataclass(frozen=True)
class TreeSettings:
    n_features: int
    max_entries: int | None = 5000
    threshold: float = 0.0
    absorb: str = "radius"
    distance: str = "d4"
    branching: int = 32
    leaf_size: int = 32
    scale: str = "none"
    set_aside_outliers: bool = False
    delay_split: bool = False
    # A coordinate in no block is a passenger. Without any, each is a plain block of its own.
    blocks: Sequence[Block] = ()

    def __post_init__(self) -> None:
        self._require_count("n_features", 1, MAX_FEATURES)
        self._require_count("branching", 2, MAX_PAGE_ENTRIES)
        self._require_count("leaf_size", 1, MAX_PAGE_ENTRIES)
        if self.max_entries is not None:
            self._require_count("max_entries", 1, _MAX_BUDGET)
        if not isinstance(self.threshold, Real) or not 0 <= float(self.threshold) <= MAX_MAGNITUDE:
            raise InvalidValueError(
                f"threshold must be a number from 0 to {MAX_MAGNITUDE:g}, not {self.threshold!r}"
            )
        object.__setattr__(self, "threshold", float(self.threshold))
        self._require_choice("absorb", ABSORPTIONS)
        self._require_choice("distance", DISTANCES)
        self._require_choice("scale", SCALES)
        for name in ("set_aside_outliers", "delay_split"):
            self._require_choice(name, (True, False))
            object.__setattr__(self, name, bool(getattr(self, name)))
        blocks = (Block(tuple(places), *rest) for places, *rest in map(tuple, self.blocks))
        object.__setattr__(self, "blocks", tuple(blocks))

    def is_like(self, other: "TreeSettings | None") -> bool:
        """Whether the same options were chosen. The coordinates follow the data."""
        return other is not None and other == replace(
            self, n_features=other.n_features, blocks=other.blocks
        )

    @property
    def unscaled_metric(self) -> list[float]:
        metric = [0.0 if self.blocks else 1.0] * self.n_features
        for block in self.blocks:
            for coordinate in block.coordinates:
                metric[coordinate] = block.weight
        return metric

    def _require_count(self, name: str, least: int, most: int) -> None:
        object.__setattr__(self, name, checked_count(name, getattr(self, name), least, most))

    def _require_choice(self, name: str, choices: tuple[object, ...]) -> None:
        if (value := getattr(self, name)) not in choices:
            raise InvalidValueError(
                f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}"
            )


def checked_count(name: str, value: object, least: int, most: int = _MAX_BUDGET) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise InvalidValueError(
            f"{name} must be a whole number from {least} to {most:,}, not {value!r}"
        )
    return int(value)


def capacities_for_page(page_size: int, n_features: int) -> tuple[int, int]:
    """B and L for pages of this many bytes.

    A CF takes 8 bytes for its weight and 16 a feature. An inner entry adds a pointer to its child,
    and a leaf has two pointers to its neighbours.
    """
    entry = 8 + 16 * n_features
    page_size = checked_count(f"page_size for {n_features} features", page_size, 2 * (entry + 8))
    return (
        min(page_size // (entry + 8), MAX_PAGE_ENTRIES),
        min((page_size - 16) // entry, MAX_PAGE_ENTRIES),
    )
