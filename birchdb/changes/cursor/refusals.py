"""What a read of an append-only table must refuse or report: rows that did not stay as counted."""

from typing import Any

import numpy as np

from birchdb.changes.cursor.bands import BandHashes, Found
from birchdb.changes.cursor.reader import Reader, integer_keys
from birchdb.changes.cursor.state import CursorState
from birchdb.changes.cursor.window import Follower
from birchdb.changes.digests import Hashes
from birchdb.changes.keyed.comparison import repeated_key
from birchdb.changes.load import Load
from birchdb.errors import SourceError

_CONVERT = (
    "run once with --mode upsert, which counts the table afresh by its key and keeps the "
    "clusters' ids and your views"
)


class RefilledError(SourceError):
    """The table is not the one that the cursor has followed."""


class Inspection:
    def __init__(
        self, load: Load, reader: Reader, start: CursorState, follower: Follower, hashes: BandHashes
    ) -> None:
        assert follower.bands
        self._load, self._reader, self._start = load, reader, start
        self._follower, self._bands, self._hashes = follower, follower.bands, hashes
        self._name = reader.source.name
        self._places: list[Hashes] = []  # Of the rows taken for new.
        self._lowest_key: int | None = None
        self._n_new = 0

    def watching(self, found: Found) -> Found:
        reader = self._reader
        is_checked = self._start.top is not None and bool(reader.digested.keys)
        for batch, hashes in found:
            self._n_new += len(batch)
            if is_checked and len(batch):
                self._places.append(hashes[:, 0].copy())
                if (keys := integer_keys(batch)) is not None:
                    lowest = int(keys.min())
                    known = self._lowest_key
                    self._lowest_key = lowest if known is None else min(known, lowest)
                if not reader.can_move:
                    self._require_no_twin(batch.keys, hashes[:, 0])
            yield batch, hashes

    def _require_no_twin(self, keys: list[Any], places: Hashes) -> None:
        for row in np.flatnonzero(np.isin(places, self._follower.places_there))[:1]:
            raise repeated_key(self._name, tuple(key[row : row + 1].tolist()[0] for key in keys))

    def verdict(self) -> list[str]:
        """After the last row. Returns the warnings."""
        follower, bands, can_move = self._follower, self._bands, self._reader.can_move
        n_changed, n_again = follower.n_changed + bands.n_changed, self._n_met_again()
        if follower.is_unfamiliar and (
            bands.n_adopted or n_changed + n_again > follower.n_kept + bands.n_kept
        ):
            by_key = _CONVERT if can_move else "load it into a new tree by its key, with no cursor"
            raise RefilledError(
                f"{self._name} has none of the rows last read, and others in their places. Nothing "
                "was changed. If it was emptied and filled again with new rows, pass --as-new; "
                f"if its rows change, {by_key}"
            )
        if can_move and (count := n_again + follower.n_changed):
            raise SourceError(
                f"{count:,} rows of {self._name} have changed since they were counted, and this "
                f"tree only appends. Nothing was changed. To follow changes, {_CONVERT}"
            )
        if can_move and self._may_have_moved() and not self._load.options.as_new:
            raise SourceError(
                f"{self._name} has lost {bands.n_missing:,} counted rows, which may be among those "
                "past the cursor now. Nothing was changed. If they were deleted, pass --as-new "
                f"once; if rows get updated, {_CONVERT}"
            )
        self._load.report.late = bands.n_late
        return self._warnings(n_changed)

    def _n_met_again(self) -> int:
        if not (self._reader.can_move and self._places):
            return 0
        places = np.concatenate(self._places)
        is_known = np.isin(places, self._follower.counted[:, 0])
        is_known |= self._bands.has_any(places, self._lowest_key)
        if self._bands.n_missing and (labelled := self._hashes.labelled_places) is not None:
            is_known |= np.isin(places, labelled)
        return int(is_known.sum())

    def _may_have_moved(self) -> bool:
        """Out of a band that had only a count, with no labels to tell by."""
        if not (self._bands.n_missing and self._places) or self._hashes.labelled_places is not None:
            return False
        top_key = self._follower.top_key_behind
        return self._lowest_key is None or top_key is None or self._lowest_key <= top_key

    def _warnings(self, n_changed: int) -> list[str]:
        reader, name, warnings = self._reader, self._name, []
        if late := self._bands.n_late:
            how = _CONVERT if reader.can_move else "load the table into a new tree"
            warnings.append(
                f"{late:,} rows of {name} arrived far behind the cursor before this tree kept "
                f"its rows' hashes, and cannot be told from counted ones; to count them, {how}"
            )
        if n_changed:
            how = _CONVERT if reader.can_move else "use a new tree with a key and no cursor"
            warnings.append(
                f"{n_changed:,} rows of {name} have changed, and the tree keeps their first "
                f"values; to follow changes, {how}"
            )
        n_holes = self._follower.n_holes + self._bands.n_holes
        if n_holes and self._n_new and not reader.digested.keys and reader.kind != "integer":
            warnings.append(
                f"{n_holes:,} counted rows have left {name}, and stay in the tree; if they were "
                "updated and not deleted, load the table into a new tree with --key"
            )
        return warnings
