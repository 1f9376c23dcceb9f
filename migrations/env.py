"""Runs inside the transaction that `birchdb.store.migrate.upgrade` opened."""

from alembic import context

from birchdb.store.migrate import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
