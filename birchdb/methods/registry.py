"""The methods by name. Importing this loads neither NumPy nor numba; each method loads on use."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from birchdb.errors import InvalidValueError
from birchdb.limits import MAX_CLUSTERS

if TYPE_CHECKING:
    from birchdb.methods.interface import Clustering, Entries, Request
    from birchdb.methods.models.interface import Model

# Up to this width, single linkage finds its edges with a k-d tree.
MAX_KD_TREE_FEATURES = 4

_MAX_VALUES = 2**24  # Entries times features: 134 MB for each copy of the centres.


@dataclass(frozen=True)
class Method:
    """A way to cluster leaf entries, and what it can be asked."""

    name: str
    run: Callable[[Entries, Request], Clustering]
    size: Callable[[int], int]
    hierarchical: bool = False  # Its partitions carry merges, which can be cut again.
    centre_based: bool = False  # Prototype i is cluster i's mean.
    takes_k: bool = True
    takes_distance: bool = False

    def max_entries(self, n_features: int) -> int:
        """The most entries that it clusters; more must be condensed first."""
        return min(self.size(n_features), _MAX_VALUES // max(n_features, 1))

    def validate(
        self,
        k: int | None = None,
        distance_threshold: float | None = None,
        k_range: tuple[int, int] | None = None,
    ) -> None:
        """Refuse what no data could make possible."""
        asked = [value for value in (k, distance_threshold, k_range) if value is not None]
        if len(asked) > 1:
            raise InvalidValueError("give only one of k, a range of k and distance_threshold")
        if distance_threshold is not None:
            self._validate_distance(distance_threshold)
        elif asked and not self.takes_k:
            raise InvalidValueError(
                f"{self.name} has no parameter for the number of clusters; leave k out"
            )
        for value in (k,) if k is not None else k_range or ():
            if isinstance(value, bool) or not hasattr(value, "__index__"):
                raise InvalidValueError(f"k must be a whole number, not {value!r}")
            if not 1 <= value <= MAX_CLUSTERS:
                raise InvalidValueError(f"k must be from 1 to {MAX_CLUSTERS:,}, not {value}")
        if k_range is not None and k_range[0] > k_range[1]:
            raise InvalidValueError(f"the range of k is empty: {k_range[0]}..{k_range[1]}")

    def _validate_distance(self, distance: float) -> None:
        if not self.takes_distance:
            able = ", ".join(name for name in METHOD_NAMES if _METHODS[name].takes_distance)
            raise InvalidValueError(
                f"{self.name} takes no distance_threshold; these methods do: {able}"
            )
        if not (hasattr(distance, "__float__") and 0 <= distance < math.inf):
            raise InvalidValueError(
                f"distance_threshold must be a finite number, 0 or more, not {distance!r}"
            )

    def cluster(self, summary: Entries, request: Request) -> Clustering:
        self.validate(request.k, request.distance_threshold, request.k_range)
        count, width = summary.mean.shape
        if count == 0:
            raise InvalidValueError("there are no rows to cluster")
        if count > self.max_entries(width):
            raise InvalidValueError(
                f"{self.name} clusters at most {self.max_entries(width):,} entries of {width} "
                f"features, not {count:,}; condense them first"
            )
        return self.run(summary, request)


def check_cluster_count(k: int, distance_threshold: float) -> None:
    if k > MAX_CLUSTERS:
        raise InvalidValueError(
            f"distance_threshold {distance_threshold:g} gives more than {MAX_CLUSTERS:,} "
            "clusters; raise it"
        )


def _lazily(module: str, *arguments: Any) -> Callable[[Entries, Request], Clustering]:
    def run(summary: Entries, request: Request) -> Clustering:
        return import_module(f"birchdb.methods.{module}").cluster(*arguments, summary, request)

    return run


def _at_most(entries: int) -> Callable[[int], int]:
    return lambda n_features: entries


def matrix_size(n_features: int) -> int:
    """The distance matrix and three copies of the centres take at most 400 MB."""
    copies = 3 * n_features // 2
    return min(7_000, math.isqrt(50_000_000 + copies**2) - copies)


def _all_pairs_size(n_features: int, work: float = 2.5e10) -> int:
    """Without a matrix, time is the limit: it grows with entries squared times features."""
    return min(10_000, int(math.sqrt(work / max(n_features, 1))))


def _spanning_size(n_features: int) -> int:
    return 200_000 if n_features <= MAX_KD_TREE_FEATURES else _all_pairs_size(n_features)


_hierarchy = partial(Method, size=matrix_size, hierarchical=True, takes_distance=True)

_METHODS = {
    method.name: method
    for method in (
        Method("kmeans", _lazily("kmeans.method"), _at_most(50_000), centre_based=True),
        Method("kmedoids", _lazily("kmedoids"), matrix_size),
        _hierarchy("ward", _lazily("hierarchy.linkage", "ward")),
        _hierarchy("single", _lazily("hierarchy.linkage", "single"), size=_spanning_size),
        _hierarchy("complete", _lazily("hierarchy.linkage", "complete")),
        _hierarchy("average", _lazily("hierarchy.linkage", "average")),
        _hierarchy("centroid", _lazily("hierarchy.linkage", "centroid")),
        _hierarchy("diana", _lazily("hierarchy.diana")),
        Method(
            "cure",
            _lazily("cure.method"),
            partial(_all_pairs_size, work=3.2e9),
            takes_distance=True,
        ),
        Method("chameleon", _lazily("chameleon.method"), _all_pairs_size),
        Method(
            "leader", _lazily("leader"), _at_most(50_000), centre_based=True, takes_distance=True
        ),
    )
}

METHOD_NAMES = tuple(_METHODS)


def find_method(method: Any) -> Method:
    """The method of that name, or one that runs a scikit-learn clusterer."""
    if not isinstance(method, str):
        return _external(method)
    if method == "rock":
        raise InvalidValueError("rock is for categorical trees, and this tree is numeric")
    if method not in _METHODS:
        raise InvalidValueError(f"unknown method {method!r}; choose from {', '.join(METHOD_NAMES)}")
    return _METHODS[method]


def _external(clusterer: Any) -> Method:
    if isinstance(clusterer, type):
        name = clusterer.__name__
        raise InvalidValueError(f"method needs an instance such as {name}(), not the class")
    if not (hasattr(clusterer, "fit_predict") and hasattr(clusterer, "get_params")):
        raise InvalidValueError(
            f"method must be a name or a scikit-learn clusterer, not {type(clusterer).__name__}"
        )
    from birchdb.methods.external import as_method

    return as_method(clusterer)


def model_of(method: str) -> type[Model]:
    path = "vote.SampleVote" if method == "rock" else "prototypes.NearestPrototype"
    module, name = path.split(".")
    found: type[Model] = getattr(import_module(f"birchdb.methods.models.{module}"), name)
    return found
