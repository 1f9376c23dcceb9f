"""Which entry went into which."""

import numpy as np

from birchdb.arrays import Ints
from birchdb.tree.pages import positions_in

_NONE = np.zeros(0, np.int64)


class Forwards:
    """Only ids below `known_below` are followed: nobody outside the tree has seen the others."""

    def __init__(self, known_below: int = 0) -> None:
        self.known_below = known_below
        self._old, self._new = _NONE, _NONE
        self._recent: list[tuple[Ints, Ints]] = []

    def record(self, old: Ints, new: Ints) -> None:
        if (is_known := old < self.known_below).any():
            self._recent.append((old[is_known], new[is_known]))

    def flattened(self) -> tuple[Ints, Ints]:
        """Ascending old ids, and where each is now: 0 if it was emptied. The first word counts."""
        if self._recent:
            pairs = [(self._old, self._new), *self._recent]
            old, new = (np.concatenate(side) for side in zip(*pairs, strict=True))
            old, first = np.unique(old, return_index=True)
            new = new[first]
            while True:
                places, has_moved = positions_in(old, new)
                if not has_moved.any():
                    break
                new = np.where(has_moved, new[places], new)
            self._old, self._new, self._recent = old, new, []
        return self._old, self._new

    def resolve(self, ids: Ints) -> Ints:
        old, new = self.flattened()
        if not (len(old) and len(ids)):
            return ids
        if (span := max(old[-1], ids.max()) + 1) <= 4 * len(ids):
            table = np.arange(span)
            table[old] = new
            return table[ids]
        places, has_moved = positions_in(old, ids)
        return np.where(has_moved, new[places], ids)

    def forget_from(self, first_id: int) -> None:
        old, new = self.flattened()
        self._old, self._new = old[old < first_id], new[old < first_id]
