"""ROCK."""
