"""Communities in the neighbour graph."""
