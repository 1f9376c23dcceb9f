"""How odd a row is: how far it lies from enough other rows, over what is usual.

It is measured twice. The distance to a good part of the data shows a clump of odd rows, which
would vouch for each other. The distance to the very nearest shows a row between many clusters.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numba import uint64

from birchdb.arrays import Floats
from birchdb.compiled.jit import kernel
from birchdb.compiled.threads import map_ranges
from birchdb.compiled.tiles import Singles
from birchdb.methods.interface import Entries
from birchdb.methods.shared.nearest import kernel_input, nearest
from birchdb.methods.shared.pairwise import as_columns, squared_distances

_WITNESSES = 1024
_WIDE = (0.04, 0.12)  # Of the weight: the neighbours between these two shares count.
_CLOSE = (0.001, 0.005)
_CLOSE_POWER = 0.5
_DECILES_APART = 2.563  # The first and the ninth, in deviations of a normal distribution.
_MOST_STRETCH = 3
_ORDINARY = 0.8
_ROWS_PER_TASK = 256


@dataclass(frozen=True)
class Oddness:
    """Entries drawn by weight stand for the rows. Points are in scaled units."""

    stretch: Floats
    columns: Floats  # The witnesses, stretched.
    spreads: Floats
    usual: Floats  # The median wide and close distance.

    @classmethod
    def among(cls, entries: Entries) -> Self:
        running = np.cumsum(entries.n)
        steps = (np.arange(_WITNESSES) + 0.5) * (running[-1] / _WITNESSES)
        drawn, stretch = entries[np.searchsorted(running, steps)], _stretch(entries)
        assert drawn.column_ssd is not None
        spreads = np.einsum("ij,j", drawn.column_ssd, stretch**2) / drawn.n
        unit = np.sqrt((drawn.mean * stretch).var(axis=0).sum() + spreads.mean()) or 1
        stretch, spreads = stretch / unit, spreads / unit**2
        raw = cls(stretch, as_columns(drawn.mean * stretch), spreads, np.ones(2))
        own = raw._distances(drawn.mean)
        # Where most rows repeat, a tenth of the whole spread is the one scale there is.
        usual = np.median(np.sqrt(own**2 + spreads[:, None]), axis=0)
        return cls(stretch, raw.columns, spreads, np.where(usual > 0, usual, 0.1))

    def scores(self, points: Floats) -> Floats:
        """About 1 for an ordinary row."""
        wide, close = (self._distances(points) / self.usual).T
        return np.maximum(wide, close**_CLOSE_POWER)

    def offsets(self, points: Floats) -> Floats:
        """By how much each coordinate differs from the nearest ordinary rows'."""
        witnesses = self.columns.T
        scores = self.scores(witnesses / self.stretch)
        ordinary = witnesses[scores <= np.quantile(scores, _ORDINARY)]
        stretched, middles = points * self.stretch, np.zeros_like(points)
        # The nearest from each of several parts, since one row alone has quirks of its own.
        parts = [np.ascontiguousarray(ordinary[start::6]) for start in range(6)]
        for part in parts:
            middles += part[nearest(stretched, part)[0]]
        return stretched - middles / len(parts)

    def _distances(self, points: Floats) -> Floats:
        found = np.empty((len(points), 2))

        def work(start: int, stop: int) -> None:
            table = np.empty((stop - start, _WITNESSES), np.float32)
            rows = kernel_input(points[start:stop] * self.stretch, float)
            _measure(rows, self.columns, self.spreads, np.empty(_WITNESSES), table)
            table.sort()
            for place, band in enumerate((_WIDE, _CLOSE)):
                first, last = (round(share * _WITNESSES) for share in band)
                found[start:stop, place] = table[:, first:last].mean(axis=1, dtype=float)

        map_ranges(work, len(points), _ROWS_PER_TASK)
        return found


def _stretch(entries: Entries) -> Floats:
    """Makes each column count by the spread of its middle, which odd rows did not widen."""
    assert entries.column_ssd is not None
    shares, stretch = entries.n / entries.n.sum(), np.ones(entries.mean.shape[1])
    for column, values in enumerate(entries.mean.T):
        inside = entries.column_ssd[:, column] / entries.n
        order = np.argsort(values)
        low, high = np.searchsorted(np.cumsum(shares[order]), [0.1, 0.9])
        middle = order[low : high + 1]
        bulk = ((values[order[high]] - values[order[low]]) / _DECILES_APART) ** 2
        bulk += np.average(inside[middle], weights=shares[middle])
        whole = (shares * ((values - (shares * values).sum()) ** 2 + inside)).sum()
        stretch[column] = np.sqrt(whole / max(bulk, whole / _MOST_STRETCH**2)) if whole else 1
    return stretch


@kernel(_nrt=False)
def _measure(points: Floats, columns: Floats, spreads: Floats, row: Floats, table: Singles) -> None:
    for i in range(len(points)):
        squared_distances(columns, points[i], 0, len(row), row)
        for j in range(uint64(len(row))):
            table[i, j] = min(np.sqrt(row[j] + spreads[j]), 1e38)
