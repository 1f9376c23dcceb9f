"""What a clustering is asked for: the options given, over those stored from the last one."""

from dataclasses import dataclass
from typing import Any

from birchdb.errors import InvalidValueError
from birchdb.handle.open_tree import OpenTree
from birchdb.methods.registry import METHODS, OWN_OPTIONS, Method, find_method
from birchdb.options import ClusterOptions
from birchdb.store.runs import RunRecord

_SIZES = {"k", "distance_threshold"}


@dataclass(frozen=True)
class Asked:
    method: Method
    options: dict[str, Any]  # As a run records them.

    def size(self, previous: RunRecord | None) -> dict[str, Any]:
        """The k, range of k or distance to aim for. With none, the last run's k may hold."""
        k, distance = self.options.get("k"), self.options.get("distance_threshold")
        is_free = k is None and distance is None and self.method.takes_k
        if (
            is_free
            and previous
            and not self.method.keeps_choosing
            and "clusterer" not in self.options
        ):
            k = previous.k
        return {
            "k": k if isinstance(k, int) else None,
            "k_range": tuple(k) if isinstance(k, list) else None,
            "distance_threshold": distance,
        }


def ask(
    tree: OpenTree, given: ClusterOptions, passes: int | None = None, *, kind: str = "numeric"
) -> Asked:
    """Raises for whatever no data could make possible, so that it can be asked before ingesting.

    `kind` is for a tree that has no columns yet.
    """
    stored = {}
    if tree.is_stored:
        with tree.reading() as access:
            stored = access.published_run().options if access.record.run_id else {}
    kind = tree.record.layout.kind if tree.record.layout else kind
    stored = {"method": "auto" if kind == "numeric" else "rock", "seed": 0, **stored}
    new = given.given() | ({} if passes is None else {"passes": passes})
    if new.keys() & _SIZES and stored["method"] == _default_for(stored):
        new = {"method": _default_for(new), **new}
    if "clusterer" in stored and new.get("method", stored["method"]) == stored["method"]:
        raise InvalidValueError(
            f"the last run used scikit-learn's {stored['method']}, which is not stored; "
            "pass it again from Python, or name another method"
        )
    method = find_method(new.get("method", stored["method"]), kind)
    if not isinstance(new.get("method", ""), str):
        new |= {"method": method.name, "clusterer": repr(new["method"])}
    own = method.options(kind)
    foreign = OWN_OPTIONS - own.keys()
    if unused := foreign & new.keys():
        raise _not_taken(min(unused), method, kind)
    outdated = {"fresh", *foreign}
    if "clusterer" in new or method.name != stored["method"]:
        outdated |= {"distance_threshold", "clusterer", "passes"}
    if new.keys() & {"clusterer", *_SIZES}:
        outdated |= _SIZES
    if not method.takes_k or (method.name == "auto" != stored["method"]):
        outdated.add("k")
    if "clusterer" in new:
        outdated.add("min_size")
        if new.get("min_size"):
            raise InvalidValueError(f"min_size is for birchdb's own methods, not {method.name}")
    options = own | {name: value for name, value in stored.items() if name not in outdated} | new
    for name in ("fresh", "passes", "min_size"):
        if not options.get(name):
            options.pop(name, None)
    return _validated(Asked(method, options))


def _default_for(options: dict[str, Any]) -> str:
    is_fixed = isinstance(options.get("k"), int) or "distance_threshold" in options
    return "kmeans" if is_fixed else "auto"


def _not_taken(option: str, method: Method, kind: str) -> InvalidValueError:
    takers = [each for each in METHODS.values() if option in each.options(kind)]
    if kind == "numeric" and all(each.categorical for each in takers):
        return InvalidValueError(f"{option} is for categorical trees, and this one is numeric")
    names = " or ".join(each.name for each in takers)
    return InvalidValueError(f"{option} is for {names}, not {method.name}")


def _validated(asked: Asked) -> Asked:
    method, size = asked.method, asked.size(None)
    if not method.categorical:
        method.validate(**size)
    elif size["k_range"] or asked.options.keys() & {"distance_threshold", "passes"}:
        raise InvalidValueError(
            f"{method.name} takes a k or auto, and no range, distance_threshold or passes"
        )
    if "passes" in asked.options and method.name != "auto":  # It then keeps to centres.
        require_centres(method.name)
    return asked


def require_centres(method: str) -> None:
    able = [name for name, each in METHODS.items() if each.centre_based]
    if method not in able:
        raise InvalidValueError(
            f"passes move centres, so they need {' or '.join(able)}, not {method}"
        )
