"""What a clustering is asked for: the options given, over those stored from the last one."""

from dataclasses import dataclass
from typing import Any

from birchdb.errors import InvalidValueError
from birchdb.methods.registry import METHOD_NAMES, Method, find_method
from birchdb.options import ClusterOptions
from birchdb.store.runs import RunRecord

_FOR_CATEGORIES = {"theta": 0.5, "assign": "rock", "neighbors": 5}


@dataclass(frozen=True)
class Asked:
    options: dict[str, Any]  # As a run records them.
    clusterer: Any = None  # A scikit-learn one, which is not stored.

    @property
    def method(self) -> Method:
        name = self.options["method"]
        if self.clusterer is None and "clusterer" in self.options:
            raise InvalidValueError(
                f"the last run used scikit-learn's {name}, which is not stored; "
                "pass it again from Python, or name another method"
            )
        return find_method(name if self.clusterer is None else self.clusterer)

    def size(self, previous: RunRecord | None) -> dict[str, Any]:
        """The k, range of k or distance to aim for. With none given, the last run's k holds."""
        k, distance = self.options.get("k"), self.options.get("distance_threshold")
        if k is None and distance is None and previous and "clusterer" not in self.options:
            k = previous.k
        return {
            "k": k if isinstance(k, int) else None,
            "k_range": tuple(k) if isinstance(k, list) else None,
            "distance_threshold": distance,
        }


def ask(
    stored: dict[str, Any], given: ClusterOptions, *, kind: str, passes: int | None = None
) -> Asked:
    """Raises for whatever no data could make possible, so that it can be asked before ingesting."""
    numeric = kind == "numeric"
    new = given.given()
    method = new.pop("method", None)
    clusterer = None if method is None or isinstance(method, str) else method
    options = {"method": "kmeans" if numeric else "rock", "seed": 0, **stored}
    options.pop("fresh", None)
    if method is not None and method != options["method"]:
        for name in (
            "distance_threshold",
            "clusterer",
            "passes",
            *(["k"] if clusterer is not None else []),
        ):
            options.pop(name, None)
        options["method"] = method
    if clusterer is not None:
        options |= {"method": find_method(clusterer).name, "clusterer": repr(clusterer)}
    if new.keys() & {"k", "distance_threshold"}:
        options = {
            name: value
            for name, value in options.items()
            if name not in ("k", "distance_threshold")
        }
    options |= new | ({} if passes is None else {"passes": passes})
    options = {
        name: value for name, value in options.items() if value or name not in ("fresh", "passes")
    }
    if not numeric:
        _validate_for_categories(options)
        # Baskets share few items even when they are alike.
        return Asked(_FOR_CATEGORIES | ({"theta": 0.25} if kind == "baskets" else {}) | options)
    if unused := new.keys() & _FOR_CATEGORIES.keys():
        raise InvalidValueError(f"{min(unused)} is for categorical trees, and this one is numeric")
    asked = Asked(options, clusterer)
    asked.method.validate(**asked.size(None))
    if options.get("passes"):
        require_centres(options["method"])
    return asked


def require_centres(method: str) -> None:
    able = [name for name in METHOD_NAMES if find_method(name).centre_based]
    if method not in able:
        raise InvalidValueError(
            f"passes move centres, so they need {' or '.join(able)}, not {method}"
        )


def _validate_for_categories(options: dict[str, Any]) -> None:
    if options["method"] != "rock":
        raise InvalidValueError(
            f"a categorical tree is clustered by rock, not by {options['method']}"
        )
    if "distance_threshold" in options or isinstance(options.get("k"), list) or "passes" in options:
        raise InvalidValueError(
            "rock takes a k or auto, and no range, distance_threshold or passes"
        )
