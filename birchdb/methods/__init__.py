"""Phase 3: leaf entries in, a clustering and its model out. Knows no SQL."""
