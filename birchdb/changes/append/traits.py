"""What a source says as a whole, for when it has no record in common with another.

A stamp is a column with one value, which may say what day all the rows are of. Where the ids
count from 1, the ranks of the first rows in each column outlast most changes to their values.
Fewer than ten rows have too few orders for that to tell, but a correction seldom touches every
column, so the hashes of their cells are kept as well.
"""

import base64
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from birchdb.arrays import Flags, Floats
from birchdb.changes.append.evidence import IMPLAUSIBLE, LAGS, chance_of_column
from birchdb.changes.digests import Hashes, LowBits, hashes_of, mixed, unmixed
from birchdb.sources import times
from birchdb.sources.interface import Selection, Source

Times = dict[str, list[float | None]]  # Each read with the day first, and with the month first.
Forms = dict[str, str]  # How each column writes its times. Empty for ISO, which is hashed by value.
Ranks = dict[str, str]  # By column, a byte for each id: its row's rank, or 0 without a row.
Cells = dict[str, str]  # By column of fine measurements, four bytes for each row, or 0 without one.

OTHER_ZONE = 23 * 3600  # Less than a day between two times may be only that.
_CENTURIES = 0, 36_524 * 86_400, 36_525 * 86_400  # A year of two digits may be read in another.
_MOST_SKIPPED = 10_000
RANKED_ROWS = 255
RANKED_COLUMNS = 16
_HASHED_ROWS = 9
_FINE = 1e-3  # Coarser values are settings and counts, which stay the same from day to day.
_FIRST_IDS = LowBits(mixed(np.arange(RANKED_ROWS + 1, dtype=np.uint64)))


def first_times(source: Source, names: list[str]) -> tuple[Times, Forms]:
    """Those in the first row, however a spreadsheet may have written them."""

    def seconds(text: str, order: str) -> float | None:
        with suppress(ValueError):
            return times.seconds_in(text, order)
        return None

    wanted = Selection(keys=tuple(names), is_sample=True)
    columns = next(source.batches(wanted)).keys if names else []
    texts = {name: str(column[0]).strip() for name, column in zip(names, columns, strict=True)}
    found = {name: [seconds(texts[name], order) for order in ("dmy", "mdy")] for name in texts}
    found = {name: both for name, both in found.items() if any(both)}
    return found, {name: _form(texts[name]) for name in found}


def _form(time: str) -> str:
    is_iso = re.match(r"\d{4}-\d\d-\d\d", time) and not time.lower().endswith("m")
    return "" if is_iso else re.sub(r"\w+", "0", time)


def are_near(ours: list[float | None], theirs: list[float | None], seconds: float) -> bool:
    gaps = (abs(one - other) for one in ours for other in theirs if one and other)
    return any(abs(gap - shift) < seconds for gap in gaps for shift in _CENTURIES)


def differing(ours: dict[str, Any], theirs: dict[str, Any], *, have_same_start: bool) -> set[str]:
    """The stamps that differ. Where the first rows' values agree, so may other columns of times."""

    def is_near(name: str, seconds: float) -> bool:
        pairs = zip(ours["times"][name], theirs["times"][name], strict=True)
        return any(are_near([one], [other], seconds) for one, other in pairs)

    stamps, timed = (ours[each].keys() & theirs[each].keys() for each in ("stamps", "times"))
    found = {name for name in stamps - timed if ours["stamps"][name] != theirs["stamps"][name]}
    found |= {name for name in stamps & timed if not is_near(name, 60)}
    return found | {name for name in timed if have_same_start and not is_near(name, OTHER_ZONE)}


@dataclass
class FirstRows:
    """Those with the ids from 1 on, wherever they stand in a source."""

    rows: dict[int, list[Any]] = field(default_factory=dict)
    has_zero: bool = False

    def take(self, ids: Hashes, values: Floats, others: Hashes) -> None:
        rows = np.flatnonzero(_FIRST_IDS.passes(ids))
        numbers = unmixed(ids[rows])  # A whole number's hash is that number, mixed.
        self.has_zero |= not numbers.all()
        is_first = (numbers > 0) & (numbers <= RANKED_ROWS)
        for row, number in zip(rows[is_first].tolist(), numbers[is_first].tolist(), strict=True):
            self.rows[number - 1] = [values[row].copy(), others[row].copy()]

    def count_from_one(self, n_rows: int) -> bool:
        """Or from 0. Some rows may have been dropped since they were numbered."""
        count = self.has_zero + sum(place < 2 * n_rows for place in self.rows)
        return 2 * count > min(n_rows, RANKED_ROWS)

    def ranks(self, features: dict[str, int], others: dict[str, int]) -> Ranks:
        """Of the columns at these positions."""
        return {
            name: ranks_of(np.array([row[side][at] for row in self.rows.values()]), [*self.rows])
            for side, columns in enumerate([features, others] if self.rows else [])
            for name, at in columns.items()
        }

    def cells(self, features: dict[str, int]) -> tuple[Cells, dict[str, float]]:
        """With each column's chance of two equal ones. A sorted column is one more position."""
        cells, chances, every = {}, {}, sorted(self.rows)
        places = [place for place in every if place < _HASHED_ROWS]
        for name, at in features.items() if places else ():
            column = np.array([self.rows[place][0][at] for place in every], np.float64)
            is_sorted = len(column) > 2 and len({*np.sign(np.diff(column)).tolist()} - {0}) < 2
            if not is_sorted and (chance := chance_of_column(column)) < _FINE:
                hashes = np.zeros(places[-1] + 1, "<u4")
                hashes[places] = cell_hashes(column[: len(places)])
                cells[name], chances[name] = packed(hashes), chance
        return cells, chances


