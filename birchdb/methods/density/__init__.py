"""Clusters and oddness from how densely the rows lie."""
