"""A categorical tree's summary: a uniform sample of its rows, kept as rows.

Each row draws a priority from its number. The sample is the live rows under a cutoff, which
falls whenever they outgrow the budget, so it does not depend on batches or restarts.
"""

from typing import Any

import numpy as np
import orjson

from birchdb.arrays import Floats, Ints
from birchdb.errors import InvalidValueError
from birchdb.store import bulk
from birchdb.store.rows import cells_from_json
from birchdb.store.schema import samples
from birchdb.store.transaction import Transaction
from birchdb.store.value_lists import among

NO_CUTOFF = 2**63 - 1
_EMPTY = {"version": 0, "n": 0.0, "n_entries": 0, "next_id": 1, "cutoff": NO_CUTOFF}


def _priorities(ids: Ints) -> Ints:
    """A bijective mix of the bits (SplitMix64's), so that no two rows tie."""
    bits = ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return (bits ^ (bits >> np.uint64(31))).view(np.int64)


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
        self.admit(ids, values, weights)
        self._count(float(weights.sum()))
        return ids

    def absorb(self, values: Any, weights: Floats, state: dict[str, Any]) -> None:
        """Add another tree's sample, given in order of priority. The thinner one sets the rate."""
        theirs = state["cutoff"]
        self.state["cutoff"] = cutoff = min(self.state["cutoff"], theirs)
        self._tx.sql(f"DELETE FROM {self._of_tree} AND priority >= ?", [cutoff])
        count = round(len(values) * (cutoff + 2**63) / (theirs + 2**63))
        # Their rows are drawn already, so they take the next ids that pass the cutoff.
        ids = np.empty(0, np.int64)
        while len(ids) < count:
            tried = self.state["next_id"] + np.arange(2**16)
            ids = np.append(ids, tried[_priorities(tried) < cutoff])
            self.state["next_id"] += len(tried)
        self.admit(ids[:count], values[:count], weights[:count])
        self._count(state["n"])

    def admit(self, ids: Ints, values: Any, weights: Floats) -> None:
        priorities = _priorities(ids)
        chosen = np.flatnonzero(priorities < self.state["cutoff"])
        if self._budget:  # One past the budget tells where the new cutoff is.
            chosen = chosen[np.argsort(priorities[chosen])[: self._budget + 1]]
        items = [orjson.dumps(row).decode() for row in values[chosen].tolist()]
        columns = {"entry_id": ids[chosen], "priority": priorities[chosen], "n": weights[chosen]}
        bulk.insert_rows(self._tx, samples, {"tree_id": self._tree_id, **columns, "items": items})
        self.condense(self._budget)

    def remove(self, entry_ids: Ints, values: Any, weights: Floats) -> Ints:
        condition, parameters = among(self._tx, ["entry_id"], [entry_ids])
        self._tx.sql(f"DELETE FROM {self._of_tree} AND {condition}", parameters)
        self._count(-float(weights.sum()))
        return entry_ids[:0]

    def forget_values(self, values: Any, weights: Floats | None = None) -> None:
        """Each row takes one equal row out of the sample, if there is one."""
        weights = np.ones(len(values)) if weights is None else weights
        if weights.sum() > self.state["n"] * (1 + 1e-9):
            raise InvalidValueError("cannot forget more rows than the tree holds")
        holders: dict[str, list[int]] = {}
        for entry_id, items in self._tx.sql(
            f"SELECT entry_id, items FROM {self._of_tree} ORDER BY 1"
        ):
            holders.setdefault(items, []).append(entry_id)
        texts = (orjson.dumps(row).decode() for row in values.tolist())
        found = [holders[text].pop() for text in texts if holders.get(text)]
        if len(found) < len(values) and self.state["cutoff"] == NO_CUTOFF:
            raise InvalidValueError("cannot forget rows that the tree does not hold")
        self.remove(np.array(found, np.int64), values, weights)

    def condense(self, max_entries: int | None) -> None:
        if max_entries:
            query = f"SELECT priority FROM {self._of_tree} ORDER BY priority LIMIT 1 OFFSET ?"
            if (cutoff := self._tx.scalar(query, [max_entries])) is not None:
                self.state["cutoff"] = cutoff
                self._tx.sql(f"DELETE FROM {self._of_tree} AND priority >= ?", [cutoff])
        self._count(0)

    def clear(self) -> None:
        """Before admitting every live row again."""
        self._tx.sql(f"DELETE FROM {self._of_tree}")
        self.state["cutoff"] = NO_CUTOFF

    def _count(self, weight: float) -> None:
        self.state["n"] = max(self.state["n"] + weight, 0.0)
        self.state["n_entries"] = self._tx.scalar(f"SELECT count(*) FROM {self._of_tree}")
        self.state["version"] += 1


def read_sample(tx: Transaction, tree_id: int, width: int) -> tuple[Ints, Any, Floats]:
    """Ids, rows and weights, in order of priority: every prefix is a uniform sample too."""
    query = "SELECT entry_id, items, n FROM birchdb_samples WHERE tree_id = ? ORDER BY priority"
    rows = tx.sql(query, [tree_id]).fetchall()
    ids, items, weights = zip(*rows, strict=True) if rows else ((), (), ())
    return np.array(ids, np.int64), cells_from_json(items, width), np.array(weights, np.float64)
