"""Rebuilding a tree from its leaf entries, in bounded memory."""

from collections.abc import Callable, Iterator

import numpy as np

from birchdb.arrays import Flags, Floats, Ints
from birchdb.cf.algebra import Rule, summed
from birchdb.cf.cells import ID, WEIGHT
from birchdb.tree import page_arrays
from birchdb.tree.errors import damage
from birchdb.tree.pages import Pages, copy_rows
from birchdb.tree.rebuild.building import Builder
from birchdb.tree.rebuild.merging import (
    Proposals,
    choose,
    groups_after,
    propose_equal,
    propose_nearest,
)

# A tree with a budget is rebuilt in one piece if it possibly can be, which merges best.
_CHUNK_BYTES = 16 * 2**20
_BUDGETED_CHUNK_BYTES = 256 * 2**20
_GREATEST_SHRINKAGE = 4  # In one round. Merging more within the same windows shows their borders.
_OUTLIER_WEIGHT = 0.25  # Of the mean.


def cells_per_chunk(pages: Pages) -> int:
    """This depends on the settings alone, never on the cache."""
    size = _BUDGETED_CHUNK_BYTES if pages.settings.max_entries else _CHUNK_BYTES
    return max(size // (8 * pages.width), 2 * pages.stride)


def leaf_cells(pages: Pages, leaves: Ints, *, extra: Floats | None = None) -> Floats:
    """A copy of these leaves' entries, and then the extra cells."""
    tail = np.empty((0, pages.width)) if extra is None else extra
    cells, filled = np.empty((len(leaves) * (pages.stride - 1) + len(tail), pages.width)), 0
    for group in pages.in_groups(len(leaves)):
        rows = pages.rows_of(pages.load(leaves[group], 0))
        copy_rows(pages.cells, rows, cells, filled + np.arange(len(rows)))
        filled += len(rows)
    cells[filled : filled + len(tail)] = tail
    return cells[: filled + len(tail)]


def leaf_runs(pages: Pages) -> list[Ints]:
    """The leaves, in runs that hold at most a chunk of entries."""
    leaves, size = pages.levels()[0], cells_per_chunk(pages) // pages.settings.leaf_size
    if pages.head[page_arrays.LEAF_ENTRIES] <= cells_per_chunk(pages):
        return [leaves]
    return [leaves[start : start + size] for start in range(0, len(leaves), size)]


class Rebuild:
    """Merges the leaf entries and the waiting cells in rounds; `finish` then makes the tree whole.

    Entries that fit in one chunk are held in memory. More are streamed from pages to new pages.
    """

    def __init__(
        self, pages: Pages, rule: Rule, waiting: Floats, forward: Callable[[Ints, Ints], None]
    ) -> None:
        self._pages, self._forward, self._waiting = pages, forward, waiting
        self.rule = rule
        self.count = int(pages.head[page_arrays.LEAF_ENTRIES]) + len(waiting)
        self.has_merged = False
        self._is_streamed = False
        self._held: Floats | None = None
        self._hold_if_small()

    def merge_equal(self) -> None:
        self._merge_all_within([propose_equal(cells) for cells in self._chunks()])

    def merge_within_threshold(self) -> None:
        self._merge_all_within(self._propose(looks_ahead=False))

    def shrink_to(self, target: int) -> None:
        while self.count > target:
            proposals = self._propose(looks_ahead=True)
            if sum(len(part.into) for part in proposals) != self.count:
                raise damage("its head miscounts its entries")
            count = self.count - max(target, self.count // _GREATEST_SHRINKAGE)
            chosen, threshold_squared = choose(proposals, count, self.rule.threshold_squared)
            self.rule = self.rule._replace(threshold_squared=threshold_squared)
            self._merge(proposals, chosen)

    def take_outliers(self, most: int) -> Floats:
        """Remove the lightest of the entries that are far below the mean weight."""
        if self._held is None:
            return self._waiting[:0]
        weights = self._held[:, WEIGHT]
        lightest = np.argsort(weights, kind="stable")[:most]
        lightest = lightest[weights[lightest] < _OUTLIER_WEIGHT * weights.mean()]
        outliers, self._held = self._held[lightest], np.delete(self._held, lightest, axis=0)
        self.count -= len(outliers)
        return outliers

    def finish(self) -> None:
        if self._held is not None:
            self._waiting = self._held[:0]  # The new pages can have its memory.
            self._pages.clear()
            builder = Builder(self._pages, self.rule.metric)
            builder.add(self._held)
            builder.finish()
        elif not self._is_streamed:
            self._stream(lambda position, cells: cells)

    def _hold_if_small(self) -> None:
        if self.count <= cells_per_chunk(self._pages):
            self._held = self._waiting
            if len(leaves := self._pages.levels()[0]):
                self._held = leaf_cells(self._pages, leaves, extra=self._waiting)
            self.count = len(self._held)

    def _chunks(self, *, take: bool = False) -> Iterator[Floats]:
        if self._held is not None:
            yield self._held
            return
        pages, runs = self._pages, leaf_runs(self._pages)
        inner = np.concatenate([np.zeros(0, np.int64), *pages.levels()[1:]])
        for leaves in runs:
            cells = leaf_cells(pages, leaves, extra=self._waiting if leaves is runs[-1] else None)
            if take:
                pages.drop(leaves)
                pages.retire(-leaves)
            yield cells
        if take:
            pages.drop(inner)
            pages.retire(-inner)

    def _propose(self, *, looks_ahead: bool) -> list[Proposals]:
        return [
            propose_nearest(cells, self.rule, looks_ahead=looks_ahead) for cells in self._chunks()
        ]

    def _merge_all_within(self, proposals: list[Proposals]) -> None:
        self._merge(proposals, [part.extent <= self.rule.threshold_squared for part in proposals])

    def _merge(self, proposals: list[Proposals], chosen: list[Flags]) -> None:
        merges = sum(int(part.sum()) for part in chosen)
        if not merges:
            return

        def merged(position: int, cells: Floats) -> Floats:
            groups, count = groups_after(proposals[position], chosen[position])
            sums = summed(cells, groups, count)
            old, new = cells[:, ID].astype(np.int64), sums[groups, ID].astype(np.int64)
            self._forward(old[old != new], new[old != new])
            return sums

        self.count -= merges
        self.has_merged = True
        if self._held is not None:
            self._held = merged(0, self._held)
        else:
            self._stream(merged)
            self._hold_if_small()

    def _stream(self, change: Callable[[int, Floats], Floats]) -> None:
        builder = Builder(self._pages, self.rule.metric)
        for position, cells in enumerate(self._chunks(take=True)):
            builder.add(change(position, cells))
        builder.finish()
        self._waiting = self._waiting[:0]
        self._is_streamed = True
