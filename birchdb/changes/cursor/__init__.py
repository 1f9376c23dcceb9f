"""Tables that are read along a column that only rises."""
