"""A tree's whole state, and the rebuilds that keep it within its budget."""

import math
from collections.abc import Iterator

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.cf.algebra import Rule, total_of
from birchdb.cf.cells import CHANGED, ID, ROWS
from birchdb.tree import page_arrays
from birchdb.tree.forwards import Forwards
from birchdb.tree.insert.one_by_one import insert_cells
from birchdb.tree.pages import Pages, positions_in
from birchdb.tree.rebuild.rebuilding import Rebuild, leaf_cells, leaf_runs
from birchdb.tree.remove.editing import Edit, edit_entries
from birchdb.tree.settings import ABSORPTIONS, DISTANCES, TreeSettings

_TARGET = 0.9  # Of the budget, after a rebuild.
_ASIDE_SHARE = 0.05  # Of the budget: for outliers, and again for the rows that delay a split.
# Sparse noise can raise the threshold past the gaps between dense groups. A row that a descent
# takes to the wrong group must not join it. A threshold that the user chose is applied as it is.
_MOST_RADII = 5.0
_ROUNDING = 1e-12


class TreeState:
    """The pages, the entries set aside from them, and how both are measured."""

    def __init__(self, settings: TreeSettings, cache_bytes: float | None = None) -> None:
        self.settings = settings
        self.pages = Pages(settings, cache_bytes)
        self.forwards = Forwards()
        self.rebuilds = 0
        self.aside = np.empty((0, self.pages.width))  # In the order of their ids.
        self.measure_by(np.array(settings.unscaled_metric), settings.threshold)

    def measure_by(self, metric: Floats, threshold: float) -> None:
        self.threshold = threshold
        self.rule = Rule(
            np.array([metric, np.sqrt(metric)]),
            DISTANCES.index(self.settings.distance),
            ABSORPTIONS.index(self.settings.absorb),
            threshold * threshold,
            _MOST_RADII**2 if threshold > self.settings.threshold else math.inf,
        )

    @property
    def n_entries(self) -> int:
        return int(self.pages.head[page_arrays.LEAF_ENTRIES]) + len(self.aside)

    @property
    def aside_room(self) -> int:
        return int(_ASIDE_SHARE * (self.settings.max_entries or 0))

    def top_cells(self) -> Floats:
        """A few cells that add up to everything."""
        if not (root := self.pages.head[page_arrays.ROOT]):
            return self.aside
        page = self.pages.page(root)
        return np.concatenate([page, self.aside]) if len(self.aside) else page

    def total(self) -> Floats:
        return total_of(self.top_cells())

    def chunks(self) -> Iterator[Floats]:
        """Copies of all the entries, a bounded number at a time."""
        for leaves in leaf_runs(self.pages):
            yield leaf_cells(self.pages, leaves)
        yield self.aside.copy()

    def set_aside(self, cells: Floats) -> Ints:
        """Takes over these new cells, and returns their ids."""
        cells[:, ID] = ids = self.pages.take_entry_ids(len(cells))
        cells[:, CHANGED] = 1
        self.aside = np.concatenate([self.aside, cells]) if len(self.aside) else cells
        return ids

    def retry_aside(self) -> int:
        """Let leaf entries absorb the set-aside entries that fit now."""
        holders = insert_cells(self.pages, self.rule, self.aside, most_entries=0)
        is_absorbed = holders > 0
        # An older id is about to point at a newer one, which must be followed from here on.
        self.forwards.known_below = max(self.forwards.known_below, holders.max(initial=0) + 1)
        self.forward(self.aside[is_absorbed, ID].astype(np.int64), holders[is_absorbed])
        self.aside = self.aside[~is_absorbed]
        return int(is_absorbed.sum())

    def forward(self, old: Ints, new: Ints) -> None:
        self.forwards.record(old, new)
        self.pages.retire(old)

    def edit(self, ids: Ints, change: Edit) -> None:
        """Change the entries with these ascending ids, wherever they are."""

        def edit(cells: Floats, places: Ints) -> Floats:
            cells = change(cells, places)
            emptied = ids[places[cells[:, ROWS] == 0]]
            self.forwards.record(emptied, np.zeros_like(emptied))
            return cells

        in_leaves = np.arange(len(ids))
        if len(self.aside) and len(ids):
            places, is_edited = positions_in(ids, self.aside[:, ID].astype(np.int64))
            self.aside[is_edited] = edit(self.aside[is_edited], places[is_edited])
            self.aside[is_edited, CHANGED] = 1
            is_gone = self.aside[:, ROWS] == 0
            self.pages.retire(self.aside[is_gone, ID].astype(np.int64))
            self.aside = self.aside[~is_gone]
            in_leaves = np.delete(in_leaves, places[is_edited])
        edit_entries(
            self.pages, self.rule, ids[in_leaves], lambda cells, at: edit(cells, in_leaves[at])
        )

    def fit_budget(self) -> None:
        """Rebuild. At a threshold of 0, merging equal entries may be all that it takes."""
        budget, rebuild = self.settings.max_entries, self._start_rebuild()
        outliers = self.aside[:0].copy()
        if budget and rebuild.count > budget:
            if self.settings.set_aside_outliers:
                outliers = rebuild.take_outliers(self.aside_room)
            rebuild.shrink_to(max(int(_TARGET * budget) - len(outliers), 1))
        elif not rebuild.has_merged and self.n_entries <= (budget or math.inf):
            return
        self._finish(rebuild, outliers)

    def condense(self, max_entries: int | None) -> None:
        rebuild = self._start_rebuild()
        if max_entries is None:
            rebuild.merge_within_threshold()
        else:
            rebuild.shrink_to(max_entries)
        self._finish(rebuild, self.aside[:0].copy())

    def _start_rebuild(self) -> Rebuild:
        rebuild = Rebuild(self.pages, self.rule, self.aside, self.forward)
        if self.threshold == 0:
            rebuild.merge_equal()
        return rebuild

    def _finish(self, rebuild: Rebuild, outliers: Floats) -> None:
        self.aside = outliers[np.argsort(outliers[:, ID])]
        rebuild.finish()
        self.rebuilds += 1
        if (needed := rebuild.rule.threshold_squared) > self.rule.threshold_squared:
            self.measure_by(self.rule.metric[0], math.sqrt(needed) * (1 + _ROUNDING))
        self.aside[:, CHANGED] = 1
        if len(self.aside):
            self.retry_aside()
