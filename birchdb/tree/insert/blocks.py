"""Insertion a block of rows at a time, on several threads.

The block is routed down frozen inner pages and sorted by leaf. Each leaf then absorbs what fits, in
row order, and each ancestor is summed once. No step depends on the threads or on what is cached.
"""

from typing import Any

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.cf.algebra import Rule, absorb, scatter, try_union
from birchdb.cf.cells import ID
from birchdb.compiled.jit import kernel, subroutine
from birchdb.compiled.lanes import SINGLES, past, row_at
from birchdb.compiled.threads import map_in_threads, map_ranges
from birchdb.compiled.tiles import Singles, blank_tile
from birchdb.tree import page_arrays
from birchdb.tree.insert.points import Points
from birchdb.tree.insert.routing import blank_routers, draw_router, find_closest
from birchdb.tree.insert.splitting import summarise
from birchdb.tree.page_arrays import COUNT, DIRTY, LEVEL, NODE, Arrays
from birchdb.tree.pages import Pages, slots_of

_VALUES_PER_TASK = 2**18
_LEAST_ROWS_PER_TASK = 2048  # Fewer would leave most tiles part full.
_ROW_OVERHEAD = 16  # A row's fixed cost, in values.


@kernel(_nrt=False)
def _draw_routers(
    tree: Arrays,
    rule: Rule,
    frames: Ints,
    weight: float,
    routers: Singles,
    references: Floats,
    parent_of: Ints,
) -> None:
    for i in range(len(frames)):
        node, page = row_at(tree.nodes, frames[i]), row_at(tree.cells, frames[i] * tree.stride)
        draw_router(row_at(routers, i), row_at(references, i), page, node[COUNT], rule, weight)
        for slot in range(node[COUNT]):
            parent_of[-int(page[slot * tree.cells.shape[1] + ID])] = node[NODE]


@kernel(_nrt=False)
def _route(
    tree: Arrays,
    rule: Rule,
    points: Any,
    rows: Ints,
    reached: Ints,
    steps: int,
    router_of: Ints,
    routers: Singles,
    references: Floats,
    tile: Singles,
    scratch: Ints,
) -> None:
    """Move each row down from the node that it has `reached`, for as long as there are routers."""
    at, router_for, length = row_at(reached, 0), row_at(router_of, 0), tree.cells.shape[1]
    ends, places, dealt = row_at(scratch, 0), row_at(scratch, 1), row_at(scratch, 2)
    slots = row_at(tile, 0)
    for _ in range(steps):
        # Sort by router, which counts from 1: the rows that have none come first, and stay put.
        for router in range(len(routers) + 2):
            ends[router] = 0
        for i in range(len(rows)):
            ends[router_for[at[i]] + 1] += 1
        for router in range(len(routers)):
            ends[router + 1] += ends[router]
        for i in range(len(rows)):
            cursor = past(ends, router_for[at[i]])
            places[cursor[0]], dealt[cursor[0]] = i, row_at(rows, 0)[i]
            cursor[0] += 1
        for router in range(len(routers)):
            start, stop = ends[router], ends[router + 1]
            for first in range(start, stop, SINGLES):
                frame = row_at(tree.frame_of, 0)[at[places[first]]]
                page, count = row_at(tree.cells, frame * tree.stride), tree.nodes[frame, COUNT]
                size = SINGLES if first + SINGLES < stop else stop - first
                find_closest(
                    row_at(routers, router),
                    row_at(references, router),
                    count,
                    points,
                    past(dealt, first),
                    size,
                    len(rows) - first,
                    rule,
                    slots,
                )
                for i in range(size):
                    at[places[first + i]] = -int(page[int(slots[i]) * length + ID])


@kernel(_nrt=False)
def _count(reached: Ints, counts: Ints) -> None:
    for i in range(len(reached)):
        row_at(counts, row_at(reached, 0)[i])[0] += 1


@kernel(_nrt=False)
def _deal(rows: Ints, reached: Ints, cursors: Ints, dealt: Ints) -> None:
    """A counting sort: each row goes to its node's cursor."""
    for i in range(len(rows)):
        cursor = row_at(cursors, row_at(reached, 0)[i])
        row_at(dealt, cursor[0])[0] = row_at(rows, 0)[i]
        cursor[0] += 1


@subroutine(_nrt=False)
def _sum_into_parent(tree: Arrays, width: int, frame: int, parent_frame: int) -> None:
    node, parent = row_at(tree.nodes, frame), row_at(tree.nodes, parent_frame)
    page = row_at(tree.cells, frame * tree.stride)
    for slot in range(parent[COUNT]):
        entry = row_at(tree.cells, parent_frame * tree.stride + slot)
        if entry[ID] == -node[NODE]:
            summarise(entry, page, node, tree.cells.shape[1], width)
            parent[DIRTY] = 1


