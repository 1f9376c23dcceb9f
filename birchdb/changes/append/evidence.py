"""Whether records that two sources share are the same rows, or are equal by chance.

Dice rolls and coarse readings repeat, so an equal record proves nothing there. Agreement counts
only as far as chance would hardly bring it about.
"""

import math
from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np

from birchdb.arrays import Flags, Ints
from birchdb.changes.append.index import distinct, do_repeat
from birchdb.changes.digests import Hashes, hashes_of
from birchdb.sources.interface import Batch

Pairs = tuple[Ints, Ints]  # Positions in the old records, and of their equals in the new ones.

NO_PAIRS: Pairs = np.empty(0, np.int64), np.empty(0, np.int64)
LONG = 100  # Shorter sources of common records often have each just as often.
_SAMPLE_ROWS = 500
_SAMPLE_COLUMNS = 64
_DECIMALS = 10.0 ** np.arange(8)
_UNLIKELY = 0.01  # For a few shared records, which a rolling export brings every night.
IMPLAUSIBLE = 1e-6  # For a whole source to be dismissed.
ODD_REPEATS = 0.03  # Of the rows.
LAGS = 24  # How far out of step two sources are tried, to see what chance does.
_BASE = np.uint64(0x9E3779B97F4A7C15)


class Recurrence(IntEnum):
    """What a tree knows of different rows with equal records. The numbers are stored."""

    NEVER = 0
    WITHIN = 1  # One source has had some.
    ACROSS = 2  # Two have, by the evidence or the user's word.


class Chances(NamedTuple):
    """That two unrelated rows of a source agree."""

    record: float = 0  # If columns are independent,
    values: float = 0  # and likewise in the features alone.
    twins: float = 0  # In their records, going by how near the nearest two rows come.
    all_but_one: float = 0  # In their records, but for any one feature.


