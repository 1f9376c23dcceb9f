"""The minimum spanning tree of the centres, whose sorted edges are single linkage's merges."""

import numpy as np
from numba import uint64

from birchdb.arrays import Floats, Ints
from birchdb.compiled.jit import kernel, subroutine
from birchdb.methods.registry import MAX_KD_TREE_FEATURES
from birchdb.methods.shared.disjoint_sets import find_root
from birchdb.methods.shared.pairwise import (
    as_columns,
    copy_column,
    position_of_least,
    read_column,
    squared_distances,
)

_LEAF_SIZE = 24
_TIE_BREAK = 1e-9  # Many edges are as long as one core. The nearest end wins, in any order.


def spanning_edges(mean: Floats, cores: Floats | None = None) -> tuple[Ints, Floats]:
    """The ends and the length of each edge, shortest first.

    With `cores` it is mutual reachability: no edge is shorter than the core of either end.
    """
    count, width = mean.shape
    pairs, squared = np.empty((count - 1, 2), np.int64), np.empty(count - 1)
    if cores is None and width <= MAX_KD_TREE_FEATURES and count > 500 * width**2:
        _span_with_tree(np.array(mean, np.float64, order="C"), pairs, squared)
    else:
        slots, values = np.zeros((2, count), np.int64), np.full((2, count), np.inf)
        floors = np.empty(0) if cores is None else cores**2
        _prim(as_columns(mean), np.empty(width), slots, values, floors, pairs, squared)
    order = np.argsort(squared)
    if (np.diff(squared[order]) == 0).any():  # The quicker sort orders ties by processor type.
        order = np.argsort(squared, kind="stable")
    return pairs.take(order, axis=0), np.sqrt(squared[order])


@kernel(_nrt=False)
def _prim(
    columns: Floats,
    point: Floats,
    slots: Ints,
    values: Floats,
    floors: Floats,
    pairs: Ints,
    squared: Floats,
) -> None:
    """Entries not yet in the tree fill the first slots."""
    name, source, least, row = slots[0], slots[1], values[0], values[1]
    for i in range(len(name)):
        name[i] = i
    newest = 0
    for step in range(len(squared)):
        left = len(squared) - step
        joined = name[newest]
        read_column(columns, newest, point)
        copy_column(columns, left, newest)
        name[newest], source[newest], least[newest] = name[left], source[left], least[left]
        squared_distances(columns, point, 0, left, row)
        if len(floors):
            own, floors[newest] = floors[newest], floors[left]
            for j in range(uint64(left)):
                floor = own if own > floors[j] else floors[j]
                row[j] = (row[j] if row[j] > floor else floor) + _TIE_BREAK * row[j]
        for j in range(uint64(left)):
            if row[j] < least[j]:
                least[j], source[j] = row[j], joined
        newest = position_of_least(least, left)
        pairs[step, 0], pairs[step, 1], squared[step] = source[newest], name[newest], least[newest]


# The fields of a k-d tree's node. Its children are side by side, and a leaf has the child 0.
START, STOP, CHILD, PARENT, COMPONENT = range(5)


def _span_with_tree(points: Floats, pairs: Ints, squared: Floats) -> None:
    count, width = points.shape
    order = np.arange(count)
    nodes, boxes = np.empty((2 * count, 5), np.int64), np.empty((2 * count, 2, width))
    used = _build_tree(points, order, nodes, boxes)
    slots, values = np.empty((7, count), np.int64), np.zeros((2, count))
    _boruvka(points, nodes[:used], boxes, slots, values, pairs, squared)
    pairs[:] = order[pairs]


@kernel(_nrt=False)
def _build_tree(points: Floats, order: Ints, nodes: Ints, boxes: Floats) -> int:
    """Halve each box across its longest side, sorting `points` and `order` along the way."""
    count, width = points.shape
    nodes[0, START], nodes[0, STOP], nodes[0, PARENT] = 0, count, 0
    node, used = 0, 1
    while node < used:
        start, stop = nodes[node, START], nodes[node, STOP]
        axis, longest = 0, 0.0
        for f in range(width):
            low = high = points[start, f]
            for i in range(uint64(start), uint64(stop)):
                low, high = min(low, points[i, f]), max(high, points[i, f])
            boxes[node, 0, f], boxes[node, 1, f] = low, high
            if high - low > longest:
                axis, longest = f, high - low
        nodes[node, CHILD] = 0
        if stop - start > _LEAF_SIZE:
            middle, edge = boxes[node, 0, axis] + longest / 2, uint64(start)
            for i in range(uint64(start), uint64(stop)):
                below = points[i, axis] < middle
                for f in range(width):
                    points[i, f], points[edge, f] = points[edge, f], points[i, f]
                order[i], order[edge] = order[edge], order[i]
                edge += uint64(below)
            split = np.int64(edge)
            if not start < split < stop:
                split = (start + stop) // 2
            nodes[node, CHILD] = used
            nodes[used, START], nodes[used, STOP], nodes[used, PARENT] = start, split, node
            used += 1
            nodes[used, START], nodes[used, STOP], nodes[used, PARENT] = split, stop, node
            used += 1
        node += 1
    return used


