"""Compiled changes of shape: splitting a page, and merging two."""

from birchdb.arrays import Floats
from birchdb.cf.algebra import Rule, add, copy, distance
from birchdb.cf.cells import ID
from birchdb.compiled.jit import subroutine
from birchdb.compiled.lanes import Pointer, past, row_at
from birchdb.tree import page_arrays
from birchdb.tree.page_arrays import COUNT, DEAD, DIRTY, LEVEL, NEXT, NODE, PREV, USED, Arrays


@subroutine(_nrt=False)
def summarise(parent: Pointer, page: Pointer, node: Pointer, length: int, width: int) -> None:
    """Make `parent` the inner entry for this page, whose cells are `length` apart."""
    copy(parent, page, width)
    for slot in range(1, node[COUNT]):
        add(parent, past(page, slot * length), width)
    parent[ID] = -node[NODE]


@subroutine(_nrt=False)
def is_at_hand(tree: Arrays, node_id: int, level: int) -> bool:
    """If not, the head says why."""
    head, frame = row_at(tree.head, 0), row_at(tree.frame_of, 0)[node_id]
    node = row_at(tree.nodes, frame)
    node[USED] = head[page_arrays.CLOCK]
    if frame == 0:
        head[page_arrays.WANTED] = node_id
    elif node[LEVEL] != level:
        head[page_arrays.DAMAGED] = node_id
    return frame != 0 and node[LEVEL] == level


@subroutine(_nrt=False)
def is_linked(tree: Arrays, node: Pointer, side: int) -> bool:
    """Is the neighbour on this side, if any, at hand and pointing back?"""
    if node[side] == 0:
        return True
    if not is_at_hand(tree, node[side], node[LEVEL]):
        return False
    neighbour = row_at(tree.nodes, row_at(tree.frame_of, 0)[node[side]])
    if neighbour[PREV + NEXT - side] != node[NODE]:
        row_at(tree.head, 0)[page_arrays.DAMAGED] = node[NODE]
        return False
    return True


@subroutine(_nrt=False)
def new_frame(tree: Arrays, level: int) -> int:
    head = row_at(tree.head, 0)
    head[page_arrays.FREE_COUNT] -= 1
    frame = row_at(tree.free, 0)[head[page_arrays.FREE_COUNT]]
    node = row_at(tree.nodes, frame)
    node[NODE] = head[page_arrays.NEXT_NODE_ID]
    node[LEVEL] = level
    node[DIRTY] = 1
    node[USED] = head[page_arrays.CLOCK]
    row_at(tree.frame_of, 0)[node[NODE]] = frame
    head[page_arrays.NEXT_NODE_ID] += 1
    head[page_arrays.NODE_COUNT] += 1
    return frame


@subroutine(_nrt=False)
def extreme_pair(
    first: Pointer, count: int, second: Pointer, both: int, sign: float, rule: Rule, length: int
) -> tuple[int, int]:
    """The farthest pair (sign 1) or the closest (-1) of `count` cells and, up to `both`, more."""
    metric, width = row_at(rule.metric, 0), rule.metric.shape[1]
    best, best_a, best_b = 0.0, 0, 1
    for b in range(1, both):
        cell_b = past(first, b * length) if b < count else past(second, (b - count) * length)
        for a in range(b):
            cell_a = past(first, a * length) if a < count else past(second, (a - count) * length)
            apart = sign * distance(cell_a, cell_b, rule.distance, metric, width)
            if b == 1 or apart > best:
                best, best_a, best_b = apart, a, b
    return best_a, best_b


