"""Building a tree again from its leaf entries."""
