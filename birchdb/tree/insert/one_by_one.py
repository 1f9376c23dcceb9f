"""BIRCH's insertion, one CF at a time, in float64."""

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.cf.algebra import Rule, add, copy, distance, scatter, try_union
from birchdb.cf.cells import ID, MEAN, WEIGHT
from birchdb.compiled.jit import kernel, subroutine
from birchdb.compiled.lanes import Pointer, past, row_at
from birchdb.tree import page_arrays
from birchdb.tree.errors import damage
from birchdb.tree.insert.splitting import (
    extreme_pair,
    is_at_hand,
    is_linked,
    merge_children,
    new_frame,
    share_out,
    summarise,
)
from birchdb.tree.page_arrays import COUNT, DIRTY, LEVEL, NEXT, NODE, PREV, Arrays
from birchdb.tree.pages import Pages

NO_LIMIT = 2**62
_PREFETCHED_CELLS = 2**16


@subroutine(_nrt=False)
def _descend(tree: Arrays, rule: Rule, cell: Pointer, path: Ints) -> bool:
    """Note each level's frame and closest slot. Nothing changes, so it can start again."""
    head, length = row_at(tree.head, 0), tree.cells.shape[1]
    metric, width = row_at(rule.metric, 0), rule.metric.shape[1]
    node_id = head[page_arrays.ROOT]
    for level in range(head[page_arrays.HEIGHT] - 1, -1, -1):
        if not is_at_hand(tree, node_id, level):
            return False
        frame = row_at(tree.frame_of, 0)[node_id]
        page = row_at(tree.cells, frame * tree.stride)
        closest, least = 0, np.inf
        for slot in range(row_at(tree.nodes, frame)[COUNT]):
            apart = distance(past(page, slot * length), cell, rule.distance, metric, width)
            if apart < least:
                closest, least = slot, apart
        step = row_at(path, level)
        step[0], step[1] = frame, closest
        node_id = -int(page[closest * length + ID])
    return True


@subroutine(_nrt=False)
def _split_upwards(tree: Arrays, rule: Rule, path: Ints, scratch: Floats) -> int:
    """Split each overfull page on the path. Returns the highest level that is up to date."""
    head, length, width = row_at(tree.head, 0), tree.cells.shape[1], rule.metric.shape[1]
    frame = row_at(path, 0)[0]
    node = row_at(tree.nodes, frame)
    level = node[LEVEL]
    while node[COUNT] > (tree.branching if level else tree.leaf_size):
        twin_frame = new_frame(tree, level)
        twin = row_at(tree.nodes, twin_frame)
        share_out(tree, rule, frame, twin_frame, scratch)
        if level == 0:
            twin[PREV], twin[NEXT] = node[NODE], node[NEXT]
            node[NEXT] = twin[NODE]
            if twin[NEXT]:
                after = row_at(tree.nodes, row_at(tree.frame_of, 0)[twin[NEXT]])
                after[PREV] = twin[NODE]
                after[DIRTY] = 1
        level += 1
        step = row_at(path, level)
        if level == head[page_arrays.HEIGHT]:
            step[0], step[1] = new_frame(tree, level), 0
            row_at(tree.nodes, step[0])[COUNT] = 1
            head[page_arrays.ROOT] = row_at(tree.nodes, step[0])[NODE]
            head[page_arrays.HEIGHT] += 1
        parent, entries = row_at(tree.nodes, step[0]), row_at(tree.cells, step[0] * tree.stride)
        page = row_at(tree.cells, frame * tree.stride)
        summarise(past(entries, step[1] * length), page, node, length, width)
        page = row_at(tree.cells, twin_frame * tree.stride)
        summarise(past(entries, parent[COUNT] * length), page, twin, length, width)
        parent[COUNT] += 1
        parent[DIRTY] = 1
        frame, node = step[0], parent
    if level:  # The splits stop here: ask for the merging refinement.
        entries = row_at(tree.cells, frame * tree.stride)
        a, b = extreme_pair(entries, node[COUNT], entries, node[COUNT], -1.0, rule, length)
        if a != row_at(path, level)[1] or b != node[COUNT] - 1:
            head[page_arrays.MERGE_IN] = node[NODE]
            head[page_arrays.MERGE_A], head[page_arrays.MERGE_B] = a, b
    return level


