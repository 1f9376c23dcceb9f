"""Taking rows out of a tree."""
