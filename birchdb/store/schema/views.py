"""The relations that users query. They are made once and never replaced, so views on them last."""

import sqlite3

from birchdb.errors import ConflictError
from birchdb.store.db.transaction import Transaction, quote
from birchdb.store.layout import Layout

SUFFIXES = ("clusters", "entries", "labels", "history", "lineage", "runs", "rows")


def names(prefix: str, layout: Layout) -> list[str]:
    return [f"{prefix}_{suffix}" for suffix in SUFFIXES if suffix != "rows" or layout.tracks_rows]


def _describe(tx: Transaction, name: str) -> str | None:
    """Text that holds our signature if the relation is ours; None if there is no relation."""
    query = "SELECT coalesce(sql, '') FROM sqlite_master WHERE name = ? COLLATE NOCASE"
    if tx.is_postgres:
        query = """SELECT coalesce(obj_description(c.oid, 'pg_class'), '')
            FROM pg_class c JOIN pg_namespace s ON s.oid = c.relnamespace
            WHERE c.relname = ? AND s.nspname = current_schema()"""
    description: str | None = tx.scalar(query, [name])
    return description


def require_free_names(tx: Transaction, prefix: str) -> None:
    for suffix in SUFFIXES:
        if _describe(tx, f"{prefix}_{suffix}") is not None:
            raise ConflictError(
                f"the database already has a {prefix}_{suffix}, which birchdb will not replace; "
                "choose another name for the tree"
            )


def create(tx: Transaction, tree_id: int, prefix: str, uid: str, layout: Layout) -> None:
    require_free_names(tx, prefix)
    for suffix, query in _Queries(tx.is_postgres, tree_id, layout).all().items():
        name = quote(f"{prefix}_{suffix}")
        tx.sql(f"CREATE VIEW {name} AS /* birchdb {uid} */ {query}")
        if tx.is_postgres:
            tx.sql(f"COMMENT ON VIEW {name} IS 'birchdb {uid}'")


def drop(tx: Transaction, prefix: str, uid: str) -> None:
    for suffix in SUFFIXES:
        if f"birchdb {uid}" in (_describe(tx, f"{prefix}_{suffix}") or ""):
            tx.sql(f"DROP VIEW {quote(f'{prefix}_{suffix}')}")
            if not tx.is_postgres:
                _require_unused(tx, f"{prefix}_{suffix}")


def _require_unused(tx: Transaction, dropped: str) -> None:
    """SQLite would leave a view dangling, and then refuse the host's every ALTER TABLE RENAME."""
    query = "SELECT name FROM sqlite_master WHERE type = 'view' AND instr(lower(sql), ?)"
    for (view,) in tx.sql(query, [dropped]).fetchall():
        try:
            tx.sql(f"SELECT 1 FROM {quote(view)} LIMIT 0")
        except sqlite3.OperationalError as error:
            if str(error).lower() == f"no such table: main.{dropped}":
                raise ConflictError(
                    f"nothing was dropped, since view {view} depends on view {dropped}; "
                    "drop what depends on the tree first"
                ) from None


