"""Compilation and threads, shared by every kernel."""
