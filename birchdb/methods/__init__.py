"""Phase 3: leaf summaries in, a partition and its model out. Knows no SQL."""