def cell_hashes(column: Floats) -> Any:
    """Of float32's digits, which last through any format. A missing value has 0."""
    with np.errstate(over="ignore"):
        rounded = column.astype(np.float32).astype(np.float64)
    return (hashes_of([rounded]) * np.isfinite(rounded)).astype("<u4")


def packed(array: Any) -> str:
    return base64.b64encode(array.tobytes()).decode()


def unpacked(text: str, dtype: str = "u1") -> Any:
    return np.frombuffer(base64.b64decode(text), dtype)


def with_skipped(skipped: str, more: Any) -> str:
    """Short hashes of the values of a source's newest rows that were left out for a missing one."""
    return packed(np.append(unpacked(skipped, "<u4"), more.astype("<u4"))[-_MOST_SKIPPED:])


def were_skipped(traits: dict[str, Any] | None, values: Hashes) -> Flags:
    return np.isin(values.astype("<u4"), unpacked((traits or {}).get("skipped", ""), "<u4"))


def has_equal_column(ours: Cells, chances: dict[str, float], theirs: Cells) -> bool:
    """Whether one has the same value at each number that both sides have, beyond chance."""
    for name in ours.keys() & theirs.keys():
        one, other = unpacked(ours[name], "<u4"), unpacked(theirs[name], "<u4")
        one, other = one[: len(other)], other[: len(one)]
        both = np.minimum(one, other) > 0
        chance = max(chances[name], 2.0**-24) ** int(both.sum())
        if (one == other)[both].all() and chance * len(ours) < IMPLAUSIBLE:
            return True
    return False


def shares_few_numbers(ours: Ranks, theirs: Ranks) -> bool:
    """Whether the two have some of the first ids in common, but each has mostly its own."""
    one, other = (
        {*np.flatnonzero(unpacked(next(iter(each.values()), ""))).tolist()}
        for each in (ours, theirs)
    )
    return 0 < 2 * len(one & other) < min(len(one), len(other))


def ranks_of(cells: Any, places: Sequence[int]) -> str:
    ranks = np.zeros(max(places) + 1, np.uint8)
    ranks[places] = np.searchsorted(np.sort(cells), cells) + 1
    return packed(ranks)


def is_in_step(ours: Ranks, theirs: Ranks, n_rows: int = RANKED_ROWS) -> bool:
    """Whether some column goes with the ids alike on both sides, beyond chance.

    Sorted or periodic values agree just as well out of step, so that is the measure of chance.
    """
    names = ours.keys() & theirs.keys()
    for name in names:
        one, other = unpacked(ours[name]), unpacked(theirs[name])
        one, other = one[: min(len(other), n_rows)], other[: min(len(one), n_rows)]
        both = np.minimum(one, other) > 0
        pair = one[both].astype(float), other[both].astype(float)
        needed = math.log(len(names) / IMPLAUSIBLE)
        if both.sum() > 2 and (_correlate(*pair, needed) or _rise_alike(*pair, needed)):
            return True
    return False


def _correlate(one: Floats, other: Floats, needed: float) -> bool:
    """For few rows or loose agreement, where the values have no pattern of their own."""
    one, other, count = one - one.mean(), other - other.mean(), len(one)
    if (product := one @ other) <= 0:
        return False
    explained = product**2 / (one @ one) / (other @ other)
    if -(count - 2) / 2 * math.log(max(1 - explained, 1e-9)) < needed:
        return False
    # Values with many ties have few orders, so they agree more easily.
    ties = (np.unique(each, return_counts=True)[1] for each in (one, other))
    orders = math.lgamma(count + 1) - max(sum(map(math.lgamma, each + 1)) for each in ties)
    out_of_step = np.delete(np.correlate(one, other, "full"), count - 1).max()
    return bool(explained * orders > needed and out_of_step < 0.6 * product)


def _rise_alike(one: Floats, other: Floats, needed: float) -> bool:
    """From one id to the next, which a trend does not disturb. By Chernoff's bound."""
    ours, theirs, count = one[1:] > one[:-1], other[1:] > other[:-1], len(one) - 1

    def agreement(lag: int) -> float:
        return np.count_nonzero(ours[: count - lag] == theirs[lag:]) / (count - lag)

    def is_beyond(chance: float) -> bool:
        pairs = (share, chance), (1 - share, 1 - chance)
        return share > chance and count * sum(p * math.log(p / q) for p, q in pairs if p) > needed

    share, lags = agreement(0), range(1, min(count // 8, LAGS) + 1)
    return is_beyond(0.5) and is_beyond(max([0.5, *map(agreement, lags)]))
