"""Alembic migrations, shipped as birchdb.migrations."""
