"""Building a tree again, in a temporary database, and putting it in the old one's place."""
