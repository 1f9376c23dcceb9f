"""Runs inside the transaction that `birchdb.store.migrate.upgrade` opened."""

from alembic import context

given = context.config.attributes
# Without the schema, Alembic would take a version table further along the search path for ours.
context.configure(
    connection=given["connection"],
    version_table="birchdb_version",
    version_table_schema=given["schema"],
)
context.run_migrations()
