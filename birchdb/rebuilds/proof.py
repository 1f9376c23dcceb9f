"""Showing that the sources hold just the tree's rows, so that none is lost or comes back.

The tree, with whatever is new in the sources, must add up to what the sources alone give with its
columns. That one test covers every way in which a row can have come or gone.
"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from birchdb.arrays import Floats
from birchdb.errors import InvalidValueError, SourceError
from birchdb.figures import format_figure
from birchdb.handle.open_tree import Access, OpenTree
from birchdb.rebuilds.origins import Origin
from birchdb.rebuilds.scratch import blank_like, copy_of, feed, give_layout
from birchdb.rebuilds.wish import unfitted
from birchdb.sources.columns import listing
from birchdb.store import marks
from birchdb.store.records import RecordStore
from birchdb.summaries.kinds import summary_of

_ROUNDING = 1e-9
_FADED = 1e-6  # Entries keep a trace of rows that are too old to be taken in again.
_SINGLE_PRECISION = 2e-7  # Another format may hold the same rows as float32.
_FEW_ENTRIES = 64

_log = logging.getLogger("birchdb")


class Totals(NamedTuple):
    n: float
    n_rows: int  # Those that it tells apart, whether or not they have any weight.
    moments: Floats  # Each number's mean, and its deviation.
    slack: float = _ROUNDING

    @classmethod
    def of(cls, tree: OpenTree) -> "Totals":
        with tree.reading() as access:
            layout, n, n_rows = access.record.shape, access.size().n, _n_rows(access)
            if not (layout.is_numeric and n):
                return cls(n, n_rows, np.empty((2, 0)))
            moments = summary_of(access).moments()
        figures = np.array([moments["mean"], moments["spread"]])[:, layout.number_places]
        return cls(n, n_rows, figures, _FADED if layout.time and tree.record.aged_at else _ROUNDING)

    def agree(self, other: "Totals") -> bool:
        if abs(self.n - other.n) > self.slack * self.n:
            return False
        blur = max(_SINGLE_PRECISION, self.slack) * np.abs(self.moments).sum(axis=0)
        return bool((np.abs(self.moments - other.moments) <= blur).all())


@dataclass
class Proof:
    tree: OpenTree
    origins: Sequence[Origin]
    gone: Sequence[str]

    def require(self, new: OpenTree, *, is_read_alike: bool) -> None:
        """`new` is made from these sources, and may have read them just as the tree does."""
        before = held = Totals.of(self.tree)
        found = None
        try:
            found = Totals.of(new) if is_read_alike else self._afresh()
            if found.agree(held):
                self._require_distinct(new, found)
                return
            if found.agree(held := self._caught_up()):
                self._require_distinct(new, found)
                _log.info(
                    f"the sources' changes since the last ingest take the tree from "
                    f"{format_figure(before.n)} rows to {format_figure(held.n)}"
                )
                return
            fault = "the sources have other values than those that were counted"
            if abs(found.n - held.n) > _ROUNDING * held.n:
                fault = (
                    f"the sources have {format_figure(found.n)} rows, where the tree would have "
                    f"{format_figure(held.n)} after an ingest"
                )
        except SourceError as error:
            fault = f"the sources cannot be compared with it ({_first_sentence(error)})"
            with suppress(SourceError):
                held = self._caught_up(as_counted=True)
        if self._causes() or not self._gains_a_key(new):
            raise self.refusal(fault)
        if found and found.n_rows >= held.n_rows:  # The sources are not what lacks rows.
            self._require_distinct(new, held)
        n_new = Totals.of(new).n
        if (lost := max(before.n, held.n) - n_new) > _ROUNDING * held.n:
            raise self.refusal(f"the sources lack {format_figure(lost)} of its rows")
        # Following rows that have changed is what the key is asked for.
        _log.warning(
            f"the sources have changed since they were counted; the tree now has their "
            f"{format_figure(n_new)} rows as they stand"
        )

    def _require_distinct(self, new: OpenTree, rows: Totals) -> None:
        """A file's rows replace those of earlier files that have their keys."""
        if (key := new_key(self.tree, new)) and (lost := rows.n_rows - Totals.of(new).n_rows) > 0:
            raise InvalidValueError(
                f"tree {self.tree.record.name!r} was not rebuilt, since the key {key} repeats "
                f"across its sources, and {lost:,} rows that it counts as distinct would be lost. "
                f"Add a column that tells them apart, as in --key COLUMN,{key}, or do without "
                "this key; if they are the same rows, pass --sources-only to keep the last of each"
            )

    def refusal(self, fault: str) -> InvalidValueError:
        causes = "".join(f"; {cause}" for cause in self._causes())
        return InvalidValueError(
            f"tree {self.tree.record.name!r} was not rebuilt, since {fault}{causes}. Give a SOURCE "
            "that has just its rows, or pass --sources-only to take the sources as they are and "
            "drop any other rows"
        )

    def no_sources(self) -> InvalidValueError:
        causes = " and ".join(self._causes()) or "it has no stored source"
        return InvalidValueError(
            f"tree {self.tree.record.name!r} cannot read its rows again, since {causes}. Give them "
            "as SOURCE; or, for fewer entries or a fresh scale, use condense"
        )

    def _afresh(self) -> Totals:
        record = self.tree.record
        assert record.settings
        with ExitStack() as cleanup:
            replay = blank_like(self.tree, cleanup, {})
            settings = replace(record.settings, max_entries=_FEW_ENTRIES)
            give_layout(replay, record.shape, unfitted(record.shape, settings))
            for origin in self.origins:
                options = replace(origin.options, max_missing=1)
                try:
                    feed(replay, origin, options)
                except SourceError:  # It may have been counted that way. The totals will tell.
                    feed(replay, origin, replace(options, as_new=True))
            return Totals.of(replay)

    def _caught_up(self, *, as_counted: bool | None = None) -> Totals:
        with ExitStack() as cleanup:
            copy = copy_of(self.tree, cleanup)
            # A keyed tree keeps no account of what each earlier source gave, and needs none.
            for origin in self.origins[-1:] if copy.record.shape.tracks_rows else self.origins:
                feed(copy, origin, replace(origin.options, max_missing=1, as_counted=as_counted))
            return Totals.of(copy)

    def _gains_a_key(self, new: OpenTree) -> bool:
        return new.record.shape.tracks_rows and not self.tree.record.shape.tracks_rows

    def _causes(self) -> list[str]:
        """What is known of rows that the sources cannot give."""
        with self.tree.reading() as access:
            record, n = access.record, access.size().n
            sources = RecordStore(access.tx, access.tree_id).sources()
            has_unrecorded = not (record.shape.tracks_rows or record.shape.weight) and (
                n > _n_rows(access) + 0.5
            )
        forgotten = sum(source.n_forgotten for source in sources)
        causes = {
            f"{listing(self.gone, 3)} cannot be found": self.gone,
            f"{forgotten:,} rows were forgotten": forgotten,
            "some of its rows were inserted from Python": has_unrecorded,
            "it has merged other trees": record.merged,
            "its weights have aged": record.aged_at is not None and not record.shape.time,
        }
        return [cause for cause, holds in causes.items() if holds]


def new_key(tree: OpenTree, new: OpenTree) -> str | None:
    """The key by which the new tree keeps its rows, unless the old one did so too."""
    was, now = (
        ",".join(key.name for key in layout.keys if layout.tracks_rows)
        for layout in (tree.record.shape, new.record.shape)
    )
    return now if now and now != was else None


def _n_rows(access: Access) -> int:
    if access.record.shape.tracks_rows:
        return access.rows.count()
    sources = RecordStore(access.tx, access.tree_id).sources()
    followed = marks.all_marks(access.tx, access.tree_id)
    return sum(each.n_kept for each in sources) + sum(each.rows_done for each in followed)


def _first_sentence(error: Exception) -> str:
    """The rest is advice for an ingest."""
    return str(error).partition(". ")[0]
