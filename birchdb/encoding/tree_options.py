"""From the options that a user gave to a tree's settings, and holding later ones to them."""

from dataclasses import asdict
from typing import Any

from birchdb.errors import InvalidValueError
from birchdb.store.catalog import TreeRecord
from birchdb.tree.settings import TreeSettings, capacities_for_page

FOR_NUMBERS = (
    "threshold",
    "absorb",
    "distance",
    "branching",
    "leaf_size",
    "page_size",
    "scale",
    "set_aside_outliers",
    "delay_split",
)


def kind_of(options: dict[str, Any]) -> Any:
    if options.get("baskets"):
        return "baskets"
    return "categorical" if options.get("categorical") else "numeric"


def settings_for(options: dict[str, Any], n_features: int, auto_scale: str) -> TreeSettings:
    chosen = {name: options[name] for name in (*FOR_NUMBERS, "max_entries") if name in options}
    if kind_of(options) != "numeric" and (unused := chosen.keys() & FOR_NUMBERS):
        raise InvalidValueError(f"{min(unused)} is for numeric trees, not {kind_of(options)} ones")
    if page_size := chosen.pop("page_size", None):
        if chosen.keys() & {"branching", "leaf_size"}:
            raise InvalidValueError("give page_size, or branching and leaf_size, not both")
        chosen["branching"], chosen["leaf_size"] = capacities_for_page(page_size, n_features)
    if chosen.get("scale", "auto") == "auto":
        chosen["scale"] = auto_scale
    if chosen.get("max_entries") == 0:
        chosen["max_entries"] = None
    return TreeSettings(n_features, **chosen)


def require_agreement(record: TreeRecord, given: dict[str, Any]) -> None:
    stored = record.options
    if record.layout and record.settings:
        settled = {
            "categorical": not record.layout.is_numeric,
            "baskets": record.layout.kind == "baskets",
            **asdict(record.settings),
            "max_entries": record.settings.max_entries or 0,
        }
        asked = {"scale": "auto", **stored}
        given = {name: value for name, value in given.items() if value != asked.get(name)}
        stored = {**stored, **settled, "page_size": stored.get("page_size")}
    for name, value in given.items():
        if stored.get(name, value) != value:
            raise contradiction(record, name, stored[name], value)


def contradiction(record: TreeRecord, name: str, stored: Any, given: Any) -> InvalidValueError:
    return InvalidValueError(
        f"tree {record.name!r} has {name}={stored!r}, not {given!r}; "
        "leave the option out, change it with `birchdb rebuild`, or use a new tree"
    )
