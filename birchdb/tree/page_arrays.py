"""The arrays that kernels see a tree through. Importing this does not load numba."""

from typing import NamedTuple

from birchdb.arrays import Floats, Ints

# The columns of `nodes`, which has a row for each frame. Node id 0 means none, and frame 0 is
# never used, so that 0 in `frame_of` means "not in memory".
NODE, LEVEL, PREV, NEXT, COUNT, DIRTY, USED = range(7)
NODE_FIELDS = 7
DEAD = -1  # The LEVEL of a page that has left the tree but may still have a stored row.

# The stored fields of `head`.
ROOT, HEIGHT, LEAF_ENTRIES, NODE_COUNT, NEXT_ENTRY_ID, NEXT_NODE_ID = range(6)
STORED_FIELDS = 6
# The others. A kernel that cannot go on names the page that it WANTED, or the one that is DAMAGED.
# The children in slots MERGE_A and MERGE_B of page MERGE_IN are merged before anything else.
CLOCK, FREE_COUNT, WANTED, DAMAGED, MERGE_IN, MERGE_A, MERGE_B = range(6, 13)
HEAD_FIELDS = 13
ROOM = -1  # WANTED, when it is free frames.


class Arrays(NamedTuple):
    cells: Floats  # Frame f holds its page's entries from row f * stride on.
    nodes: Ints
    frame_of: Ints  # By node id.
    free: Ints  # A stack of unused frames.
    head: Ints
    stride: int  # One more than a page may keep, so that it can overflow before it splits.
    branching: int
    leaf_size: int