class _Queries:
    def __init__(self, is_postgres: bool, tree_id: int, layout: Layout) -> None:
        self._is_postgres = is_postgres
        self._tree_id = tree_id
        self._layout = layout
        self._latest_run = f"(SELECT run_id FROM birchdb_trees WHERE tree_id = {tree_id})"

    def all(self) -> dict[str, str]:
        tree = f"tree_id = {self._tree_id}"
        queries = {
            "clusters": f"""SELECT {self._cluster_fields()} FROM birchdb_clusters c
                WHERE c.{tree} AND c.run_id = {self._latest_run}""",
            "history": f"""SELECT r.run_id, r.created_at, {self._cluster_fields()}
                FROM birchdb_runs r JOIN birchdb_clusters c USING (tree_id, run_id)
                WHERE r.{tree}""",
            "lineage": f"""SELECT run_id, from_cluster, to_cluster, n, event
                FROM birchdb_lineage WHERE {tree}""",
            "runs": f"""SELECT run_id, created_at, method, k, n, n_entries, squared_error,
                weighted_diameter, silhouette, options FROM birchdb_runs WHERE {tree}""",
            "entries": self._entries(),
            "labels": f"""SELECT {self._key_fields("l") or "g.source, l.row_number"},
                l.cluster_id, l.distance, l.is_outlier, g.run_id
                FROM birchdb_generations g CROSS JOIN birchdb_labels_{self._tree_id} l
                WHERE g.{tree} AND g.is_visible AND l.generation = g.generation""",
        }
        if self._layout.tracks_rows:
            keys, rows = self._key_fields("r"), f"birchdb_rows_{self._tree_id} r"
            moved = f"f.{tree} AND f.old_id = r.entry_id"
            # In three parts, so that asking for one entry's rows can use the indexes.
            queries["rows"] = f"""SELECT {keys}, r.entry_id FROM {rows} WHERE r.entry_id >= 0
                    AND (SELECT 1 FROM birchdb_forwards f WHERE {moved}) IS NULL
                UNION ALL SELECT {keys}, f.entry_id FROM birchdb_forwards f JOIN {rows} ON {moved}
                UNION ALL SELECT {keys}, CAST(NULL AS bigint) FROM {rows} WHERE r.entry_id < 0"""
        return queries

    def _key_fields(self, alias: str) -> str:
        fields = []
        for column, key in zip(self._layout.key_columns, self._layout.keys, strict=True):
            value = f"{alias}.{column}"
            if self._is_postgres and key.cast:
                value = f"CAST({value} AS {key.cast})"
            elif self._is_postgres and not key.is_integer:
                value += ' COLLATE "default"'
            fields.append(f"{value} AS {quote(key.field)}")
        return ", ".join(fields)

    def _from_json(self, column: str, position: int, postgres_type: str) -> str:
        if self._is_postgres:
            return f"CAST({column} ->> {position} AS {postgres_type})"
        return f"json_extract({column}, '$[{position}]')"

    def _cluster_fields(self) -> str:
        layout = self._layout
        fields = ["c.cluster_id, c.n, c.n_labelled, c.radius, c.diameter"]
        parts = [("c.center", "float8", "mean"), ("c.spread", "float8", "std")]
        if not layout.is_numeric:
            parts = [("c.center", "text", "mode"), ("c.spread", "float8", "share")]
        for position, name in enumerate(layout.fields):
            fields += [
                f"{self._from_json(column, position, kind)} AS {quote(f'{name}_{suffix}')}"
                for column, kind, suffix in parts
            ]
        if layout.kind == "baskets":
            fields.append("c.center AS top_items, c.spread AS top_shares")
        elif not layout.fields and layout.is_numeric and self._is_postgres:
            fields.append("CAST(translate(c.center::text, '[]', '{}') AS float8[]) AS centroid")
        elif not layout.fields:
            fields.append("c.center AS centroid")
        return ", ".join([*fields, "c.n_outliers"])

    def _element(self, column: str, position: int) -> str:
        if self._is_postgres:
            return f"{column}[{position + 1}]"
        return self._from_json(column, position, "")

    def _entries(self) -> str:
        # As a join, it would take PostgreSQL quadratic time until the tables are analysed.
        cluster = f"""(SELECT a.cluster_id FROM birchdb_assignments a
            WHERE a.tree_id = {self._tree_id} AND a.run_id = {self._latest_run}
                AND a.entry_id = e.entry_id) AS cluster_id"""
        of_tree = f"WHERE e.tree_id = {self._tree_id}"
        if not self._layout.is_numeric:
            return f"SELECT e.entry_id, {cluster}, e.n, e.items FROM birchdb_samples e {of_tree}"
        fields = [f"e.entry_id, e.node_id, {cluster}, e.n, e.radius, e.diameter"]
        for position, name in enumerate(self._layout.fields):
            fields += [
                f"{self._element('e.mean', position)} AS {quote(f'{name}_mean')}",
                f"{self._element('e.ssd', position)} / e.n AS {quote(f'{name}_var')}",
            ]
        return f"SELECT {', '.join(fields)} FROM birchdb_entries e {of_tree} AND e.child_id IS NULL"
