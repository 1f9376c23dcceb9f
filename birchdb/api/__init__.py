"""The Python interface: a database, and the trees in it."""
