"""Phase 4: the cluster of each source row."""
