"""Which of the records that two sides have in common are the same rows.

1. Where chance would bring no equal record, all of them are.
2. Else a stretch in the same order says which, since an export that rolls on keeps its order.
3. Else all are, if there are far more than chance brings; or none, if it brings about as many.
4. Anything else is in doubt.

Where the records repeat, their own repeats are the measure of chance. Where they do not, it is
estimated from the columns.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from birchdb.arrays import Flags, Ints
from birchdb.changes.append import evidence
from birchdb.changes.append.evidence import LAGS, NO_PAIRS, Pairs, Records, Recurrence, Twos
from birchdb.changes.append.index import distinct
from birchdb.changes.digests import Hashes

_RUN_BY_CHANCE = 1e-4  # A stretch can lie only at the seam, so it has few tries.
_FEW = 10
_RARE = 1e-3  # For what a nightly job may meet, and is then wrong or refused about.


@dataclass
class Overlap:
    theirs: Hashes
    ours: Records
    is_new: Flags  # Those of ours that no other source has claimed.
    chance: float  # That two records are equal, if their columns are independent,
    twins: float  # and as the nearest rows have it.
    has_times: bool
    tries: int
    recurrence: Recurrence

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
        return (
            bool(len(self._rows))
            and evidence.is_far_above(self._twos.across, self._expected, self.tries)
            and (self._are_distinct or self._twos.chance_of_so_many * self.tries < 0.01)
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
            return None if self._may_echo or self._beside_run.is_beyond_chance else self.run
        if self._twos.within < 2 and self.seldom_repeat:  # One repeat gives no rate.
            strays = self._expected / self._n_pairs * self.n_gone * self.n_new
        are_few = strays < (0.5 if self._are_distinct else 0.02)
        return self.pairs if self.is_beyond_chance and self._are_many and are_few else None

    @property
    def is_suspect(self) -> bool:
        """Whether some are likely to be the same rows, though it is not settled which."""
        is_long_twin = not (self.n_gone or self.n_new) and len(self.theirs) >= evidence.LONG
        return bool(len(self._rows)) and (
            self.is_beyond_chance
            or is_long_twin
            or bool(len(self.run[0]))
            or not self._fit_chance
            or evidence.agrees_in_place(self.theirs, self.ours.keys, self._chance, self.tries)
        )

    def likeliest(self, *, are_few_new: bool) -> Pairs:
        """Where there is to be no refusal. A user may have said that the rows in doubt are new."""
        if len(self._rows) and len(self.run[0]) and not self._may_echo:
            return self.run
        are_same = self.is_beyond_chance and (self._are_many or not are_few_new)
        return self.pairs if are_same else NO_PAIRS

    @property
    def most(self) -> Pairs:
        """For a user who says that they are the counted ones."""
        has_run = len(self._rows) and len(self.run[0]) and not self._beside_run.is_beyond_chance
        return self.run if has_run else self.pairs

    @cached_property
    def seldom_repeat(self) -> bool:
        return self._repeats * min(len(self.theirs), len(self.is_new)) < evidence.ODD_REPEATS

    @cached_property
    def run(self) -> Pairs:
        """The rows that agree where one side is slid along the other, but for a few changed."""
        old, new = evidence.common_run(self.theirs, self.ours.keys)
        if not self._is_telling(self.theirs[old]):
            old, new = NO_PAIRS
        if len(old) < len(self.pairs[0]):
            old, new = max((old, new), self._broken_run(), key=lambda pairs: len(pairs[0]))
        return old[self.is_new[new]], new[self.is_new[new]]

    def _is_telling(self, run: Hashes) -> bool:
        if not len(run) or self._echo_rate(run) > evidence.ODD_REPEATS:
            return False
        if evidence.is_telling_run(run, self._chance, self.tries, _RUN_BY_CHANCE):
            return True
        # However common the others are, a rare record would hardly lie just at a seam.
        sides = self.theirs, self.ours.keys
        is_rare = any(all((side == each).sum() == 1 for side in sides) for each in run[:LAGS])
        return is_rare and 2 * self._twos.across * self.tries < _RARE * self._n_pairs

    def _echo_rate(self, run: Hashes) -> float:
        if self._are_distinct or len(run) > LAGS:
            return 0
        return evidence.echo_rate(run, self.theirs, self.ours.keys)

    @property
    def _may_echo(self) -> bool:
        """Whether the run may be rows that were entered twice, and cut apart."""
        return self._echo_rate(self.theirs[self.run[0]]) > _RARE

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
    def _fit_chance(self) -> bool:
        """Whether it would bring about as many equal records as there are."""
        twos, expected = self._twos, self._expected
        if self._are_distinct:
            if self.recurrence and not self._are_many:
                return True
            # Records that have never repeated, unless they are too few to, give no such excuse.
            is_coarse = max(self.chance, self.twins) > _RARE
            return is_coarse and not evidence.is_far_below(twos.across, expected)
        if twos.chance_of_so_many * self.tries < _RUN_BY_CHANCE:
            # A timetable has each record once a day, so there only the columns measure chance.
            is_timetable = self.recurrence == Recurrence.ACROSS and not self._repeats
            return is_timetable and not self.is_beyond_chance
        if not self._are_too_fine:
            return True
        # Then the repeats are copies, and show nothing unless copies go from source to source.
        if self.seldom_repeat:
            return self.recurrence == Recurrence.ACROSS
        sides = self.theirs, self.ours.keys
        do_stay = twos.chance_of_so_few < _RARE or any(map(evidence.do_repeats_adjoin, sides))
        return not do_stay or self._n_kinds < min(_FEW, *map(len, sides))

    @property
    def _are_too_fine(self) -> bool:
        """Whether the columns could never agree so often, even if they go together."""
        return evidence.is_far_above(self._n_kinds, 100 * self._expected, self.tries)

    @property
    def _are_many(self) -> bool:
        return evidence.is_real_share(self._n_kinds, len(self.theirs), len(self.is_new))

    @cached_property
    def _n_kinds(self) -> int:
        return len(distinct(self.ours.keys[self._rows]))

    @cached_property
    def _twos(self) -> Twos:
        return Twos.of(self.theirs, self.ours, self._rows)

    @property
    def _n_pairs(self) -> int:
        return len(self.theirs) * len(self.is_new)

    @property
    def _expected(self) -> float:
        return max(self.chance, self.twins) * self._n_pairs

    @property
    def _beside_run(self) -> "Overlap":
        theirs, ours = np.delete(self.theirs, self.run[0]), np.delete(self.ours.keys, self.run[1])
        is_new = np.delete(self.is_new, self.run[1])
        return replace(self, theirs=theirs, ours=Records(ours), is_new=is_new, chance=self._chance)

    @cached_property
    def _rows(self) -> Ints:
        """Ours that have an equal."""
        rows = self.ours.equal_to(self.theirs)
        return rows[self.is_new[rows]]

    @property
    def _tally(self) -> Ints:
        return np.unique(self.theirs, return_counts=True)[1]

    @cached_property
    def _repeats(self) -> float:
        return max(self.ours.repeat_rate, evidence.repeat_rate(self.theirs))

    @property
    def _are_distinct(self) -> bool:
        """Where rows have times, the odd repeat is one event entered twice, and shows no chance."""
        return self.seldom_repeat if self.has_times else not (self._repeats or self.recurrence)

    @property
    def _chance(self) -> float:
        return self.chance if self._are_distinct else max(self.chance, self._repeats)
