"""The CF-tree. It lives in memory, unless a pager gives it stored pages to work on."""

import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.cf.algebra import summed, total_of
from birchdb.cf.cells import (
    CHANGED,
    ERROR,
    ID,
    ROWS,
    WEIGHT,
    cells_of_features,
    copy_features,
    features_of,
)
from birchdb.cf.features import Features
from birchdb.errors import InvalidValueError
from birchdb.tree import page_arrays, scaling
from birchdb.tree.insert.loader import Loader
from birchdb.tree.insert.one_by_one import NO_LIMIT, insert_cells
from birchdb.tree.insert.points import check_features, checked_batch, total_of_batch
from birchdb.tree.pages import positions_in
from birchdb.tree.rebuild.rebuilding import leaf_cells
from birchdb.tree.remove.editing import deleted, scale_pages, scale_weights, subtracted
from birchdb.tree.remove.forgetting import remainders
from birchdb.tree.settings import TreeSettings, checked_count
from birchdb.tree.state import TreeState

_MOST_SAMPLED = 20_000
_TOLERATED_ERROR = 1e-12
_NEGLIGIBLE_WEIGHT = 1e-150


class CFTree:
    """Values go in and come out in the source's units; the threshold is in the metric's."""

    def __init__(self, settings: TreeSettings, cache_bytes: float | None = None) -> None:
        self.settings = settings
        self.state = TreeState(settings, cache_bytes)
        self.scale_frozen = False  # As the first run of a tree of format 0001 left it.
        self.scale_basis: Floats | None = None  # The variances when the metric was last derived.

    def __getstate__(self) -> bytes:
        """In one piece, or joblib and Dask would hand the kernels read-only or shared arrays."""
        return pickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    @property
    def n(self) -> float:
        return float(self.state.top_cells()[:, WEIGHT].sum())

    @property
    def n_entries(self) -> int:
        """Set-aside entries included."""
        return self.state.n_entries

    @property
    def threshold(self) -> float:
        return self.state.threshold

    @property
    def metric(self) -> Floats:
        return self.state.rule.metric[0].copy()

    @property
    def height(self) -> int:
        return int(self.state.pages.head[page_arrays.HEIGHT])

    def total(self) -> Features:
        return copy_features(self.state.total())

    def entries(self) -> tuple[Ints, Features]:
        """In the order of the leaf chain, and then those set aside."""
        pages = self.state.pages
        cells = leaf_cells(pages, pages.chain(), extra=self.state.aside)
        return cells[:, ID].astype(np.int64), copy_features(cells)

    def current_ids(self, entry_ids: Ints) -> Ints:
        """Where entries went. Under a pager, only the open transaction's moves are known."""
        return self.state.forwards.resolve(entry_ids)

    def insert(self, points: Any, weights: Any = None, *, want_ids: bool = False) -> Ints | None:
        batch = checked_batch(points, weights, self.settings.n_features, want_ids=want_ids)

        def load() -> Ints:
            if count := len(batch.points):
                if self._follows_data:
                    self._follow(total_of_batch(batch), count, batch.cells)
                Loader(self.state).load_rows(batch)
            return batch.holders

        return self._loaded(load, want_ids)

    def insert_features(self, features: Features, *, want_ids: bool = False) -> Ints | None:
        check_features(features, self.settings.n_features)
        cells = cells_of_features(features)

        def load() -> Ints:
            if len(cells) and self._follows_data:
                self._follow(total_of(cells), len(cells), cells.__getitem__)
            return Loader(self.state).load_cells(cells)

        return self._loaded(load, want_ids)

    def _loaded(self, load: Callable[[], Ints], want_ids: bool) -> Ints | None:
        if not want_ids:
            load()
            return None
        forwards, head = self.state.forwards, self.state.pages.head
        first_new_id, forwards.known_below = int(head[page_arrays.NEXT_ENTRY_ID]), NO_LIMIT
        holders = forwards.resolve(load())
        forwards.forget_from(first_new_id)
        forwards.known_below = int(head[page_arrays.NEXT_ENTRY_ID])
        return holders

    def remove(self, entry_ids: Ints, points: Any, weights: Any = None) -> Ints:
        """Subtract rows from the entries that hold them.

        Returns the entries that have lost too many digits, for the caller to `replace`.
        """
        rows = checked_batch(points, weights, self.settings.n_features).cells(slice(None))
        if len(entry_ids) != len(rows):
            raise InvalidValueError(f"{len(rows)} rows cannot take {len(entry_ids)} entry ids")
        ids, groups = np.unique(np.asarray(entry_ids, np.int64), return_inverse=True)
        taken = summed(rows, groups, len(ids))
        is_inexact = np.zeros(len(ids), bool)

        def subtract(cells: Floats, places: Ints) -> Floats:
            cells = subtracted(cells, taken[places])
            is_inexact[places] = (cells[:, ERROR] > _TOLERATED_ERROR) & (cells[:, ROWS] > 0)
            return cells

        self.state.edit(ids, subtract)
        return ids[is_inexact]

    def replace(self, entry_ids: Ints, features: Features) -> None:
        """Give entries the CFs that were computed afresh from their rows."""
        check_features(features, self.settings.n_features)
        order = np.argsort(entry_ids)
        fresh = cells_of_features(features[order])

        def overwrite(cells: Floats, places: Ints) -> Floats:
            result = fresh[places]
            result[:, [ROWS, ID]] = cells[:, [ROWS, ID]]
            return result

        self.state.edit(np.asarray(entry_ids, np.int64)[order], overwrite)

    def forget_values(
        self, points: Any, weights: Any = None, approximate: Sequence[int] = ()
    ) -> None:
        """Take out rows whose entries are unknown. The totals are exact, the entries are not."""
        state = self.state
        rows = checked_batch(points, weights, self.settings.n_features).cells(slice(None))
        if not len(rows):
            return
        if not state.n_entries:
            raise InvalidValueError("the tree is empty, so there is nothing to forget")
        entries = np.concatenate(list(state.chunks()))
        by_id = np.argsort(entries[:, ID])
        ids = entries[by_id, ID].astype(np.int64)
        absorbs_nothing = state.rule._replace(threshold_squared=-1.0)
        closest = -insert_cells(state.pages, absorbs_nothing, rows, most_entries=0)
        places, is_found = positions_in(ids, closest)
        guesses = np.where(is_found, by_id[places], -1)
        pool_of, left = remainders(entries, state.rule, rows, guesses, approximate)
        entries, results = entries[by_id], left[pool_of[by_id]]
        heirs = results[:, ID].astype(np.int64)
        is_pooled = (heirs != ids) & (results[:, ROWS] > 0)
        state.forwards.record(ids[is_pooled], heirs[is_pooled])
        results[is_pooled, ROWS] = 0
        results[:, ID] = ids
        results[:, CHANGED] = entries[:, CHANGED]
        changed = np.flatnonzero((results != entries).any(axis=1))
        state.edit(ids[changed], lambda cells, places: results[changed[places]])

    def age(self, factor: float) -> None:
        """Multiply every weight. Entries that this would make vanishingly light go."""
        if not 0 <= factor <= 1:
            raise InvalidValueError(f"an ageing factor must be from 0 to 1, not {factor}")
        if factor == 1:
            return
        self.drop_lighter_than(_NEGLIGIBLE_WEIGHT, factor)
        self._scale_weights(factor)

    def drop_lighter_than(self, least: float, factor: float = 1.0) -> None:
        """Delete the entries whose weight, times the factor, is below this."""
        faint = [c[c[:, WEIGHT] * factor < least, ID] for c in self.state.chunks()]
        self.state.edit(np.sort(np.concatenate(faint)).astype(np.int64), deleted)

    def _scale_weights(self, factor: float) -> None:
        scale_pages(self.state.pages, factor)
        scale_weights(self.state.aside, factor)

    def retry_outliers(self) -> int:
        """Returns how many set-aside entries the leaves absorbed."""
        return self.state.retry_aside()

    def condense(self, max_entries: int | None = None, rescale: bool = False) -> None:
        """Rebuild to at most so many entries, or else merge all that the threshold allows."""
        if max_entries is not None:
            max_entries = checked_count("max_entries", max_entries, 1)
        if rescale and self.settings.scale == "standard" and self.n_entries:
            self.scale_frozen = False
            self._measure_anew(self._derived_metric(self.state.total()))
        self.state.condense(max_entries)

    @contextmanager
    def starting_again(self) -> Iterator[None]:
        """Empty it, for the same rows to go in again. They have the scale that it has found."""
        self.drop_lighter_than(math.inf)
        self.state.measure_by(self.metric, self.settings.threshold)
        was_frozen, self.scale_frozen = self.scale_frozen, True
        yield
        self.scale_frozen = was_frozen

    def successor(self, settings: TreeSettings) -> "CFTree":
        """An empty tree in memory, which gives none of this one's entry ids again."""
        tree = CFTree(settings)
        place = page_arrays.NEXT_ENTRY_ID
        tree.state.pages.head[place] = self.state.pages.head[place]
        return tree

    def refill(self, cells: Floats, threshold: float, scatter: float) -> None:
        """Give an empty tree another's entries, ids and all, in other coordinates.

        They keep their threshold if their scatter, which was this, is about the same.
        """
        if not len(cells):
            return
        state = self.state
        state.aside = cells[np.argsort(cells[:, ID])]
        metric = self._derived_metric(state.total()) if self._follows_data else self.metric
        now = features_of(cells).ssd.sum(axis=0) @ metric
        is_far = scaling.has_drifted(np.array(now), np.array(scatter))
        state.measure_by(metric, self.settings.threshold if is_far else threshold)
        state.condense(len(cells))

    def sample(self) -> Floats:
        """Cells that stand for all the entries."""
        step = scaling.sample_step(self.n_entries, self.settings.n_features, _MOST_SAMPLED)
        parts = [scale_weights(cells[::step].copy(), step) for cells in self.state.chunks()]
        return np.concatenate(parts)

    @property
    def _follows_data(self) -> bool:
        return self.settings.scale == "standard" and not self.scale_frozen

    def _follow(self, total: Floats, count: int, cells_at: Callable[[slice], Floats]) -> None:
        """Before a batch goes in, so that no rows merge for want of a column's scale.

        The variances tell cheaply when to look. A far value can mask them, so doubling does too.
        """
        everything = total_of(np.concatenate([self.state.top_cells(), total]))
        variance = scaling.column_variance(features_of(everything))
        rows, basis = int(everything[0, ROWS]), self.scale_basis
        has_doubled = rows.bit_length() > (rows - int(total[0, ROWS])).bit_length()
        if not (basis is None or has_doubled or scaling.has_drifted(variance, basis)):
            return
        step = scaling.sample_step(count, self.settings.n_features)
        arriving = scale_weights(cells_at(slice(None, None, step)).copy(), step)
        metric = self._derived_metric(everything, arriving)
        if not self.n_entries:
            self._measure_anew(metric)
        elif scaling.has_drifted(metric, self.metric):
            self._measure_anew(metric)
            self.state.condense(self.n_entries)

    def _derived_metric(self, total: Floats, *arriving: Floats) -> Floats:
        self.scale_basis = scaling.column_variance(features_of(total))
        sample = features_of(np.concatenate([self.sample(), *arriving]))
        return scaling.metric_of(self.settings, sample, features_of(total))

    def _measure_anew(self, metric: Floats) -> None:
        """The threshold was in the old units, so the budget finds it again."""
        is_far = scaling.has_drifted(metric, self.metric)
        self.state.measure_by(metric, self.settings.threshold if is_far else self.threshold)
