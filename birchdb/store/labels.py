"""Labels, in generations: each is written unseen, and then shown by one small commit."""

from collections import Counter
from dataclasses import asdict, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from sqlalchemy import bindparam, delete, insert, select, update

from birchdb.errors import ConflictError
from birchdb.store.db.dialects import dialect
from birchdb.store.db.transaction import Transaction
from birchdb.store.db.value_lists import among, in_slices, listed
from birchdb.store.layout import Layout
from birchdb.store.schema import tree_tables
from birchdb.store.schema.tables import clusters, generations

if TYPE_CHECKING:
    from birchdb.arrays import Flags, Floats, Ints

_COUNTED_ROWS = 250


@dataclass(frozen=True)
class Generation:
    generation: int
    source: str
    is_visible: bool = False
    run_id: int | None = None
    counts: dict[str, int] = field(default_factory=dict)  # By cluster id; "None" for skipped rows.
    mark: dict[str, Any] = field(default_factory=dict)  # How far the source is labelled.


def _is_counting(keys: list[Any]) -> bool:
    """Whether the keys are integers that rise by one, as row numbers do."""
    first = keys[0]
    if len(keys) > 1 or first.dtype == object or len(first) < _COUNTED_ROWS:
        return False
    return bool(first[0] < first[-1] and (first[1:] - first[:-1] == 1).all())


