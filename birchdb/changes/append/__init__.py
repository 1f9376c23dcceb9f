"""Sources without a key, which are known by their rows."""
