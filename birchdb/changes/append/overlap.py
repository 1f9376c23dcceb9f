"""Which of the records that two sides have in common are the same rows.

1. Where chance would bring no equal record, all of them are.
2. Else a stretch in the same order says which, since an export that rolls on keeps its order.
3. Else all are, if there are far more than chance brings; or none, if there are not.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from birchdb.arrays import Flags, Ints
from birchdb.changes.append import evidence
from birchdb.changes.append.evidence import NO_PAIRS, Pairs, Records
from birchdb.changes.digests import Hashes

_RUN_BY_CHANCE = 1e-4  # A stretch can lie only at the seam, so it has few tries.


@dataclass
class Overlap:
    theirs: Hashes
    ours: Records
    is_new: Flags  # Those of ours that no other source has claimed.
    chance: float  # That two records are equal, if their columns are independent,
    twins: float  # and as the nearest rows have it.
    has_times: bool
    tries: int

    @cached_property
    def pairs(self) -> Pairs:
        old, new = evidence.pair_up(self.theirs, self.ours.keys[self._rows])
        return old, self._rows[new]

    @property
    def n_gone(self) -> int:
        return len(self.theirs) - len(self.pairs[0])

    @property
    def n_new(self) -> int:
        return int(self.is_new.sum()) - len(self.pairs[0])

    @cached_property
    def is_beyond_chance(self) -> bool:
        ours, chance = self.ours, max(self.chance, self.twins)
        return bool(len(self._rows)) and evidence.is_overlap(
            self.theirs, ours.keys[self._rows], len(ours.keys), ours.n_doubles, chance, self.tries
        )

    @cached_property
    def settled(self) -> Pairs | None:
        """The same rows, where the records leave no doubt that there are some."""
        if not len(self._rows):
            return None
        # So many new rows may happen to equal one that is gone.
        strays = max(self._chance, self.twins) * self.n_gone * self.n_new
        if self.is_beyond_chance and strays < 0.01:
            return self.pairs
        is_equal = not (self.n_gone or self.n_new)
        if is_equal and evidence.is_telling_tally(self._tally, self.tries):
            return self.pairs
        if len(self.run[0]):
            return None if self._beside_run.is_beyond_chance else self.run
        return self.pairs if self.is_beyond_chance and strays < 0.5 else None

    @property
    def is_suspect(self) -> bool:
        """Whether some are likely to be the same rows, though it is not settled which."""
        is_long_twin = not (self.n_gone or self.n_new) and len(self.theirs) >= evidence.LONG
        return bool(len(self._rows)) and (
            self.is_beyond_chance
            or is_long_twin
            or bool(len(self.run[0]))
            or self._may_hide_among_doubles
            or evidence.agrees_in_place(self.theirs, self.ours.keys, self._chance, self.tries)
        )

    @property
    def likeliest(self) -> Pairs:
        """For a user who says that the rows in doubt are new."""
        if len(self._rows) and len(self.run[0]):
            return self.run
        return self.pairs if self.is_beyond_chance else NO_PAIRS

    @cached_property
    def run(self) -> Pairs:
        """The rows that agree where one side is slid along the other, but for a few changed."""
        old, new = evidence.common_run(self.theirs, self.ours.keys)
        if not evidence.is_telling_run(self.theirs[old], self._chance, self.tries, _RUN_BY_CHANCE):
            old, new = NO_PAIRS
        if len(old) < len(self.pairs[0]):
            old, new = max((old, new), self._broken_run(), key=lambda pairs: len(pairs[0]))
        return old[self.is_new[new]], new[self.is_new[new]]

    def _broken_run(self) -> Pairs:
        """Sources that agree in place may be two days' states, so these must be out of step."""
        shifts, votes = np.unique(self.pairs[0] - self.pairs[1], return_counts=True)
        shift = int(shifts[votes.argmax()])
        new = np.arange(max(-shift, 0), min(len(self.is_new), len(self.theirs) - shift))
        old, keys = new + shift, self.ours.keys[new]
        agrees, tries = self.theirs[old] == keys, self.tries * len(self.theirs)
        if not (shift and agrees.mean() > 0.9):
            return NO_PAIRS
        if not evidence.agrees_in_place(self.theirs[old], keys, self._chance, tries):
            return NO_PAIRS
        moved = evidence.pair_up(self.theirs[old[~agrees]], keys[~agrees])
        old, new = (
            np.append(side[agrees], side[~agrees][at])
            for side, at in zip((old, new), moved, strict=True)
        )
        return old, new

    @property
    def _may_hide_among_doubles(self) -> bool:
        """Rows that were entered twice make equal records seem likelier than they are."""
        sides = self.theirs, self.ours.keys
        expected = max(self.chance, self.twins) * len(sides[0]) * len(sides[1])
        count = len(self.pairs[0])
        return (
            evidence.is_real_share(count, *map(len, sides))
            and evidence.is_far_above(count, 100 * expected, self.tries)
            and any(map(evidence.do_repeats_adjoin, sides))
        )

    @property
    def _beside_run(self) -> "Overlap":
        theirs, ours = np.delete(self.theirs, self.run[0]), np.delete(self.ours.keys, self.run[1])
        rest = Records(ours), np.delete(self.is_new, self.run[1])
        return Overlap(theirs, *rest, self._chance, self.twins, self.has_times, self.tries)

    @cached_property
    def _rows(self) -> Ints:
        """Ours that have an equal."""
        rows = self.ours.equal_to(self.theirs)
        return rows[self.is_new[rows]]

    @property
    def _tally(self) -> Ints:
        return np.unique(self.theirs, return_counts=True)[1]

    @cached_property
    def _chance(self) -> float:
        """Where rows have times, the odd repeat is one event entered twice, and shows no chance."""
        repeats = max(self.ours.repeat_rate, evidence.repeat_rate(self.theirs))
        is_odd = repeats * min(len(self.theirs), len(self.is_new)) < evidence.ODD_REPEATS
        return self.chance if is_odd and self.has_times else max(self.chance, repeats)
