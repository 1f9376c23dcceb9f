"""Phase 3 on a stored tree: from a request to a published run."""