@subroutine(_nrt=False, inline="always")
def _squared_gap(points: Floats, i: int, boxes: Floats, node: int) -> float:
    total = 0.0
    for f in range(points.shape[1]):
        value = points[uint64(i), f]
        gap = max(boxes[uint64(node), 0, f] - value, value - boxes[uint64(node), 1, f], 0.0)
        total += gap * gap
    return total


@subroutine(_nrt=False, inline="always")
def _diagonal(boxes: Floats, node: int) -> float:
    total = 0.0
    for f in range(boxes.shape[2]):
        total += (boxes[node, 1, f] - boxes[node, 0, f]) ** 2
    return np.sqrt(total)


@subroutine(_nrt=False)
def _nearest_stranger(
    points: Floats,
    nodes: Ints,
    boxes: Floats,
    component: Ints,
    stack: Ints,
    i: int,
    leaf: int,
    least: float,
) -> tuple[int, float]:
    """The nearest point of another component within `least`, or -1, searching up from i's leaf."""
    own, found = component[i], -1
    top = stack[0] = leaf
    while True:
        depth = 1
        while depth:
            depth -= 1
            node = uint64(stack[depth])
            if nodes[node, COMPONENT] == own or _squared_gap(points, i, boxes, node) >= least:
                continue
            child = nodes[node, CHILD]
            if child:
                second = _squared_gap(points, i, boxes, child + 1)
                flip = second < _squared_gap(points, i, boxes, child)
                stack[depth], stack[depth + 1] = child + 1 - flip, child + flip
                depth += 2
                continue
            for j in range(uint64(nodes[node, START]), uint64(nodes[node, STOP])):
                total = 0.0 if component[j] != own else np.inf
                for f in range(points.shape[1]):
                    gap = points[j, f] - points[uint64(i), f]
                    total += gap * gap
                found = np.int64(j) if total < least else found  # type: ignore[assignment]
                least = min(least, total)
        room = np.inf
        for f in range(points.shape[1]):
            room = min(room, points[i, f] - boxes[top, 0, f], boxes[top, 1, f] - points[i, f])
        if top == 0 or room * room >= least:
            return found, least
        stack[0] = top + 1 if top % 2 else top - 1
        top = nodes[top, PARENT]


@kernel(_nrt=False)
def _boruvka(
    points: Floats,
    nodes: Ints,
    boxes: Floats,
    slots: Ints,
    values: Floats,
    pairs: Ints,
    squared: Floats,
) -> None:
    """In each round, every component takes its shortest edge to another."""
    parent, component, stranger, leaf_of = slots[0], slots[1], slots[2], slots[3]
    source, target, stack = slots[4], slots[5], slots[6]
    bound, shortest = values[0], values[1]  # No stranger is nearer to a point than its bound.
    count, edges = len(points), 0
    for i in range(count):
        parent[i], stranger[i] = i, -1
    while edges < count - 1:
        for i in range(count):
            component[i], shortest[i] = find_root(parent, i), np.inf
        for node in range(len(nodes) - 1, -1, -1):
            child, shared = nodes[node, CHILD], component[nodes[node, START]]
            if not child:
                for i in range(nodes[node, START], nodes[node, STOP]):
                    leaf_of[i] = node
                    shared = shared if component[i] == shared else -1
            elif nodes[child, COMPONENT] != shared or nodes[child + 1, COMPONENT] != shared:
                shared = -1
            nodes[node, COMPONENT] = shared
        probed, clear = -1, False
        for searching in range(2):  # Known edges first: they cut the searches short.
            for i in range(count):
                own = component[i]
                if bound[i] >= shortest[own]:
                    continue
                if searching:
                    leaf = leaf_of[i]
                    if leaf != probed and nodes[leaf, COMPONENT] == own:
                        # One wider search can show that a whole leaf lies deep inside.
                        probed, wide = leaf, np.sqrt(shortest[own]) + _diagonal(boxes, leaf)
                        found, _ = _nearest_stranger(
                            points, nodes, boxes, component, stack, i, leaf, wide * wide
                        )
                        clear = found < 0
                    if leaf == probed and clear:
                        continue
                    stranger[i], bound[i] = _nearest_stranger(
                        points, nodes, boxes, component, stack, i, leaf, shortest[own]
                    )
                if stranger[i] >= 0 and component[stranger[i]] != own:
                    shortest[own], source[own], target[own] = bound[i], i, stranger[i]
        for own in range(count):
            if component[own] == own:
                a, b = find_root(parent, source[own]), find_root(parent, target[own])
                if a != b:
                    parent[a] = b
                    pairs[edges, 0], pairs[edges, 1] = source[own], target[own]
                    squared[edges] = shortest[own]
                    edges += 1