def chances_of(batch: Batch) -> Chances:
    rows = batch[:: len(batch) // _SAMPLE_ROWS + 1]
    features = [*rows.values.T[:: rows.values.shape[1] // _SAMPLE_COLUMNS + 1]]
    others = [] if rows.others is None else [*rows.others.T[:_SAMPLE_COLUMNS]]
    each, rest = [*map(chance_of_column, features)], [*map(repeat_rate, others)]
    values, record = math.prod(each), math.prod(each + rest)
    twins = _chance_of_twins(features + others, each + rest) if record else 0
    but_one = sum(math.prod(each[:at] + each[at + 1 :] + rest) for at in range(len(each)))
    return Chances(record, values, twins, but_one * (max(twins / record, 1) if record else 1))


def _chance_of_twins(columns: list[Any], chances: list[float]) -> float:
    """Real columns go together, so only those in which the nearest rows differ are left to luck."""
    count = len(columns[0])
    surprise, floor = np.zeros((count, count), np.float32), 0.0
    for column, chance in zip(columns, chances, strict=True):
        cells = hashes_of([column])
        if do_repeat(cells):
            surprise -= (cells[:, None] != cells) * np.float32(math.log(chance))
        else:
            floor -= math.log(chance)
    np.fill_diagonal(surprise, np.inf)
    least = surprise.min(where=surprise + floor > 0, initial=np.inf)  # Equal rows count elsewhere.
    return math.exp(-floor - least) / max(count * (count - 1) / 2, 1)


def chance_of_column(values: Any) -> float:
    """Few numbers show no repeat, so the points of their grid count as well."""
    if values.dtype == object:
        return repeat_rate(hashes_of([values]))
    finite, grid = values[np.isfinite(values)].astype(np.float64), math.inf
    steps = finite[:20, None] * _DECIMALS
    is_on_grid = (np.abs(steps - np.round(steps)) <= 1e-12 * np.abs(steps)).all(axis=0)
    if len(finite) and is_on_grid.any():
        grid = float(np.ptp(finite) or abs(finite[0])) * _DECIMALS[is_on_grid.argmax()] + 1
    equal, pairs = _equal_pairs(values)
    return float(max(equal / max(pairs, 1), (equal + 1) / (pairs + grid) if len(finite) else 1))


def _equal_pairs(values: Any) -> tuple[float, float]:
    counts = np.unique(values, return_counts=True)[1].astype(np.float64)
    return float(counts @ (counts - 1)) / 2, len(values) * (len(values) - 1) / 2


def repeat_rate(*sources: Hashes) -> float:
    """The share of the pairs within each source that are equal."""
    equal, pairs = map(sum, zip(*map(_equal_pairs, sources), strict=True))
    return float(equal / max(pairs, 1))


def pair_up(old: Hashes, new: Hashes) -> Pairs:
    """Each record serves once: the n-th of its kind on one side meets the n-th on the other."""
    old_order, new_order = np.argsort(old, kind="stable"), np.argsort(new, kind="stable")
    old, new = old[old_order], new[new_order]
    places = np.searchsorted(old, new) + np.arange(len(new)) - np.searchsorted(new, new)
    is_paired = places < np.searchsorted(old, new, "right")
    return old_order[places[is_paired]], new_order[is_paired]


class Records:
    """Those of one side, sorted once for all the sources that they meet."""

    def __init__(self, keys: Hashes) -> None:
        self.keys = keys
        self._order = np.argsort(keys, kind="stable")
        self._sorted = keys[self._order]
        starts = np.flatnonzero(np.append(True, self._sorted[1:] != self._sorted[:-1]))
        counts = np.diff(starts, append=len(keys)).astype(np.float64)
        self.n_doubles = int((counts == 2).sum())
        self.repeat_rate = float(counts @ (counts - 1)) / max(len(keys) * (len(keys) - 1), 1)

    def equal_to(self, others: Hashes) -> Ints:
        others = distinct(others)
        starts, stops = (np.searchsorted(self._sorted, others, side) for side in ("left", "right"))
        lengths = stops - starts
        places = np.repeat(stops - np.cumsum(lengths), lengths) + np.arange(lengths.sum())
        return np.sort(self._order[places])


class Twos(NamedTuple):
    """The records that occur just twice in two sources.

    Chance puts the two within a side as readily as across, so each count is a measure of the other.
    """

    across: int
    within: int
    share: float  # Of all the pairs of rows, those that lie across.

    @classmethod
    def of(cls, old: Hashes, new: Records, rows: Ints) -> Self:
        """`rows` are those of the new side that have an equal."""
        kinds, in_old = np.unique(old, return_counts=True)
        in_new = np.bincount(np.searchsorted(kinds, new.keys[rows]), minlength=len(kinds))
        across = int(((in_old == 1) & (in_new == 1)).sum())
        within = int(((in_old == 2) & (in_new == 0)).sum()) - int((in_new == 2).sum())
        share = 2 * len(old) * len(new.keys) / (len(old) + len(new.keys)) ** 2
        return cls(across, within + new.n_doubles, share)

    @property
    def chance_of_so_many(self) -> float:
        return chance_of_at_least(self.across, self.across + self.within, self.share)

    @property
    def chance_of_so_few(self) -> float:
        return chance_of_at_least(self.within, self.across + self.within, 1 - self.share)


def chance_of_at_least(count: int, tries: int, chance: float) -> float:
    from scipy.special import bdtrc

    return float(bdtrc(count - 1, tries, chance)) if count else 1.0


def is_far_above(count: int, expected: float, tries: int) -> bool:
    return count > expected and _log_tail(count, expected) + math.log(tries) < math.log(_UNLIKELY)


def is_far_below(count: int, expected: float) -> bool:
    return count < expected and _log_tail(count, expected) < math.log(_UNLIKELY)


def _log_tail(count: int, expected: float) -> float:
    """Chernoff's bound on either tail of a Poisson count."""
    return count - expected + count * math.log(max(expected, 1e-300) / max(count, 1))


def do_repeats_adjoin(hashes: Hashes) -> bool:
    """Whether most stand by their equals, as rows that were entered twice do, and not by chance."""
    gaps = _gaps(hashes)
    return bool(len(gaps) and np.median(gaps) < min(LAGS, len(hashes) / LAGS))


def do_recur(hashes: Hashes) -> bool:
    """Whether one comes again too far on to have been entered twice."""
    return bool((_gaps(hashes) > min(LAGS, len(hashes) / LAGS + 1)).any())


def _gaps(hashes: Hashes) -> Ints:
    order = np.argsort(hashes, kind="stable")
    return np.diff(order)[np.diff(hashes[order]) == 0]


def echo_rate(run: Hashes, *sources: Hashes) -> float:
    """How often a source, cut anywhere, would seem to overlap itself by a run of rows as rare."""
    most = max(sum(int((each == record).sum()) for each in sources) for record in run)
    length, echoes, cuts = len(run), 0, 0
    for each in sources:
        _, kinds, counts = np.unique(each, return_inverse=True, return_counts=True)
        agrees = (each[length:] == each[:-length]) & (counts[kinds[length:]] <= 2 * most)
        agreed = np.append(0, np.cumsum(agrees))
        windows = agreed[length:] - agreed[:-length]
        echoes, cuts = echoes + int((windows == length).sum()), cuts + len(windows)
    return echoes / max(cuts, 1)


def is_real_share(count: int, *sizes: int) -> bool:
    """Real columns are not independent, so any two sources may have a few rows alike."""
    return count >= max(min(10, *sizes), min(sizes) / 20)


def is_telling_tally(counts: Ints, tries: int) -> bool:
    """Whether another source would hardly have each of its records just as often."""
    odds = 0.5 * np.log(4 * np.pi * np.sort(counts)[:-1]).sum()
    return bool(odds > math.log(tries / IMPLAUSIBLE))


def is_telling_run(run: Hashes, chance: float, tries: int, odds: float = IMPLAUSIBLE) -> bool:
    """Whether another source would hardly have these records in this order."""
    run = run[: _SAMPLE_ROWS * 100]
    # A reading that stays put says nothing new.
    steps = bool(len(run)) + int((run[1:] != run[:-1]).sum())
    return min(max(chance, repeat_rate(run)), 0.5) ** steps * tries < odds


def agrees_in_place(old: Hashes, new: Hashes, chance: float, tries: int) -> bool:
    """Whether most rows equal those with the same number, by Hoeffding's bound."""
    count = min(len(old), len(new))
    agrees = old[:count] == new[:count]
    lead = agrees.mean() - chance
    is_beyond_chance = 2 * count * lead * abs(lead) > math.log(tries / IMPLAUSIBLE)
    return (
        agrees.mean() > 0.5
        and is_beyond_chance
        and is_telling_run(old[:count][agrees], chance, tries)
    )


def equal_nearby(old: Hashes, new: Hashes) -> int:
    """How many rows equal one that stands a few places before or after theirs."""
    count = min(len(old), len(new))
    return sum(
        int(np.count_nonzero(one[: count - lag] == other[lag:count]))
        for one, other in ((old, new), (new, old))
        for lag in range(1, min(LAGS + 1, count))
    )


def in_their_places(pairs: Pairs, gone: Ints, is_new: Flags) -> Pairs:
    """Places in `gone`, and the new rows that stand just where those were, as corrected rows do."""
    order = np.argsort(pairs[0])
    old, shifts = pairs[0][order], (pairs[0] - pairs[1])[order]
    following = np.searchsorted(old, gone)
    before, after = shifts.take(following - 1, mode="clip"), shifts.take(following, mode="clip")
    rows = gone - before
    places = np.flatnonzero((before == after) & (rows >= 0) & (rows < len(is_new)))
    places = places[is_new[rows[places]]]
    if (shifts == shifts[0]).all():
        return places, rows[places]
    # In a sorted or shuffled export rows come and go everywhere, and a few meet by chance.
    first, last = pairs[1].min(), pairs[1].max()
    places = places[(rows[places] > first) & (rows[places] < last)]
    is_in_order = (np.diff(pairs[1][order]) > 0).all() and len(old) > 10 * len(places)
    places = places if is_in_order and 2 * len(places) > is_new[first:last].sum() else places[:0]
    return places, rows[places]


def common_run(old: Hashes, new: Hashes) -> Pairs:
    """The most rows that agree when one source is slid along the other."""
    powers = np.cumprod(np.full(max(len(old), len(new)), _BASE)) if len(old) else old
    best = NO_PAIRS
    for is_swapped, (first, second) in enumerate([(old, new), (new, old)]):
        ours, theirs = (
            np.append(np.uint64(0), np.cumsum(each * powers[: len(each)]))
            for each in (first, second)
        )
        shifts = np.arange(len(first))
        lengths = np.minimum(len(first) - shifts, len(second))
        agrees = (ours[shifts + lengths] - ours[shifts]) * _BASE == theirs[lengths] * powers[shifts]
        if agrees.any() and (length := lengths[shift := agrees.argmax()]) > len(best[0]):
            rows = np.arange(length)
            if np.array_equal(first[rows + shift], second[rows]):
                best = (rows, rows + shift) if is_swapped else (rows + shift, rows)
    return best
