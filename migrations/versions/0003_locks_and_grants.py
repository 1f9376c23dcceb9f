"""Job locks as rows, and an end to what PostgreSQL's default privileges have laid open."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import context, op
from alembic.util import load_python_file

trees = load_python_file(Path(__file__).parents[1], "trees.py")
revision = "0003"
down_revision = "0002"

# Grants on the relations that show single rows. One counts as a default if the owner's default
# privileges give it, and the table that was created along with the relation has it too.
_GRANTS = r"""
WITH ours AS (
    SELECT c.*, coalesce(t.tree_id, substring(c.relname FROM '_(\d+)$')::int) AS tree_id
    FROM pg_class c LEFT JOIN birchdb_trees t
        ON obj_description(c.oid, 'pg_class') = 'birchdb ' || t.uid
    WHERE c.relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())
        AND (c.relkind = 'r' AND starts_with(c.relname, 'birchdb_')
            OR t.uid IS NOT NULL AND c.relname ~ '_(entries|labels|rows)$')
)
SELECT DISTINCT c.oid::regclass::text, c.tree_id, a.grantee,
    CASE a.grantee WHEN 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END
FROM ours c, aclexplode(c.relacl) a
WHERE a.grantee <> c.relowner AND a.grantor = c.relowner AND a.privilege_type = 'SELECT'
    AND EXISTS (SELECT FROM pg_default_acl d, aclexplode(d.defaclacl) given
        WHERE d.defaclrole = c.relowner AND d.defaclnamespace IN (0, c.relnamespace)
            AND d.defaclobjtype = 'r' AND given.grantee = a.grantee
            AND given.privilege_type = 'SELECT')
    AND EXISTS (SELECT FROM ours twin, aclexplode(twin.relacl) also
        WHERE twin.relname = coalesce('birchdb_labels_' || c.tree_id, 'birchdb_version')
            AND also.grantee = a.grantee)
ORDER BY 1
"""
# A view may filter by who is asking, so only a table can be known to be open to a role.
_READS_ALL = """
SELECT bool_and(c.relkind IN ('r', 'p', 'm') AND has_table_privilege(:role, c.oid, 'SELECT')
    AND has_schema_privilege(:role, s.oid, 'USAGE')
    AND (NOT c.relrowsecurity
        OR EXISTS (SELECT FROM pg_roles WHERE rolname = :role AND rolbypassrls)))
FROM pg_class c JOIN pg_namespace s ON s.oid = c.relnamespace
WHERE s.nspname || '.' || c.relname = :source
    OR c.relname::text = :source AND pg_table_is_visible(c.oid)
"""


def upgrade() -> None:
    if op.get_bind().dialect.name == "postgresql":
        _close_default_grants()
    op.create_table(
        "birchdb_locks",
        sa.Column("tree_id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("duty", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("token", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("server_pid", sa.Integer(), nullable=True),
        sa.Column("machine", sa.Text(), nullable=False),
        sa.Column("client_pid", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("tree_id", "duty"),
    )


def _close_default_grants() -> None:
    database = op.get_bind()
    sources = dict(trees.stored("source"))
    filled = [tree_id for tree_id, _ in trees.stored("layout")]
    closed = defaultdict(list)
    for relation, tree_id, role_id, role in database.execute(sa.text(_GRANTS)).all():
        shown = [tree_id] if tree_id else filled
        if not all(_reads_all(role_id, sources.get(each, {})) for each in shown):
            closed[role].append(relation)
    for role, relations in closed.items():
        names = ", ".join(relations)
        database.exec_driver_sql(f"REVOKE ALL ON {names} FROM {role} CASCADE".replace("%", "%%"))
        context.config.attributes["notes"].append(
            f"default privileges let {role} read rows that it may have no right to. Revoked its "
            f"privileges on {names}; grant again those that it should have"
        )


def _reads_all(role_id: int, source: dict[str, Any]) -> bool:
    address = source.get("address") or {}
    if "table" not in address or "source_db" in address:
        return False
    database = op.get_bind()
    name = sa.text("SELECT rolname::text FROM pg_roles WHERE oid = :id")
    role = database.scalar(name, {"id": role_id}) or "public"
    return bool(database.scalar(sa.text(_READS_ALL), {"role": role, "source": address["table"]}))
