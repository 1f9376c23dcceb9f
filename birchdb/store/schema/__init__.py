"""The tables and views, and their migration."""
