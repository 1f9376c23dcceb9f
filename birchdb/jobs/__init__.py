"""The verbs, which join sources, the store, the tree and the methods."""