@subroutine(_nrt=False)
def share_out(tree: Arrays, rule: Rule, left: int, right: int, scratch: Floats) -> None:
    """Deal two pages' entries to the nearer of their farthest pair, as far as there is room."""
    metric, width, length = row_at(rule.metric, 0), rule.metric.shape[1], tree.cells.shape[1]
    left_node, right_node = row_at(tree.nodes, left), row_at(tree.nodes, right)
    first, second = row_at(tree.cells, left * tree.stride), row_at(tree.cells, right * tree.stride)
    count = left_node[COUNT]
    both = count + right_node[COUNT]
    a, b = extreme_pair(first, count, second, both, 1.0, rule, length)
    seed_a = past(first, a * length) if a < count else past(second, (a - count) * length)
    seed_b = past(first, b * length) if b < count else past(second, (b - count) * length)
    leaning, stays, spare = row_at(scratch, 0), row_at(scratch, 1), row_at(scratch, 2)
    halves = 0
    for i in range(both):
        cell = past(first, i * length) if i < count else past(second, (i - count) * length)
        lean = distance(cell, seed_a, rule.distance, metric, width)
        lean -= distance(cell, seed_b, rule.distance, metric, width)
        leaning[i] = -1e308 if i == a else 1e308 if i == b else lean if lean == lean else 0.0
        halves += (leaning[i] < 0.0) + (leaning[i] <= 0.0)  # Ties are shared evenly.
    capacity = tree.branching if left_node[LEVEL] else tree.leaf_size
    keep = halves // 2
    keep = capacity if keep > capacity else both - capacity if both - keep > capacity else keep
    for i in range(both):
        rank = 0
        for j in range(both):
            rank += (leaning[j] < leaning[i]) | ((leaning[j] == leaning[i]) & (j < i))
        stays[i] = rank < keep

    # Sort those that stay before the others, as one list that runs through both pages.
    high = both - 1
    for low in range(keep):
        if not stays[low]:
            while not stays[high]:
                high -= 1
            one = past(first, low * length) if low < count else past(second, (low - count) * length)
            two = (
                past(first, high * length)
                if high < count
                else past(second, (high - count) * length)
            )
            copy(spare, one, width)
            copy(one, two, width)
            copy(two, spare, width)
            high -= 1
    for i in range(keep, count):
        copy(past(second, (both - count + i - keep) * length), past(first, i * length), width)
    for i in range(count, keep):
        hole, last = past(second, (i - count) * length), both - 1 - (i - count)
        copy(past(first, i * length), hole, width)
        if last >= keep:
            copy(hole, past(second, (last - count) * length), width)
    left_node[COUNT], right_node[COUNT] = keep, both - keep
    left_node[DIRTY] = right_node[DIRTY] = 1


@subroutine(_nrt=False)
def merge_children(tree: Arrays, rule: Rule, scratch: Floats) -> bool:
    """Merge the two pages that the head names, or deal them out anew if one cannot hold both."""
    head, frame_of = row_at(tree.head, 0), row_at(tree.frame_of, 0)
    width, length = rule.metric.shape[1], tree.cells.shape[1]
    frame = frame_of[head[page_arrays.MERGE_IN]]
    if frame == 0:
        head[page_arrays.WANTED] = head[page_arrays.MERGE_IN]
        return False
    parent, entries = row_at(tree.nodes, frame), row_at(tree.cells, frame * tree.stride)
    parent[USED] = head[page_arrays.CLOCK]
    entry_a = past(entries, head[page_arrays.MERGE_A] * length)
    entry_b = past(entries, head[page_arrays.MERGE_B] * length)
    id_a, id_b, level = -int(entry_a[ID]), -int(entry_b[ID]), parent[LEVEL] - 1
    if not (is_at_hand(tree, id_a, level) and is_at_hand(tree, id_b, level)):
        return False
    a, b = frame_of[id_a], frame_of[id_b]
    node_a, node_b = row_at(tree.nodes, a), row_at(tree.nodes, b)
    page_a, page_b = row_at(tree.cells, a * tree.stride), row_at(tree.cells, b * tree.stride)
    if node_a[COUNT] + node_b[COUNT] > (tree.branching if level else tree.leaf_size):
        share_out(tree, rule, a, b, scratch)
        summarise(entry_b, page_b, node_b, length, width)
    else:
        for side in range(PREV, NEXT + 1):
            if not is_linked(tree, node_b, side):
                return False
        for side in range(PREV, NEXT + 1):
            if node_b[side]:
                neighbour = row_at(tree.nodes, frame_of[node_b[side]])
                neighbour[PREV + NEXT - side] = node_b[PREV + NEXT - side]
                neighbour[DIRTY] = 1
        for slot in range(node_b[COUNT]):
            copy(past(page_a, (node_a[COUNT] + slot) * length), past(page_b, slot * length), width)
        node_a[COUNT] += node_b[COUNT]
        node_b[COUNT] = 0
        node_b[LEVEL] = DEAD
        node_a[DIRTY] = node_b[DIRTY] = 1
        head[page_arrays.NODE_COUNT] -= 1
        parent[COUNT] -= 1
        copy(entry_b, past(entries, parent[COUNT] * length), width)
    summarise(entry_a, page_a, node_a, length, width)
    parent[DIRTY] = 1
    head[page_arrays.MERGE_IN] = 0
    return True
