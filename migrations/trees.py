"""What revisions need to reach each tree. Released revisions rely on it, so it only ever grows.

A revision loads it by its path, since this folder has another name once it is installed:

    trees = load_python_file(Path(__file__).parents[1], "trees.py")
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op


def tables(kind: str) -> list[str]:
    """Every tree's own table of one kind, such as birchdb_labels_7 for "labels"."""
    schema = op.get_context().version_table_schema
    names = sa.inspect(op.get_bind()).get_table_names(schema)
    return sorted(name for name in names if re.fullmatch(rf"birchdb_{kind}_\d+", name))


def stored(column: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each tree's id and its object in a JSON column of birchdb_trees, unless null or damaged."""
    query = f"SELECT tree_id, CAST({column} AS text) FROM birchdb_trees ORDER BY tree_id"
    for tree_id, text in op.get_bind().exec_driver_sql(query).all():
        try:
            value = json.loads(text or "null")
        except ValueError:
            continue
        if isinstance(value, dict):
            yield tree_id, value


def amend(tree_id: int, **values: Any) -> None:
    """Replace JSON columns of a tree's row."""
    columns = [sa.column(name, sa.JSON) for name in values]
    trees = sa.table("birchdb_trees", sa.column("tree_id"), sa.column("revision"), *columns)
    change = trees.update().values(**values, revision=trees.c.revision + 1)
    op.execute(change.where(trees.c.tree_id == tree_id))