class LabelStore:
    def __init__(self, tx: Transaction, tree_id: int, layout: Layout) -> None:
        self._tx = tx
        self._tree_id = tree_id
        self._layout = layout
        self._name = f"birchdb_labels_{tree_id}"

    def generations(self, *, source: str | None = None, visible: bool = True) -> list[Generation]:
        return self._select(is_visible=visible, **({} if source is None else {"source": source}))

    def _select(self, **conditions: Any) -> list[Generation]:
        columns = [generations.c[each.name] for each in fields(Generation)]
        query = select(*columns).filter_by(tree_id=self._tree_id, **conditions)
        return [
            Generation(**row) for row in self._tx.execute(query.order_by("generation")).mappings()
        ]

    def begin(self, source: str) -> Generation:
        query = "SELECT max(generation) FROM birchdb_generations WHERE tree_id = ?"
        generation = Generation((self._tx.scalar(query, [self._tree_id]) or 0) + 1, source)
        self._tx.execute(insert(generations).values(tree_id=self._tree_id, **asdict(generation)))
        return generation

    def add(
        self,
        generation: int,
        keys: list[Any],
        cluster_ids: "Ints",
        distances: "Floats",
        is_outlier: "Flags",
        probabilities: "Floats | None" = None,
    ) -> None:
        """Keyless rows have as `keys` their numbers, then any cursor. Cluster -1 is skipped."""
        import numpy as np

        from birchdb.store.db import bulk

        staged = self._staged(generation)
        ids, counts = np.unique(cluster_ids, return_counts=True)
        added = {
            str(i if i >= 0 else None): n
            for i, n in zip(ids.tolist(), counts.tolist(), strict=True)
        }
        self._save(replace(staged, counts=dict(Counter(staged.counts) + Counter(added))))
        table = tree_tables.labels_table(self._tree_id, self._layout)
        identity = dict(zip(self._layout.key_columns or ["row_number"], keys, strict=False))
        carried = {"cursor": keys[-1]} if len(keys) > len(identity) else {}
        # SQLite's cost is in the values bound, so a few outliers are cheaper to flag afterwards.
        flags_later = dialect(self._tx).pays_by_value and is_outlier.sum() < len(is_outlier) / 100
        flags = 0 if flags_later else is_outlier
        answer = {"cluster_id": cluster_ids, "distance": distances, "is_outlier": flags}
        if probabilities is not None:
            answer["probability"] = probabilities
        skipped = cluster_ids < 0
        parts: list[Any] = [(identity | carried | answer, slice(None))]
        if skipped.any():
            parts = [(identity | carried | answer, ~skipped), (identity | carried, skipped)]
        elif flags_later and probabilities is None and _is_counting(keys):
            done = self._add_counting(generation, int(keys[0][0]), cluster_ids, distances)
            parts = [(identity | answer, slice(done, None))]
        for columns, rows in parts:
            chosen = {name: v if isinstance(v, int) else v[rows] for name, v in columns.items()}
            bulk.insert_chunks(self._tx, table, in_slices({"generation": generation, **chosen}))
        if flags_later and is_outlier.any():
            condition, parameters = among(
                self._tx, list(identity), [key[is_outlier] for key in identity.values()]
            )
            flag = f"UPDATE {self._name} SET is_outlier = 1 WHERE generation = ? AND {condition}"
            self._tx.sql(flag, [generation, *parameters])

    def _add_counting(
        self, generation: int, first_key: int, cluster_ids: "Ints", distances: "Floats"
    ) -> int:
        """Whole statements' worth of rows, whose keys SQLite works out. Returns how many."""
        size = _COUNTED_ROWS
        rows = (f"({generation},?1+{i},?{2 + i},?{2 + size + i},0)" for i in range(size))
        key = (self._layout.key_columns or ["row_number"])[0]
        names = f"generation, {key}, cluster_id, distance, is_outlier"
        statement = f"INSERT OR FAIL INTO {self._name} ({names}) VALUES {','.join(rows)}"
        count = len(cluster_ids) // size * size
        for start in range(0, count, size):
            ids, lengths = cluster_ids[start : start + size], distances[start : start + size]
            self._tx.sql(statement, [first_key + start, *ids.tolist(), *lengths.tolist()])
        return count

    def show(
        self, number: int, run_id: int, mark: dict[str, Any], *, replacing: bool, may_overlap: bool
    ) -> None:
        """Make a generation visible, in place of its source's others or beside them."""
        generation = replace(self._staged(number), run_id=run_id, mark=mark)
        for older in self.generations(source=None if may_overlap else generation.source):
            if older.source == generation.source and (replacing or not older.counts):
                self._save(replace(older, is_visible=False))
                continue
            if may_overlap:
                keys = ", ".join(self._layout.key_columns)
                newer = f"SELECT {keys} FROM {self._name} WHERE generation = ?"
                older = self._delete_from(older, f"({keys}) IN ({newer})", [generation.generation])
            if older.source == generation.source and older.mark:
                self._save(replace(older, mark={}))
        self._save(replace(generation, is_visible=True))

    def delete_keys(self, keys: list[Any]) -> None:
        condition, parameters = among(self._tx, self._layout.key_columns, keys)
        for generation in self._select():
            self._delete_from(generation, condition, parameters)

    def delete_rows(self, source: str, row_numbers: "Ints") -> None:
        condition, parameters = among(self._tx, ["row_number"], [row_numbers])
        for generation in self._select(source=source):
            self._delete_from(generation, condition, parameters)
        self.recount(
            self._tx.scalar(f"SELECT run_id FROM birchdb_trees WHERE tree_id = {self._tree_id}")
        )

    def positions_with_labels(self, keys: list[Any]) -> list[int]:
        relation, parameters = listed(self._tx, keys)
        same = " AND ".join(f"l.{name} = w.{name}" for name in self._layout.key_columns)
        query = f"""SELECT w.position FROM {relation} w
            CROSS JOIN birchdb_generations g CROSS JOIN {self._name} l
            WHERE g.tree_id = {self._tree_id} AND g.is_visible AND l.generation = g.generation
                AND {same} AND l.cluster_id IS NOT NULL"""
        return [row[0] for row in self._tx.sql(query, parameters)]

    def stored_counts(self) -> Counter[str]:
        """The visible labels counted one by one, for `check`."""
        query = f"""SELECT cluster_id, count(*) FROM {self._name} WHERE generation IN (
                SELECT generation FROM birchdb_generations WHERE tree_id = ? AND is_visible
            ) GROUP BY 1"""
        return Counter({str(key): count for key, count in self._tx.sql(query, [self._tree_id])})

    def totals(self) -> Counter[str]:
        return sum((Counter(generation.counts) for generation in self.generations()), Counter())

    def recount(self, run_id: int | None) -> None:
        """Bring the run's `n_labelled` in line with the visible labels."""
        of_run = update(clusters).filter_by(tree_id=self._tree_id, run_id=run_id)
        self._tx.execute(of_run.values(n_labelled=0))
        totals = [
            {"cluster": int(cluster), "total": total}
            for cluster, total in self.totals().items()
            if cluster != "None"
        ]
        if totals:
            of_cluster = of_run.filter_by(cluster_id=bindparam("cluster"))
            self._tx.execute(of_cluster.values(n_labelled=bindparam("total")), totals)

    def erase(self, generation: Generation) -> None:
        self._tx.sql(f"DELETE FROM {self._name} WHERE generation = ?", [generation.generation])
        key = {"tree_id": self._tree_id, "generation": generation.generation}
        self._tx.execute(delete(generations).filter_by(**key))

    def _staged(self, number: int) -> Generation:
        for generation in self._select(generation=number, is_visible=False):
            return generation
        raise ConflictError("another job cleared away these labels as they were written; run again")

    def _delete_from(
        self, generation: Generation, condition: str, parameters: list[Any]
    ) -> Generation:
        statement = f"""DELETE FROM {self._name} WHERE generation = {generation.generation}
            AND {condition} RETURNING cluster_id"""
        gone = Counter(str(row[0]) for row in self._tx.sql(statement, parameters))
        if gone:
            generation = replace(generation, counts=dict(Counter(generation.counts) - gone))
            self._save(generation)
        return generation

    def _save(self, generation: Generation) -> None:
        key = {"tree_id": self._tree_id, "generation": generation.generation}
        self._tx.execute(update(generations).filter_by(**key).values(asdict(generation)))
