"""Building a tree from the bottom up, out of entries that are already final."""

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.cf.algebra import summed
from birchdb.cf.cells import ID
from birchdb.tree import page_arrays
from birchdb.tree.page_arrays import COUNT, DIRTY, LEVEL, NEXT, NODE, PREV
from birchdb.tree.pages import Pages
from birchdb.tree.rebuild.bisection import partition, regroup

_LEAF_REACH = 16
_INNER_REACH = 64
_INNER_ROUNDS = 3
_WIDE = 32


class Builder:
    """Takes the entries a chunk at a time. The pages must hold no other tree when it finishes."""

    def __init__(self, pages: Pages, metric: Floats) -> None:
        self._pages, self._metric = pages, metric
        self._leaves: list[Floats] = []
        self._last_leaf = 0
        self._entries = 0

    def add(self, cells: Floats) -> None:
        if len(cells):
            self._entries += len(cells)
            self._leaves.append(self._add_level(cells, 0))

    def finish(self) -> None:
        root, height = 0, 0
        if self._leaves:
            cells, height = np.concatenate(self._leaves), 1
            while len(cells) > 1:
                cells = self._add_level(cells, height)
                height += 1
            root = -int(cells[0, ID])
        head = self._pages.head
        head[[page_arrays.ROOT, page_arrays.HEIGHT]] = root, height
        head[page_arrays.LEAF_ENTRIES] = self._entries

    def _add_level(self, cells: Floats, level: int) -> Floats:
        """Put the cells in pages, and return those pages' inner entries."""
        pages = self._pages
        groups, counts = self._grouped(cells, level)
        # NumPy sorts small integers by counting.
        order = np.argsort(groups.astype(np.min_scalar_type(len(counts))), kind="stable")
        nodes = np.zeros((len(counts), page_arrays.NODE_FIELDS), np.int64)
        node_ids = pages.head[page_arrays.NEXT_NODE_ID] + np.arange(len(counts))
        pages.head[page_arrays.NEXT_NODE_ID] += len(counts)
        nodes[:, NODE], nodes[:, LEVEL], nodes[:, COUNT] = node_ids, level, counts
        if level == 0:
            nodes[1:, PREV], nodes[:-1, NEXT] = node_ids[:-1], node_ids[1:]
            nodes[0, PREV] = self._last_leaf
            if self._last_leaf:
                frame = pages.load(np.array([self._last_leaf]))[0]
                pages.nodes[frame, [NEXT, DIRTY]] = node_ids[0], 1
            self._last_leaf = node_ids[-1]
        pages.add(nodes, cells, order)
        parents = summed(cells, groups, len(counts))
        parents[:, ID] = -node_ids
        return parents

    def _grouped(self, cells: Floats, level: int) -> tuple[Ints, Ints]:
        settings = self._pages.settings
        size = settings.branching if level else settings.leaf_size
        order, counts = partition(cells, self._metric, size)
        if level and 4 * len(counts) > 3 * len(cells):  # Skewed data would make a tall tree.
            counts = np.bincount(np.arange(len(cells)) // size)
        groups = np.empty_like(order)
        groups[order] = np.repeat(np.arange(len(counts)), counts)
        if len(counts) > 1:
            for _ in range(_INNER_ROUNDS if level else settings.n_features <= _WIDE):
                reach = _INNER_REACH if level else _LEAF_REACH
                regroup(cells, self._metric, size, groups, counts, reach)
        return groups, counts
