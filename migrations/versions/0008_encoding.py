"""Trees and runs keep their fitted encoding, and clusters a profile in the source's units."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("birchdb_trees", sa.Column("encoding", sa.JSON))
    op.add_column("birchdb_runs", sa.Column("encoding", sa.JSON))
    op.add_column("birchdb_clusters", sa.Column("profile", sa.JSON))
