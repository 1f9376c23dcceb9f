"""A categorical tree's summary: a uniform sample of its rows, kept as rows.

Each row draws a priority from its number. The sample is the live rows under a cutoff, which
falls whenever they outgrow the budget, so it does not depend on batches or restarts.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import orjson

from birchdb.arrays import Floats, Ints
from birchdb.errors import InvalidValueError
from birchdb.store.db import bulk
from birchdb.store.db.transaction import Transaction
from birchdb.store.layout import Layout
from birchdb.store.rows import NO_ENTRY, cells_from_json
from birchdb.store.schema.tables import samples
from birchdb.tree.errors import damage

NO_CUTOFF = 2**63 - 1
_ROUNDING = 1e-9
# `room` is how many rows the sample had when its cutoff last fell.
_EMPTY = {"version": 0, "n": 0.0, "n_entries": 0, "next_id": 1, "cutoff": NO_CUTOFF, "room": 0}


def _priorities(ids: Ints) -> Ints:
    """A bijective mix of the bits (SplitMix64's), so that no two rows tie."""
    bits = ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return (bits ^ (bits >> np.uint64(31))).view(np.int64)


def _rate(cutoff: int) -> float:
    return (cutoff + 2**63) / (NO_CUTOFF + 2**63)


def is_thin(state: dict[str, Any]) -> bool:
    """Whether deletions have taken over half of a sample that leaves rows out."""
    return bool(2 * state.get("n_entries", 0) < state.get("room", 0))


class Sample:
    """Changes as a CFTree does. The caller stores `state` in the same transaction."""

    def __init__(
        self, tx: Transaction, tree_id: int, budget: int | None, state: dict[str, Any]
    ) -> None:
        self._tx = tx
        self._tree_id = tree_id
        self._budget = budget
        self._of_tree = f"birchdb_samples WHERE tree_id = {tree_id}"
        self.state = {**_EMPTY, **state}

    def insert(self, values: Any, weights: Floats | None = None, *, want_ids: bool = False) -> Ints:
        weights = np.ones(len(values)) if weights is None else weights
        ids = self.state["next_id"] + np.arange(len(values))
        self.state["next_id"] += len(values)
        self._admit(ids, values, weights, self._budget)
        self._count(float(weights.sum()))
        return ids

    def absorb(self, values: Any, weights: Floats, state: dict[str, Any]) -> None:
        """Add another tree's sample, given in order of priority. The thinner one sets the rate."""
        theirs = {**_EMPTY, **state}
        cutoff = min(self.state["cutoff"], theirs["cutoff"])
        self._lower_cutoff(cutoff)
        count = round(len(values) * _rate(cutoff) / _rate(theirs["cutoff"]))
        # Their rows are drawn already, so they take the next ids that pass the cutoff.
        ids = np.empty(0, np.int64)
        while len(ids) < count:
            tried = self.state["next_id"] + np.arange(2**16)
            ids = np.append(ids, tried[_priorities(tried) < cutoff])
            self.state["next_id"] += len(tried)
        self._admit(ids[:count], values[:count], weights[:count], self._budget)
        self._count(theirs["n"])

    def draw_again(self, rows: Iterator[tuple[Ints, Any, Floats]]) -> None:
        """From every live row's id, values and weight."""
        room = self.state["room"] or self._budget
        self._delete("TRUE", [])
        self.state |= {"n": 0.0, "n_entries": 0, "cutoff": NO_CUTOFF, "room": 0}
        for ids, values, weights in rows:
            self._admit(ids, values, weights, room)
            self.state["n"] += float(weights.sum())
        self._count(0)

    def remove(self, entry_ids: Ints, values: Any, weights: Floats) -> Ints:
        self._delete(*bulk.among_ids(self._tx, "entry_id", entry_ids))
        self._count(-float(weights.sum()))
        return entry_ids[:0]

    def forget_values(self, values: Any, weights: Floats | None = None) -> None:
        """Take out of the sample as many of these rows as it is likely to hold."""
        weights = np.ones(len(values)) if weights is None else weights
        if weights.sum() > self.state["n"] * (1 + _ROUNDING):
            raise InvalidValueError(
                "these are more rows than the tree holds; nothing was forgotten"
            )
        holders: dict[Any, list[int]] = defaultdict(list)
        ids, *held = read_sample(self._tx, self._tree_id, values.shape[1])
        for entry_id, row in sorted(zip(ids.tolist(), _identities(*held), strict=True)):
            holders[row].append(entry_id)
        rate, leaving = _rate(self.state["cutoff"]), []
        for row, count in Counter(_identities(values, weights)).items():
            sampled = holders[row]
            if count > len(sampled) and self.state["cutoff"] == NO_CUTOFF:
                raise InvalidValueError(
                    "some of these rows are not in the tree; nothing was forgotten"
                )
            copies = max(count, 1 + (len(sampled) - 1) / rate)
            leaving += sampled[: round(len(sampled) * count / copies)]
        self.remove(np.array(leaving, np.int64), values, weights)

    def condense(self, max_entries: int | None) -> None:
        if max_entries and self.state["n_entries"] > max_entries:
            query = f"SELECT priority FROM {self._of_tree} ORDER BY priority LIMIT 1 OFFSET ?"
            cutoff = self._tx.scalar(query, [max_entries])
            if cutoff is None:
                raise damage("its sample has fewer rows than recorded")
            self._lower_cutoff(cutoff)
            self.state["room"] = max_entries
            self._count(0)

    def mend(self, width: int) -> int:
        """Drop the rows that cannot be read, count the rest again, and say how many went."""
        rows = _stored(self._tx, self._tree_id)
        unsound = np.array([row[0] for row in rows if not _is_sound(row, width)], np.int64)
        self._delete(*bulk.among_ids(self._tx, "entry_id", unsound))
        self.state["n_entries"] = len(rows) - len(unsound)
        if self.state["cutoff"] == NO_CUTOFF:
            self.state["n"] = sum(row[2] for row in rows if _is_sound(row, width))
        self._count(0)
        return len(unsound)

    def _admit(self, ids: Ints, values: Any, weights: Floats, budget: int | None) -> None:
        priorities = _priorities(ids)
        chosen = np.flatnonzero(priorities < self.state["cutoff"])
        if budget:  # One past the budget tells where the new cutoff is.
            chosen = np.sort(chosen[np.argsort(priorities[chosen])[: budget + 1]])
        items = [orjson.dumps(row).decode() for row in values[chosen].tolist()]
        columns = {"entry_id": ids[chosen], "priority": priorities[chosen], "n": weights[chosen]}
        bulk.insert_rows(self._tx, samples, {"tree_id": self._tree_id, **columns, "items": items})
        self.state["n_entries"] += len(chosen)
        self.condense(budget)

    def _lower_cutoff(self, cutoff: int) -> None:
        self.state["cutoff"] = cutoff
        self._delete("priority >= ?", [cutoff])

    def _delete(self, condition: str, parameters: list[Any]) -> None:
        deleted = self._tx.sql(f"DELETE FROM {self._of_tree} AND {condition}", parameters)
        self.state["n_entries"] -= deleted.rowcount

    def _count(self, weight: float) -> None:
        n = self.state["n"] + weight
        self.state["n"] = n if n > _ROUNDING * self.state["n"] or self.state["n_entries"] else 0.0
        self.state["version"] += 1


def _identities(values: Any, weights: Floats) -> Iterator[tuple[Any, ...]]:
    """Equal for rows that are the same, in whatever order a basket lists its items."""
    for row, weight in zip(values.tolist(), weights.tolist(), strict=True):
        yield weight, *(frozenset(cell) if isinstance(cell, tuple) else cell for cell in row)


def _stored(tx: Transaction, tree_id: int) -> list[tuple[Any, ...]]:
    query = "SELECT entry_id, items, n FROM birchdb_samples WHERE tree_id = ? ORDER BY priority"
    return list(tx.sql(query, [tree_id]))


def _is_sound(row: Sequence[Any], width: int) -> bool:
    try:
        cells = orjson.loads(row[1])
    except orjson.JSONDecodeError:
        return False
    if not (isinstance(cells, list) and len(cells) == width):
        return False
    items = cells[0] if isinstance(cells[0], list) and width == 1 else cells
    is_weight = isinstance(row[2], float) and 0 < row[2] < np.inf
    return is_weight and set(map(type, items)) <= {str, type(None)}


def read_sample(tx: Transaction, tree_id: int, width: int) -> tuple[Ints, Any, Floats]:
    """Ids, rows and weights, in order of priority: every prefix is a uniform sample too."""
    rows = _stored(tx, tree_id)
    for row in rows:
        if not _is_sound(row, width):
            raise damage(f"row {row[0]} of its sample is unreadable")
    ids, items, weights = zip(*rows, strict=True) if rows else ((), (), ())
    return np.array(ids, np.int64), cells_from_json(items, width), np.array(weights, np.float64)


def sample_faults(
    tx: Transaction, tree_id: int, layout: Layout, state: dict[str, Any]
) -> list[str]:
    state, faults = {**_EMPTY, **state}, []
    ids, _, weights = read_sample(tx, tree_id, layout.width)
    if len(ids) != state["n_entries"]:
        faults.append(f"the sample has {len(ids):,} rows, not the {state['n_entries']:,} recorded")
    n = float(weights.sum()) if state["cutoff"] == NO_CUTOFF else state["n"]
    if layout.tracks_rows:
        rows = f"birchdb_rows_{tree_id}"
        n = tx.scalar(f"SELECT sum(weight) FROM {rows} WHERE entry_id <> {NO_ENTRY}") or 0
        query = f"""SELECT entry_id FROM birchdb_samples WHERE tree_id = {tree_id}
            EXCEPT SELECT entry_id FROM {rows}"""
        if orphans := tx.sql(query).fetchall():
            faults.append(f"{len(orphans):,} rows of the sample are orphans: no key has them")
    if not np.isclose(n, state["n"], rtol=1e-6, atol=0):
        faults.append(f"the recorded weight is {state['n']:.12g}, but the rows make it {n:.12g}")
    return faults
