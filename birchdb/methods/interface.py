"""What every phase 3 method takes and gives. All values are in scaled units."""

from __future__ import annotations

from dataclasses import dataclass, field

from birchdb.arrays import Flags, Floats, Ints


@dataclass(frozen=True)
class Entries:
    """Leaf entries, centred and scaled so that plain Euclidean distance applies."""

    n: Floats
    mean: Floats
    ssd: Floats  # Summed over the columns.

    def __len__(self) -> int:
        return len(self.n)

    def __getitem__(self, rows: Flags | Ints | slice) -> Entries:
        return Entries(self.n[rows], self.mean[rows], self.ssd[rows])


@dataclass(frozen=True)
class Request:
    """How many clusters: `k`, or a `distance_threshold`, or else the best k in `k_range`."""

    k: int | None = None
    distance_threshold: float | None = None
    k_range: tuple[int, int] | None = None  # None leaves the range to the search.
    seed: int = 0
    warm_centers: Floats | None = None  # The previous run's centres, of any number.


@dataclass(frozen=True)
class Prototypes:
    """Labels a row by its nearest prototype: a centre, a medoid, an entry or a representative."""

    prototypes: Floats
    labels: Ints  # Each prototype's cluster.
    limits: Floats  # A row farther than this from its prototype is an outlier.


@dataclass(frozen=True)
class Clustering:
    """A method's answer. Clusters are numbered from 0, and each has a member that is no outlier."""

    labels: Ints  # Each entry's cluster; an outlier has its nearest.
    is_outlier: Flags
    model: Prototypes
    linkage: Floats | None = None  # SciPy's format, over all the summary's entries.
    k_scores: dict[int, float] = field(default_factory=dict)  # Higher is better.
