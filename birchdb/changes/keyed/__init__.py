"""Sources whose rows are known by a key."""
