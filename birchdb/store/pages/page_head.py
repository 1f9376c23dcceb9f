"""A tree's head: the one row that every change of its pages goes through. No NumPy is loaded."""

import math
from typing import Any, NamedTuple

import orjson

from birchdb.store.db.transaction import Transaction
from birchdb.tree.errors import damage
from birchdb.tree.settings import TreeSettings

MAX_HEIGHT = 4096
MAX_NODE_ID = 2**28
MAX_ENTRY_ID = 2**53


class Head(NamedTuple):
    version: int
    n: float
    n_entries: int  # In the leaves.
    n_set_aside: int
    n_nodes: int
    root_id: int | None
    height: int
    next_entry_id: int
    next_node_id: int
    rebuilds: int
    threshold: float
    scale_frozen: bool
    metric: list[float]
    scale_basis: list[float] | None


_SELECT = f"SELECT {', '.join(Head._fields)} FROM birchdb_heads WHERE tree_id = ?"


def empty_head(settings: TreeSettings) -> Head:
    metric = settings.unscaled_metric
    return Head(0, 0.0, 0, 0, 0, None, 0, 1, 1, 0, settings.threshold, False, metric, None)


def _stored(value: Any) -> Any:
    if isinstance(value, list):
        return orjson.dumps(value).decode()
    return int(value) if isinstance(value, bool) else value


def put_head(tx: Transaction, tree_id: int, head: Head) -> None:
    tx.sql("DELETE FROM birchdb_heads WHERE tree_id = ?", (tree_id,))
    tx.sql(
        f"INSERT INTO birchdb_heads (tree_id, {', '.join(Head._fields)}) "
        f"VALUES (?{', ?' * len(head)})",
        (tree_id, *map(_stored, head)),
    )


def update_head(tx: Transaction, tree_id: int, old: Head, new: Head) -> None:
    changed = {
        name: _stored(now)
        for name, was, now in zip(Head._fields, old, new, strict=True)
        if now != was
    }
    statement = f"UPDATE birchdb_heads SET {' = ?, '.join(changed)} = ? WHERE tree_id = ?"
    tx.defer("birchdb_heads", statement, (*changed.values(), tree_id))


def read_version(tx: Transaction, tree_id: int) -> Any:
    query = "SELECT version FROM birchdb_heads WHERE tree_id = ?"
    return tx.hints.get(("head version", tree_id)) or tx.scalar(query, (tree_id,))


def _is_count(value: Any, most: int = 2**62) -> bool:
    return isinstance(value, int) and 0 <= value <= most


def _is_size(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def _sizes(text: Any, length: int | None) -> list[float] | None:
    try:
        values = orjson.loads(text)
    except orjson.JSONDecodeError:
        return None
    is_sound = isinstance(values, list) and values and all(map(_is_size, values))
    return values if is_sound and length in (None, len(values)) else None


def inspect_head(
    tx: Transaction, tree_id: int, n_features: int | None = None
) -> tuple[Head | None, list[str]]:
    """The head as stored, and the names of its fields that cannot be right."""
    rows = tx.sql(_SELECT, (tree_id,)).fetchall()
    if not rows:
        return None, []
    raw = Head(*rows[0])
    head = raw._replace(
        scale_frozen=bool(raw.scale_frozen),
        metric=_sizes(raw.metric, n_features) or [],
        scale_basis=None if raw.scale_basis is None else _sizes(raw.scale_basis, n_features),
    )
    has_node_ids = _is_count(head.next_node_id, MAX_NODE_ID) and head.next_node_id > 0
    counts = ("version", "n_entries", "n_set_aside", "n_nodes", "rebuilds")
    is_sound = {name: _is_count(getattr(head, name)) for name in counts} | {
        "n": _is_size(head.n),
        "threshold": _is_size(head.threshold),
        "next_entry_id": _is_count(head.next_entry_id, MAX_ENTRY_ID) and head.next_entry_id > 0,
        "next_node_id": has_node_ids,
        "root_id": head.root_id is None
        or (has_node_ids and _is_count(head.root_id, head.next_node_id - 1) and head.root_id > 0),
        "height": _is_count(head.height, MAX_HEIGHT)
        and (head.height > 0) == (head.root_id is not None),
        "metric": bool(head.metric),
        "scale_basis": (head.scale_basis is None) == (raw.scale_basis is None),
    }
    return head, [name for name, verdict in is_sound.items() if not verdict]


def read_head(tx: Transaction, tree_id: int, n_features: int | None = None) -> Head:
    head, unsound = inspect_head(tx, tree_id, n_features)
    if head is None:
        raise damage("it has no head")
    if unsound:
        raise damage(f"its head has an impossible {unsound[0]}")
    return head
