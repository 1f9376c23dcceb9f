"""Runs inside the transaction that `birchdb.store.schema.migrate.upgrade` opened."""

from alembic import context

from birchdb.store.schema.migrate import VERSION_TABLE

given = context.config.attributes
# Without the schema, Alembic would take a version table further along the search path for ours.
context.configure(
    connection=given["connection"],
    version_table=VERSION_TABLE,
    version_table_schema=given.get("schema"),
)
context.run_migrations()
