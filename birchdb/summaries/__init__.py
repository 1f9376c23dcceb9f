"""What a tree keeps in place of its rows: a CF-tree for numbers, a sample for categories."""
