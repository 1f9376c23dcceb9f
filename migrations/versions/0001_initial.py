"""The initial schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "birchdb_assignments",
        sa.Column("tree_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("run_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("entry_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("leaf", sa.Integer(), nullable=False),
        sa.Column("is_outlier", sa.Boolean(), nullable=False),
        sa.Column("cluster_id", sa.Integer(), nullable=False),
        sa.Column("n", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("tree_id", "run_id", "entry_id"),
    )
    op.create_table(
        "birchdb_clusters",
        sa.Column("tree_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("run_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("cluster_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("n", sa.Double(), nullable=False),
        sa.Column("n_outliers", sa.Double(), nullable=False),
        sa.Column("n_labelled", sa.BigInteger(), nullable=False),
        sa.Column("radius", sa.Double(), nullable=True),
        sa.Column("diameter", sa.Double(), nullable=True),
        sa.Column("center", sa.JSON(), nullable=False),
        sa.Column("spread", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("tree_id", "run_id", "cluster_id"),
    )
    op.create_table(
        "birchdb_contents",
        sa.Column("tree_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("source", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("edition", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("n_rows", sa.BigInteger(), nullable=False),
        sa.Column("rows_digest", sa.Text(), nullable=False),
        sa.Column("is_distinctive", sa.Boolean(), nullable=False),
        sa.Column("n_bytes", sa.BigInteger(), nullable=True),
        sa.Column("bytes_digest", sa.Text(), nullable=True),
        sa.Column("open_end", sa.JSON(), nullable=True),
        sa.Column("column_order", sa.JSON(), nullable=True),
        sa.PrimaryKeyConstraint("tree_id", "source", "edition"),
    )
    op.create_table(
        "birchdb_entries",
        sa.Column("tree_id", sa.Integer(), nullable=False),
        sa.Column("entry_id", sa.BigInteger(), nullable=False),
        sa.Column("node_id", sa.BigInteger(), nullable=True),
        sa.Column("slot", sa.Integer(), nullable=False),
        sa.Column("child_id", sa.BigInteger(), nullable=True),
        sa.Column("n", sa.Double(), nullable=False),
        sa.Column("n_rows", sa.Double(), nullable=False),
        sa.Column("error", sa.Double(), nullable=False),
        sa.Column("radius", sa.Double(), nullable=False),
        sa.Column("diameter", sa.Double(), nullable=False),
        sa.Column(
            "mean",
            sa.LargeBinary().with_variant(sa.ARRAY(sa.Double()), "postgresql"),
            nullable=False,
        ),
        sa.Column(
            "ssd",
            sa.LargeBinary().with_variant(sa.ARRAY(sa.Double()), "postgresql"),
            nullable=False,
        ),
        sa.PrimaryKeyConstraint("tree_id", "entry_id"),
    )
    op.create_index(
        "birchdb_entries_by_node",
        "birchdb_entries",
        ["tree_id", "node_id"],
        unique=False,
        postgresql_where=sa.text("node_id IS NULL OR node_id IS NOT NULL"),
    )
    op.create_table(
        "birchdb_forwards",
        sa.Column("tree_id", sa.Integer(), nullable=False),
        sa.Column("old_id", sa.BigInteger(), nullable=False),
        sa.Column("entry_id", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("tree_id", "old_id"),
        sqlite_with_rowid=False,
    )
    op.create_index(
        "birchdb_forwards_by_entry",
        "birchdb_forwards",
        ["tree_id", "entry_id"],
        unique=False,
        postgresql_where=sa.text("entry_id IS NULL OR entry_id IS NOT NULL"),
    )
    op.create_table(
        "birchdb_generations",
        sa.Column("tree_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("generation", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("is_visible", sa.Boolean(), nullable=False),
        sa.Column("run_id", sa.Integer(), nullable=True),
        sa.Column("counts", sa.JSON(), nullable=False),
        sa.Column("mark", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("tree_id", "generation"),
    )
    op.create_table(
        "birchdb_heads",
        sa.Column("tree_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("n", sa.Double(), nullable=False),
        sa.Column("n_entries", sa.BigInteger(), nullable=False),
        sa.Column("n_set_aside", sa.BigInteger(), nullable=False),
        sa.Column("n_nodes", sa.BigInteger(), nullable=False),
        sa.Column("root_id", sa.BigInteger(), nullable=True),
        sa.Column("height", sa.Integer(), nullable=False),
        sa.Column("next_entry_id", sa.BigInteger(), nullable=False),
        sa.Column("next_node_id", sa.BigInteger(), nullable=False),
        sa.Column("rebuilds", sa.BigInteger(), nullable=False),
        sa.Column("threshold", sa.Double(), nullable=False),
        sa.Column("scale_frozen", sa.Integer(), nullable=False),
        sa.Column("metric", sa.Text(), nullable=False),
        sa.Column("scale_basis", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("tree_id"),
    )
    op.create_table(
        "birchdb_jobs",
        sa.Column("job_id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("tree_id", sa.Integer(), nullable=False),
        sa.Column("tree", sa.Text(), nullable=False),
        sa.Column("verb", sa.Text(), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("finished_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("rows_added", sa.BigInteger(), nullable=False),
        sa.Column("rows_updated", sa.BigInteger(), nullable=False),
        sa.Column("rows_deleted", sa.BigInteger(), nullable=False),
        sa.Column("rows_skipped", sa.BigInteger(), nullable=False),
        sa.Column("message", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("job_id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "birchdb_k_scores",
        sa.Column("tree_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("run_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("k", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("score", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("tree_id", "run_id", "k"),
    )
    op.create_table(
        "birchdb_leaves",
        sa.Column("tree_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("run_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("leaf", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("n", sa.Double(), nullable=False),
        sa.Column("mean", sa.LargeBinary(), nullable=False),
        sa.Column("ssd", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("tree_id", "run_id", "leaf"),
    )
    op.create_table(
        "birchdb_lineage",
        sa.Column("tree_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("run_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("position", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("from_cluster", sa.Integer(), nullable=True),
        sa.Column("to_cluster", sa.Integer(), nullable=True),
        sa.Column("n", sa.Double(), nullable=False),
        sa.Column("event", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("tree_id", "run_id", "position"),
    )
    op.create_table(
        "birchdb_marks",
        sa.Column("tree_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("source", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("path", sa.Text(), nullable=True),
        sa.Column("rows_done", sa.BigInteger(), nullable=False),
        sa.Column("cursor", sa.JSON(), nullable=True),
        sa.Column("opening", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("tree_id", "source"),
    )
    op.create_table(
        "birchdb_merges",
        sa.Column("tree_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("run_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("step", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("left_id", sa.Integer(), nullable=False),
        sa.Column("right_id", sa.Integer(), nullable=False),
        sa.Column("height", sa.Double(), nullable=False),
        sa.Column("n_leaves", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("tree_id", "run_id", "step"),
    )
    op.create_table(
        "birchdb_nodes",
        sa.Column("tree_id", sa.Integer(), nullable=False),
        sa.Column("node_id", sa.BigInteger(), nullable=False),
        sa.Column("level", sa.Integer(), nullable=False),
        sa.Column("prev_id", sa.BigInteger(), nullable=True),
        sa.Column("next_id", sa.BigInteger(), nullable=True),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("tree_id", "node_id"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "birchdb_prototypes",
        sa.Column("tree_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("run_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("position", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("cluster_id", sa.Integer(), nullable=False),
        sa.Column("outlier_distance", sa.Double(), nullable=False),
        sa.Column("vector", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("tree_id", "run_id", "position"),
    )
    op.create_table(
        "birchdb_runs",
        sa.Column("tree_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("run_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("method", sa.Text(), nullable=False),
        sa.Column("k", sa.Integer(), nullable=False),
        sa.Column("options", sa.JSON(), nullable=False),
        sa.Column("tree_version", sa.BigInteger(), nullable=False),
        sa.Column("n", sa.Double(), nullable=False),
        sa.Column("n_entries", sa.BigInteger(), nullable=False),
        sa.Column("squared_error", sa.Double(), nullable=True),
        sa.Column("weighted_diameter", sa.Double(), nullable=True),
        sa.Column("silhouette", sa.Double(), nullable=True),
        sa.Column("origin", sa.JSON(), nullable=False),
        sa.Column("factors", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("tree_id", "run_id"),
    )
    op.create_table(
        "birchdb_samples",
        sa.Column("tree_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("entry_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("priority", sa.BigInteger(), nullable=False),
        sa.Column("n", sa.Double(), nullable=False),
        sa.Column("items", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("tree_id", "entry_id"),
    )
    op.create_table(
        "birchdb_trees",
        sa.Column("tree_id", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("prefix", sa.Text(), nullable=False),
        sa.Column("uid", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("options", sa.JSON(), nullable=False),
        sa.Column("layout", sa.JSON(), nullable=True),
        sa.Column("settings", sa.JSON(), nullable=True),
        sa.Column("source", sa.JSON(), nullable=False),
        sa.Column("policy", sa.JSON(), nullable=False),
        sa.Column("merged", sa.JSON(), nullable=False),
        sa.Column("sample", sa.JSON(), nullable=False),
        sa.Column("aged_at", sa.Double(), nullable=True),
        sa.Column("run_id", sa.Integer(), nullable=True),
        sa.Column("next_cluster_id", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("tree_id"),
        sa.UniqueConstraint("name"),
        sa.UniqueConstraint("prefix"),
        sqlite_autoincrement=True,
    )
    if op.get_bind().dialect.name == "postgresql":
        # Doubles do not compress, and trying costs a third of the time to write a wide tree.
        # A row that fits in a page is written twice as fast whole as in slices.
        op.execute(
            "ALTER TABLE birchdb_entries "
            "ALTER mean SET STORAGE EXTERNAL, ALTER ssd SET STORAGE EXTERNAL, "
            "SET (toast_tuple_target = 8160)"
        )
        # Statistics from before a tree was made, or grew, would have each look-up scan it.
        for table in ("birchdb_entries", "birchdb_nodes"):
            op.execute(
                f"ALTER TABLE {table} "
                "ALTER tree_id SET STATISTICS 0, ALTER node_id SET STATISTICS 0"
            )