@kernel(_nrt=False)
def _absorb_in_leaves(
    tree: Arrays,
    rule: Rule,
    batch: Points,
    frames: Ints,
    parent_frames: Ints,
    bounds: Ints,
    dealt: Ints,
    rejected: Ints,
    usual_weight: float,
    routers: Singles,
    references: Floats,
    tile: Singles,
    scatters: Floats,
) -> None:
    """Leaf i takes `dealt[bounds[i]:bounds[i + 1]]`, and moves the rows it rejects to the front."""
    width, length = rule.metric.shape[1], tree.cells.shape[1]
    router, reference = row_at(routers, 0), row_at(references, 0)
    rows, closest = row_at(dealt, 0), row_at(tile, 0)
    end = bounds[len(frames)]
    for leaf in range(len(frames)):
        node = row_at(tree.nodes, frames[leaf])
        page, count = row_at(tree.cells, frames[leaf] * tree.stride), node[COUNT]
        draw_router(router, reference, page, count, rule, usual_weight)
        for slot in range(count):
            scatters[slot] = scatter(past(page, slot * length), row_at(rule.metric, 0), width)
        start, stop = bounds[leaf], bounds[leaf + 1]
        kept = start
        for first in range(start, stop, SINGLES):
            last = first + SINGLES if first + SINGLES < stop else stop
            find_closest(
                router,
                reference,
                count,
                batch.points,
                past(rows, first),
                last - first,
                end - first,
                rule,
                closest,
            )
            for i in range(first, last):
                row, slot = rows[i], int(closest[i - first])
                point, entry = row_at(batch.points, row), past(page, slot * length)
                known = row_at(scatters, slot)
                weight = row_at(batch.weights, row)[0] if len(batch.weights) else 1.0
                fits, spread = try_union(entry, weight, point, known[0], rule)
                if fits:
                    known[0] = spread
                    absorb(entry, weight, 1.0, point, width)
                    if len(batch.holders):
                        row_at(batch.holders, row)[0] = int(entry[ID])
                else:
                    rows[kept] = row
                    kept += 1
        rejected[leaf] = kept - start
        if kept < stop:
            node[DIRTY] = 1
            if len(parent_frames):
                _sum_into_parent(tree, width, frames[leaf], parent_frames[leaf])


@kernel(_nrt=False)
def _sum_into_parents(tree: Arrays, width: int, frames: Ints, parent_frames: Ints) -> None:
    for i in range(len(frames)):
        _sum_into_parent(tree, width, frames[i], parent_frames[i])


