"""Incremental BIRCH clustering whose CF-tree lives as rows in SQLite or PostgreSQL."""

__version__ = "0.1.0"
