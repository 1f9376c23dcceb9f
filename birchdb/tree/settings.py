"""The options that shape a tree. Importing this loads neither NumPy nor numba."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TreeSettings:
    n_features: int
    max_entries: int | None = 5000
    threshold: float = 0.0
    absorb: str = "radius"
    distance: str = "d0"
    branching: int = 32
    leaf_size: int = 32
    scale: str = "none"
