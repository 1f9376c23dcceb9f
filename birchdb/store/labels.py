"""The rows of a tree's labels. Whatever changes them also changes their generations' counts."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from birchdb.store.db.dialects import dialect
from birchdb.store.db.transaction import Transaction
from birchdb.store.db.value_lists import among, in_generations, listed
from birchdb.store.generations import KEPT, NO_CLUSTER, STALE, Generations
from birchdb.store.layout import Layout
from birchdb.store.schema import tree_tables

if TYPE_CHECKING:
    from birchdb.arrays import Ints

Tally = Mapping[tuple[int, int | None], int]  # By generation and cluster.

_NO_DISTANCE = 1e-6  # In scaled units.


class LabelStore:
    def __init__(self, tx: Transaction, tree_id: int, layout: Layout) -> None:
        self._tx = tx
        self._tree_id = tree_id
        self._layout = layout
        self._name = f"birchdb_labels_{tree_id}"
        self._keys = ", ".join(layout.key_columns)
        self._ours = f"SELECT generation FROM birchdb_generations WHERE tree_id = {tree_id}"
        self.generations = Generations(tx, tree_id)

    def add(
        self, generation: int | Ints, keys: list[Any], labels: Any, run_id: int | None = None
    ) -> None:
        """A keyless tree's `keys` are row numbers, then any cursor. `labels` are a model's."""
        from birchdb.store.label_rows import insert_labels, tally

        table = tree_tables.labels_table(self._tree_id, self._layout)
        insert_labels(self._tx, table, generation, keys, labels, run_id)
        self._count(tally(generation, labels.cluster_ids))

    def delete_keys(self, keys: list[Any]) -> None:
        """From every generation, seen or not."""
        names = self._layout.key_columns
        if self._layout.labels_lead_with_key:
            self._delete(*among(self._tx, names, keys))
        else:
            self._delete(*in_generations(self._tx, self._name, self._ours, names, keys))

    def delete_rows(self, source: str, row_numbers: Ints) -> None:
        """Labels that go by a key are left to `delete_keys`."""
        if self._layout.keys or not len(row_numbers):
            return
        numbers = [each.generation for each in self.generations.of([source], unseen_too=True)]
        query = f"SELECT max(row_number) FROM {self._name} WHERE generation = ?"
        for number in numbers:
            held = row_numbers[row_numbers <= (self._tx.scalar(query, [number]) or 0)]
            if len(held):
                wanted = f"SELECT {number}", ["row_number"], [held.astype("int64")]
                self._delete(*in_generations(self._tx, self._name, *wanted))

    def rename(self, source: str, name: str) -> None:
        """The source's labels take the place of any that had this name."""
        replaced = self.generations.of([name], unseen_too=True)
        self.generations.save([replace(g, is_visible=False, state=STALE) for g in replaced])
        statement = """UPDATE birchdb_generations SET source = ?, address = NULL
            WHERE tree_id = ? AND source = ? AND (is_visible OR state = ?)"""
        self._tx.sql(statement, [name, self._tree_id, source, KEPT])

    def holders(self, keys: list[Any]) -> list[tuple[int, int]]:
        """The position of each key that has a label, and the generation of that label."""
        relation, parameters = listed(self._tx, keys)
        same = self._same("r", "w")
        if self._layout.labels_lead_with_key:
            query = f"""SELECT w.position, r.generation
                FROM {relation} w CROSS JOIN {self._name} r WHERE {same}"""
        else:
            query = dialect(self._tx).look_up.format(
                wanted=f"(SELECT * FROM {relation} k CROSS JOIN ({self._ours}) g)",
                fields="r.generation",
                table=self._name,
                same=f"{same} AND r.generation = w.generation",
            )
        return self._tx.sql(query, parameters).fetchall()

    def groups_of(
        self, generation: int, keys: list[Any], stamp: int | None = None
    ) -> tuple[Ints, Ints, bool]:
        """The keys that have a cluster, their groups in `Sums`, and whether any is a prototype.

        With a stamp, only where the stored row is no newer.
        """
        import numpy as np

        relation, parameters = listed(self._tx, keys)
        same = self._same("r", "w") or "r.row_number = w.k0"
        same += f" AND r.generation = {generation} AND r.cluster_id IS NOT NULL"
        if stamp is not None:
            stored = f"birchdb_rows_{self._tree_id} s WHERE {self._same('s', 'w')}"
            same += f" AND (SELECT s.stamp FROM {stored}) <= {stamp}"
        group = f"""4 * r.cluster_id + 2 * CAST(r.is_outlier AS integer)
            + CASE WHEN r.distance < {_NO_DISTANCE} THEN 1 ELSE 0 END"""
        look_up = dialect(self._tx).look_up
        query = look_up.format(wanted=relation, fields=group, table=self._name, same=same)
        found = np.fromiter(chain.from_iterable(self._tx.sql(query, parameters).fetchall()), "i8")
        return found[::2], found[1::2] >> 1, bool((found[1::2] & 1).any())

    def give_way(self, loser: int, winner: int) -> int:
        """Delete one generation's labels of the keys that another has. Returns how many."""
        taken = f"SELECT {self._keys} FROM {self._name} WHERE generation = {winner}"
        return self._delete(f"generation = {loser} AND ({self._keys}) IN ({taken})")

    def carry_over(self, numbers: Collection[int]) -> Tally:
        """Give unseen generations their sources' visible labels of the keys that they lack."""
        table = tree_tables.labels_table(self._tree_id, self._layout)
        names = [name for name in table.c.keys() if name not in ("generation", "run_id")]  # noqa: SIM118
        statement = f"""INSERT INTO {self._name} (generation, run_id, {", ".join(names)})
            SELECT heir.generation, coalesce(l.run_id, g.run_id), l.{", l.".join(names)}
            FROM {self._name} l CROSS JOIN birchdb_generations g CROSS JOIN birchdb_generations heir
            WHERE g.tree_id = {self._tree_id} AND g.generation = l.generation AND g.is_visible
                AND heir.tree_id = g.tree_id AND heir.source = g.source AND heir.is_visible = false
                AND heir.generation + 0 IN {_list(numbers)} AND NOT EXISTS (
                    SELECT 1 FROM {self._name} n
                    WHERE {self._same("n", "l")} AND n.generation = heir.generation)
            RETURNING generation, cluster_id"""
        carried = Counter(map(tuple, self._tx.sql(statement)))
        self._count(carried)
        return carried

    def pass_on(self, heirs: Mapping[int, int | None]) -> None:
        """Rename clusters in the visible labels. What was measured against the old ones goes."""
        names = {str(old): str(new) for old, new in heirs.items()}
        naming = [each for each in self.generations.visible() if names.keys() & each.counts]
        cases = " ".join(f"WHEN {old} THEN {new}" for old, new in heirs.items() if new is not None)
        self._tx.sql(
            f"""UPDATE {self._name} SET distance = NULL, probability = NULL,
                former_ids = coalesce(former_ids, '') || cluster_id || ' ',
                cluster_id = {f"CASE cluster_id {cases} END" if cases else "NULL"}
            WHERE {self._in(each.generation for each in naming)} AND cluster_id IN {_list(heirs)}"""
        )
        moved: Counter[tuple[int, int | None]] = Counter()
        for generation in naming:
            for old in map(int, names.keys() & generation.counts):
                moved[generation.generation, old] -= generation.counts[str(old)]
                moved[generation.generation, heirs[old]] += generation.counts[str(old)]
        self._count(moved)

    def take_back(self, live: Collection[int]) -> None:
        """Undo `pass_on` as far as the first cluster that is live again."""
        numbers = [each.generation for each in self.generations.visible()]
        seen = self._in(numbers)
        query = f"""SELECT generation, cluster_id, former_ids, count(*) FROM {self._name}
            WHERE {seen} AND former_ids IS NOT NULL GROUP BY 1, 2, 3"""
        moved: Counter[tuple[int, int | None]] = Counter()
        returns: dict[str, tuple[int, str]] = {}
        for generation, cluster_id, former, count in self._tx.sql(query).fetchall():
            ids = list(map(int, former.split()))
            if (home := next((each for each in ids if each in live), None)) is not None:
                returns[_trail(ids)] = home, _trail(ids[: ids.index(home)])
                moved[generation, cluster_id] -= count
                moved[generation, home] += count
        if returns:
            homes = " ".join(f"WHEN '{old}' THEN {home}" for old, (home, _) in returns.items())
            rests = " ".join(f"WHEN '{old}' THEN '{rest}'" for old, (_, rest) in returns.items())
            self._tx.sql(
                f"""UPDATE {self._name} SET cluster_id = CASE former_ids {homes} END,
                    former_ids = nullif(CASE former_ids {rests} END, '')
                WHERE {seen} AND CASE former_ids {homes} END IS NOT NULL"""
            )
            self._count(moved)

    def overwrite(self, generation: int, keys: list[Any], answers: list[Any]) -> None:
        """Those of the keys that the generation has take these answers, in which NaN is null."""
        from birchdb.store.label_rows import overwrite_labels

        table = tree_tables.labels_table(self._tree_id, self._layout)
        self._count(overwrite_labels(self._tx, table, generation, keys, answers))

    def count_before(self, run_id: int) -> int:
        return int(self._tx.scalar(f"SELECT count(*) FROM {self._name} WHERE {self._by(run_id)}"))

    def delete_before(self, run_id: int) -> None:
        """Labels by earlier runs. The newest generation stays, since it marks its source."""
        from birchdb.store.sums import TOTAL, SumStore

        before, store = self.generations.visible(), SumStore(self._tx, self._tree_id)
        self._delete(self._by(run_id))
        # The tree still holds their rows, so their CFs stay.
        for old, new in zip(before, self.generations.visible(), strict=True):
            if old.counts != new.counts and (sums := store.find(old.generation)):
                left = Counter(sums.counts) - (Counter(old.counts) - Counter(new.counts))
                store.save(old.generation, replace(sums, counts=dict(left)))
                store.save(TOTAL, None)
        older = self.generations.visible()[:-1]
        if spent := [g.generation for g in older if not g.counts and (g.run_id or 0) < run_id]:
            self.generations.remove(spent)

    def erase(self, numbers: Collection[int]) -> None:
        """Whole generations, which must be unseen."""
        self._tx.sql(f"DELETE FROM {self._name} WHERE {self._in(numbers)}")
        self.generations.remove(numbers)

    def totals(self) -> Counter[str]:
        """The visible labels by cluster."""
        return self.generations.totals()

    def stored_counts(self) -> Counter[str]:
        """The same, counted one by one, for `check`."""
        query = f"""SELECT cluster_id, count(*) FROM {self._name}
            WHERE generation IN ({self._ours} AND is_visible) GROUP BY 1"""
        return Counter({str(key): count for key, count in self._tx.sql(query)})

    def _same(self, one: str, other: str) -> str:
        return " AND ".join(f"{one}.{name} = {other}.{name}" for name in self._layout.key_columns)

    def _in(self, numbers: Iterable[int]) -> str:
        return f"generation IN {_list(numbers)}"

    def _by(self, later_run: int) -> str:
        visible = f"{self._ours} AND is_visible"
        return f"""(run_id < {later_run} AND generation IN ({visible})
            OR run_id IS NULL AND generation IN ({visible} AND run_id < {later_run}))"""

    def _delete(self, condition: str, parameters: Iterable[Any] = ()) -> int:
        statement = f"DELETE FROM {self._name} WHERE {condition} RETURNING generation, cluster_id"
        gone = Counter(map(tuple, self._tx.sql(statement, list(parameters))))
        self._count({place: -count for place, count in gone.items()})
        return gone.total()

    def _count(self, tally: Tally) -> None:
        gains: dict[int, Counter[str]] = defaultdict(Counter)
        for (number, cluster), count in tally.items():
            gains[number][NO_CLUSTER if cluster is None else str(cluster)] += count
        self.generations.save(
            [
                replace(each, counts=dict(Counter(each.counts) + gains[each.generation]))
                for each in self.generations.numbered(gains)
            ]
        )


def _trail(ids: Iterable[int]) -> str:
    return "".join(f"{each} " for each in ids)


def _list(numbers: Iterable[int]) -> str:
    return f"({', '.join(map(str, numbers))})"
