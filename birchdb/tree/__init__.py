"""The CF-tree over page arrays. Knows no SQL."""