def sum_into_parents(pages: Pages, node_ids: Ints, parent_ids: Ints) -> None:
    """Recompute the inner entries of these pages, none of which is empty."""
    width = pages.settings.n_features
    for group in pages.in_groups(len(node_ids)):
        both = pages.load(np.concatenate([node_ids[group], parent_ids[group]]))
        frames, parents = both.reshape(2, -1)

        def work(start: int, stop: int, frames: Ints = frames, parents: Ints = parents) -> None:
            _sum_into_parents(pages.arrays, width, frames[start:stop], parents[start:stop])

        map_ranges(work, len(frames), max(_rows_per_task(width) // pages.stride, 1))


def _rows_per_task(width: int) -> int:
    return max(_VALUES_PER_TASK // (width + _ROW_OVERHEAD), _LEAST_ROWS_PER_TASK)


class Block:
    """One block's way through a tree that has at least one entry."""

    def __init__(self, pages: Pages, rule: Rule, batch: Points, rows: Ints) -> None:
        self._pages, self._rule, self._batch, self._rows = pages, rule, batch, rows
        self._width = pages.settings.n_features
        self._usual_weight = float(batch.weights[rows].mean()) if len(batch.weights) else 1.0
        self._parent_of = np.zeros(pages.head[page_arrays.NEXT_NODE_ID], np.int64)

    def absorb(self) -> tuple[Ints, Ints]:
        """Returns the rows that no entry took, and the leaf that each reached, leaf by leaf."""
        pages, parent_of = self._pages, self._parent_of
        reached = self._route_to_leaves()
        cursors = np.zeros_like(parent_of)
        _count(reached, cursors)
        leaves = np.flatnonzero(cursors)
        leaves = leaves[np.argsort(parent_of[leaves], kind="stable")]
        counts = cursors[leaves]
        bounds = np.concatenate([[0], np.cumsum(counts)])
        cursors[leaves] = bounds[:-1]
        dealt, rejected = np.empty_like(reached), np.zeros_like(leaves)
        _deal(self._rows, reached, cursors, dealt)

        has_parents = pages.head[page_arrays.HEIGHT] > 1
        for group in pages.in_groups(len(leaves)):
            frames = pages.load(leaves[group], 0)
            parents = pages.fetch(parent_of[leaves[group]]) if has_parents else frames[:0]
            self._absorb_in(frames, parents, bounds[group.start :], dealt, rejected[group])
        changed = leaves[rejected < counts]
        for _ in range(pages.head[page_arrays.HEIGHT] - 2):
            changed = np.unique(parent_of[changed])
            sum_into_parents(pages, changed, parent_of[changed])
        return dealt[np.repeat(bounds[:-1], rejected) + slots_of(rejected)], leaves.repeat(rejected)

    def by_neighbourhood(self, leaves_in_each: int) -> list[Ints]:
        """The rows, in parts that each reach only so many leaves, siblings together."""
        reached = self._route_to_leaves()
        keys, node_ids = [reached], reached
        for _ in range(self._pages.head[page_arrays.HEIGHT] - 2):
            keys.append(node_ids := self._parent_of[node_ids])
        order = np.lexsort(keys)
        firsts = np.flatnonzero(np.diff(reached[order], prepend=0))
        return np.split(self._rows[order], firsts[leaves_in_each::leaves_in_each])

    def load_paths(self) -> None:
        """Load the pages that the rows will probably need, in a query for each level."""
        leaves = np.unique(self._route_to_leaves())
        self._pages.load(leaves[next(self._pages.in_groups(len(leaves)))])

    def _route_to_leaves(self) -> Ints:
        pages, head = self._pages, self._pages.head
        reached = np.full(len(self._rows), head[page_arrays.ROOT])
        if head[page_arrays.HEIGHT] == 1:
            return reached
        inner = np.flatnonzero(pages.nodes[:, LEVEL] > 0)
        if self._holds_every_inner_page(inner) and len(inner) <= len(reached):
            self._route_through(inner, self._rows, reached, head[page_arrays.HEIGHT] - 1)
            return reached
        for level in range(head[page_arrays.HEIGHT] - 1, 0, -1):
            order = np.argsort(reached, kind="stable")
            node_ids, starts = np.unique(reached[order], return_index=True)
            bounds = np.append(starts, len(order))
            for group in pages.in_groups(len(node_ids)):
                frames = pages.load(node_ids[group], level)
                chosen = order[bounds[group.start] : bounds[group.start + len(frames)]]
                moved = reached[chosen]
                self._route_through(frames, self._rows[chosen], moved, 1)
                reached[chosen] = moved
        return reached

    def _holds_every_inner_page(self, inner: Ints) -> bool:
        nodes = self._pages.nodes
        return bool(nodes[inner, COUNT].sum() + 1 == self._pages.head[page_arrays.NODE_COUNT])

    def _route_through(self, frames: Ints, rows: Ints, reached: Ints, steps: int) -> None:
        pages, rule = self._pages, self._rule
        tree, points = pages.arrays, self._batch.points
        routers, references = blank_routers(len(frames), pages.stride, self._width)
        _draw_routers(tree, rule, frames, self._usual_weight, routers, references, self._parent_of)
        router_of = np.zeros_like(self._parent_of)
        router_of[pages.nodes[frames, NODE]] = 1 + np.arange(len(frames))
        atlas = router_of, routers, references

        def work(start: int, stop: int) -> None:
            part, room = slice(start, stop), max(stop - start, len(frames)) + 2
            scratch = blank_tile(self._width), np.empty((3, room), np.int64)
            _route(tree, rule, points, rows[part], reached[part], steps, *atlas, *scratch)

        map_ranges(work, len(rows), _rows_per_task(self._width))

    def _absorb_in(
        self, frames: Ints, parents: Ints, bounds: Ints, dealt: Ints, rejected: Ints
    ) -> None:
        tree = self._pages.arrays
        tasks = (bounds[: len(frames)] - bounds[0]) // _rows_per_task(self._width)
        cuts = [0, *(np.flatnonzero(np.diff(tasks)) + 1).tolist(), len(frames)]

        def work(task: int) -> None:
            start, stop = cuts[task], cuts[task + 1]
            _absorb_in_leaves(
                tree,
                self._rule,
                self._batch,
                frames[start:stop],
                parents[start:stop],
                bounds[start:],
                dealt,
                rejected[start:stop],
                self._usual_weight,
                *blank_routers(1, tree.stride, self._width),
                blank_tile(self._width),
                np.empty(tree.stride),
            )

        map_in_threads(work, range(len(cuts) - 1))
