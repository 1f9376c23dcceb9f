"""Labels join their source's generation, which knows where it was read and if it is stale."""

from pathlib import Path

import sqlalchemy as sa
from alembic import op
from alembic.util import load_python_file

trees = load_python_file(Path(__file__).parents[1], "trees.py")

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    state = sa.Column("state", sa.Text, nullable=False, server_default="fresh")
    op.add_column("birchdb_generations", state)
    op.add_column("birchdb_generations", sa.Column("address", sa.JSON))
    for name, first, second in ("source", "source", "is_visible"), ("state", "is_visible", "state"):
        op.create_index(
            f"birchdb_generations_by_{name}",
            "birchdb_generations",
            ["tree_id", first, second],
            postgresql_where=sa.text(f"{first} IS NULL OR {first} IS NOT NULL"),
        )
    # No earlier model is left to show that its labels still hold.
    op.execute(
        """UPDATE birchdb_generations SET state = 'stale' WHERE is_visible AND run_id <> (
            SELECT run_id FROM birchdb_trees t WHERE t.tree_id = birchdb_generations.tree_id)"""
    )
    tables = trees.tables("labels")
    for table in tables:
        op.add_column(table, sa.Column("run_id", sa.Integer))
    for tree_id, layout in trees.stored("layout"):
        name = f"birchdb_labels_{tree_id}"
        if layout.get("keys") and not layout.get("tracks_rows") and name in tables:
            _lead_with_key(name)


def _lead_with_key(name: str) -> None:
    old = sa.Table(name, sa.MetaData(), autoload_with=op.get_bind())
    generation, *keys = old.primary_key.columns.keys()
    if op.get_bind().dialect.name == "postgresql":
        op.drop_constraint(str(old.primary_key.name), name)
        op.create_primary_key(f"{name}_pkey", name, [*keys, generation])
        return
    # Renaming a table would rewrite the views on it, so its rows wait in another.
    op.execute(f"CREATE TABLE {name}_before AS SELECT * FROM {name}")
    op.drop_table(name)
    columns = [sa.Column(each.name, each.type, nullable=each.nullable) for each in old.c]
    key = sa.PrimaryKeyConstraint(*keys, generation)
    op.create_table(name, *columns, key, sqlite_with_rowid=False)
    op.execute(f"INSERT INTO {name} SELECT * FROM {name}_before")
    op.drop_table(f"{name}_before")
