"""A tree in use: its record, its transactions and its jobs."""
