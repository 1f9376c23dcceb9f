"""The default method, which chooses the kind of clusters and their number."""
