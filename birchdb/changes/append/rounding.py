"""A copy with fewer or more decimals has no record of its source, unless both are rounded alike.

A source keeps the hashes of a few rows, its probes, at each number of decimals. Some lie far out,
where rounding leaves rows apart, and some at its ends, where the next export overlaps it. A part
with other decimals is rounded to each that both have and searched for them, in any order.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from birchdb.arrays import Flags, Floats, Ints
from birchdb.changes.append import evidence
from birchdb.changes.append.index import distinct
from birchdb.changes.append.traits import packed, unpacked
from birchdb.changes.digests import Hashes, are_among, hashes_of, mixed
from birchdb.sources.interface import Batch

# Some columns' mean `levels` with their errors, the `probes` at each level, and the `share` of the
# rows that the outer ones are.
Digits = dict[str, Any]

_FACTORS = 10.0 ** np.arange(-2, 7)  # Of each level, from hundreds to millionths.
N_LEVELS = len(_FACTORS)
_OTHER_LEVEL = 0.4
_OUTER_ROWS = 48
END_ROWS = 2
_SAMPLE_ROWS = 2000
_COUNTED_ROWS = 200
_UNLIKELY = 1e-3  # It is tried only when the decimals change.


def sample_of(values: Floats, features: dict[str, int]) -> Floats:
    """Of the columns at these positions."""
    return _filled(_spread(values, _SAMPLE_ROWS)[:, [*features.values()]])


def digits_of(rows: Floats, ends: Floats, names: Iterable[str]) -> Digits:
    """From a sample of a source's rows, and its first and last ones."""
    ordered = np.sort(_spread(rows, _COUNTED_ROWS), axis=0)
    levels, is_first = _levels(ordered), ordered != np.roll(ordered, 1, axis=0)
    is_first[0] = True
    means = np.average(levels, axis=0, weights=is_first)  # Each value once, since zeros are common.
    variances = np.average((levels - means) ** 2, axis=0, weights=is_first)
    errors = np.sqrt((variances + 0.25) / is_first.sum(axis=0))
    factors, outer = _FACTORS[: levels.max() + 1, None, None], _outermost(rows)[:_OUTER_ROWS]
    probes = np.concatenate([np.resize(ends, (2 * END_ROWS, rows.shape[1])), rows[outer]])
    hashes = _short_hashes(_rounded(probes, factors).reshape(-1, rows.shape[1]))
    return {
        "levels": dict(zip(names, np.array([means, errors]).T.round(2).tolist(), strict=True)),
        "probes": [packed(each) for each in hashes.reshape(len(factors), -1)],
        "share": len(outer) / len(rows),
    }


def n_common_levels(ours: Digits, theirs: Digits) -> int:
    """Those that both have in a column that they write otherwise, if there is one."""
    one, other = (each.get("levels", {}) for each in (ours, theirs))
    pairs = [(one[name], other[name]) for name in one] if one.keys() == other.keys() else []
    coarser = [
        min(mean, other_mean)
        for (mean, error), (other_mean, other_error) in pairs
        if abs(mean - other_mean) > max(_OTHER_LEVEL, 3 * math.hypot(error, other_error))
    ]
    return min(math.ceil(max(coarser, default=-1)) + 1, N_LEVELS)


def probes_of(digits: Digits, levels: slice = slice(None)) -> Hashes:
    """As words for the index."""
    hashes = [unpacked(each, "<u4") for each in digits.get("probes", [])[levels]]
    return mixed(np.concatenate([np.empty(0, np.uint64), *hashes]))


class Rounded(NamedTuple):
    words: Hashes
    depths: Floats  # The share of the rows that lie further out.
    chance: float  # That two are equal, going by the columns.

    @classmethod
    def joined(cls, pieces: Iterable[Self]) -> Self:
        words, depths, chances = zip(*pieces, strict=True)
        return cls(np.concatenate(words), np.concatenate(depths), max(chances))

    def has_probes(self, rows: Flags, theirs: Digits, level: int, tries: int) -> bool:
        """Whether these rows have more of them than they have of each other, as far out."""
        words, is_outer = self.words[rows], self.depths[rows] < theirs["share"]
        _, kinds, counts = np.unique(words, return_inverse=True, return_counts=True)
        do_repeat = counts[kinds] > 1
        probes = probes_of(theirs, slice(level, level + 1))
        are_found = are_among(distinct(probes[2 * END_ROWS :]), words)
        odds = [_chance_of_lead(are_found, each) for each in (do_repeat, do_repeat[is_outer])]
        if not do_repeat.any():  # Then even one row may tell.
            are_found, chance = are_among(distinct(probes), words), min(self.chance * len(words), 1)
            odds.append(evidence.chance_of_at_least(int(are_found.sum()), len(are_found), chance))
        return min(odds) * tries < _UNLIKELY


def _chance_of_lead(one: Flags, other: Flags) -> float:
    """That the first has so many of the set flags, by Fisher's exact test."""
    n_set, size, total = int(one.sum() + other.sum()), len(one), len(one) + len(other)
    counts = range(int(one.sum()), size + 1)
    ways = sum(math.comb(n_set, k) * math.comb(total - n_set, size - k) for k in counts)
    return ways / math.comb(total, size)


def rounded(positions: list[int], level: int, batches: Iterable[Batch]) -> Iterator[Rounded]:
    for batch in batches:
        rows = _filled(batch.values[:, positions])
        steps, depths = _rounded(rows, _FACTORS[level]), np.empty(len(rows))
        depths[_outermost(rows)] = np.arange(len(rows)) / len(rows)
        chances = evidence.chances_of(Batch(steps))
        yield Rounded(words_of(rows, level), depths, max(chances.values, chances.twins))


def words_of(rows: Floats, level: int) -> Hashes:
    return mixed(_short_hashes(_rounded(_filled(rows), _FACTORS[level])).astype(np.uint64))


def _filled(rows: Floats) -> Floats:
    return np.nan_to_num(rows.astype(np.float64))


def _spread(rows: Floats, count: int) -> Floats:
    return rows[:: len(rows) // count + 1]


def _outermost(rows: Floats) -> Ints:
    with np.errstate(all="ignore"):
        squares = (rows - rows.mean(axis=0)) ** 2
        return np.argsort(-np.nansum(squares / squares.mean(axis=0), axis=1))


def _levels(values: Floats) -> Ints:
    """To float32's digits, which last through any format."""
    with np.errstate(all="ignore"):
        steps = values * _FACTORS[:, None, None]
        return np.asarray((np.abs(steps - np.round(steps)) > 1e-7 * np.abs(steps)).sum(axis=0))


def _rounded(values: Floats, factors: Any) -> Floats:
    """In steps of the last decimal."""
    with np.errstate(over="ignore"):
        return np.asarray(np.round(values * factors))


def _short_hashes(steps: Floats) -> Any:
    return hashes_of([steps]).astype("<u4")
