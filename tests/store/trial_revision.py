"""A release yet to come: one more revision on top of the head, and a longer TREE_labels."""

import shutil
from contextlib import contextmanager
from unittest.mock import patch

from birchdb.store.schema import version, views

TRIAL = "9000"
_SCRIPT = """
from pathlib import Path

import sqlalchemy as sa
from alembic import op
from alembic.util import load_python_file

trees = load_python_file(Path(__file__).parents[1], "trees.py")
revision, down_revision = {trial!r}, {head!r}


def upgrade():
    op.create_table("birchdb_trials", sa.Column("tree_id", sa.Integer))
    for table in trees.tables("labels"):
        op.add_column(table, sa.Column("trial", sa.Integer))
        op.execute(f"UPDATE {{table}} SET trial = cluster_id + 100")
    for tree_id, policy in trees.stored("policy"):
        trees.amend(tree_id, policy=policy | {{"keep_jobs": 77}})
"""


@contextmanager
def trial_revision(folder):
    scripts = shutil.copytree(version.MIGRATIONS, folder / "migrations")
    script = _SCRIPT.format(trial=TRIAL, head=version.REVISIONS[-1])
    (scripts / "versions" / f"{TRIAL}_trial.py").write_text(script)
    queries = views._Queries.all

    def with_column(self):
        found = queries(self)
        return found | {"labels": found["labels"].replace("FROM", ", l.trial FROM", 1)}

    with (
        patch.multiple(version, MIGRATIONS=scripts, REVISIONS=[*version.REVISIONS, TRIAL]),
        patch.object(views._Queries, "all", with_column),
    ):
        yield
