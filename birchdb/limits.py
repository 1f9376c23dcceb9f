"""The stated limits. Input past one is refused before any real work."""

MAX_FEATURES = 16_384
MAX_CLUSTERS = 10_000
MAX_TREE_NAME_LENGTH = 48
MAX_COLUMN_NAME_LENGTH = 1_000
MAX_KEY_BYTES = 1_000
MAX_LINE_BYTES = 16 * 2**20

# Squares of larger values, summed over many rows, would overflow a double.
MAX_MAGNITUDE = 1e100
MAX_WEIGHT = 1e30

# Wider trees have no per-column fields in SQL, and are not standardised by default.
MAX_NARROW_FEATURES = 64
