"""The only way in for values: which columns a tree takes, and what it makes of each."""
