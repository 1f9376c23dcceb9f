"""A CF-tree's pages as rows."""
