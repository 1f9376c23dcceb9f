"""Each label gains a probability, which is null unless the method gives one."""

from pathlib import Path

import sqlalchemy as sa
from alembic import op
from alembic.util import load_python_file

trees = load_python_file(Path(__file__).parents[1], "trees.py")

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for table in trees.tables("labels"):
        op.add_column(table, sa.Column("probability", sa.Double))