@kernel(_nrt=False)
def _insert_from(
    tree: Arrays,
    rule: Rule,
    cells: Floats,
    start: int,
    most_entries: int,
    holders: Ints,
    path: Ints,
    scratch: Floats,
) -> int:
    """Returns how far it got. If it had to stop, the head says why."""
    head, length = row_at(tree.head, 0), tree.cells.shape[1]
    metric, width = row_at(rule.metric, 0), rule.metric.shape[1]
    for i in range(start, len(cells) + 1):
        if head[page_arrays.MERGE_IN] and not merge_children(tree, rule, scratch):
            return i
        if i == len(cells):
            break
        height, cell = head[page_arrays.HEIGHT], row_at(cells, i)
        spare_ids = len(tree.frame_of) - head[page_arrays.NEXT_NODE_ID]
        if head[page_arrays.FREE_COUNT] <= height or spare_ids <= height or len(path) <= height + 1:
            head[page_arrays.WANTED] = page_arrays.ROOM
            return i
        if height == 0:
            if most_entries <= 0:
                continue
            head[page_arrays.ROOT] = row_at(tree.nodes, new_frame(tree, height))[NODE]
            head[page_arrays.HEIGHT] = 1
        if not _descend(tree, rule, cell, path):
            return i
        step = row_at(path, 0)
        leaf, page = row_at(tree.nodes, step[0]), row_at(tree.cells, step[0] * tree.stride)
        entry, settled = past(page, step[1] * length), 0
        scatters = scatter(entry, metric, width) + scatter(cell, metric, width)
        if leaf[COUNT] and try_union(entry, cell[WEIGHT], past(cell, MEAN), scatters, rule)[0]:
            add(entry, cell, width)
            holders[i] = int(entry[ID])
        elif head[page_arrays.LEAF_ENTRIES] < most_entries:
            will_split = leaf[COUNT] == tree.leaf_size
            if will_split and not is_linked(tree, leaf, NEXT):
                return i
            entry = past(page, leaf[COUNT] * length)
            copy(entry, cell, width)
            if entry[ID] == 0.0:
                entry[ID] = head[page_arrays.NEXT_ENTRY_ID]
                head[page_arrays.NEXT_ENTRY_ID] += 1
            holders[i] = int(entry[ID])
            leaf[COUNT] += 1
            head[page_arrays.LEAF_ENTRIES] += 1
            if will_split:
                settled = _split_upwards(tree, rule, path, scratch)
        else:
            holders[i] = -int(entry[ID])
            head[page_arrays.CLOCK] += 1
            continue
        leaf[DIRTY] = 1
        for level in range(settled + 1, head[page_arrays.HEIGHT]):
            step = row_at(path, level)
            add(row_at(tree.cells, step[0] * tree.stride + step[1]), cell, width)
            row_at(tree.nodes, step[0])[DIRTY] = 1
        head[page_arrays.CLOCK] += 1
    return len(cells)


def insert_cells(
    pages: Pages, rule: Rule, cells: Floats, most_entries: int = NO_LIMIT, hints: Ints | None = None
) -> Ints:
    """Returns the id of the entry that took each cell.

    A cell that would make more than `most_entries` is left out, and gets minus its closest's id.
    `hints` are the leaves that the cells will probably reach, so that many load in one query.
    """
    head, done = pages.head, 0
    holders = np.zeros(len(cells), np.int64)
    scratch = np.empty((3, max(2 * pages.stride, pages.width)))
    head[page_arrays.CLOCK] += 1
    while True:
        path = np.empty((head[page_arrays.HEIGHT] + 8, 2), np.int64)
        done = _insert_from(pages.arrays, rule, cells, done, most_entries, holders, path, scratch)
        wanted, damaged = head[page_arrays.WANTED], head[page_arrays.DAMAGED]
        if not (wanted or damaged):
            return holders
        head[page_arrays.WANTED] = head[page_arrays.DAMAGED] = 0
        if damaged:
            raise damage(f"node {damaged} is on the wrong level, or its link is broken")
        if wanted == page_arrays.ROOM:
            pages.make_room(int(head[page_arrays.HEIGHT]) + 1)
        elif hints is not None and done < len(hints) and hints[done] == wanted:
            ahead = hints[done : done + _PREFETCHED_CELLS]
            ahead = ahead[np.flatnonzero(np.diff(ahead, prepend=0))]
            pages.fetch(ahead[next(pages.in_groups(len(ahead)))], if_stored=True)
            pages.fetch(np.array([wanted]))
        else:
            pages.fetch(np.array([wanted]))


def merge_siblings(pages: Pages, rule: Rule, parent_id: int, slot_a: int, slot_b: int) -> None:
    pages.head[page_arrays.MERGE_IN] = parent_id
    pages.head[[page_arrays.MERGE_A, page_arrays.MERGE_B]] = sorted((slot_a, slot_b))
    insert_cells(pages, rule, np.empty((0, pages.width)))
