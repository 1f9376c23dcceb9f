"""Adding rows to a tree."""
