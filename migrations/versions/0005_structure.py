"""Each run can say what structure it found, and how clear that is."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("birchdb_runs", sa.Column("structure", sa.Text))
    op.add_column("birchdb_runs", sa.Column("clarity", sa.Double))
