"""Clustering-feature algebra and distances. Knows no tree."""
