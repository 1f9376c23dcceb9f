"""The values that an integer cursor has skipped, and that a late commit may still fill."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from birchdb.arrays import Flags, Ints

MAX_HOLES = 200_000  # Values that are looked up one by one.
MAX_SPANS = 400  # Wide gaps that are looked up as ranges.
_WIDEST_HOLE = 100


@dataclass(frozen=True)
class Gaps:
    """Ranges, both ends included, in ascending order. Past the limits, the oldest are dropped."""

    ranges: Ints

    def with_those_between(self, ascending: Ints) -> Self:
        ranges = np.column_stack([ascending[:-1], ascending[1:]])
        ranges = ranges[ranges[:, 0] < ranges[:, 1]]
        ranges += np.array([1, -1])
        return self._of(np.concatenate([self.ranges, ranges]))

    def without(self, values: Ints) -> Self:
        """Each of the values lies in a gap."""
        values = np.unique(values)
        lows = np.sort(np.concatenate([self.ranges[:, 0], values + 1]))
        highs = np.sort(np.concatenate([self.ranges[:, 1], values - 1]))
        return self._of(np.column_stack([lows, highs]))

    def spans(self) -> list[list[int]]:
        spans: list[list[int]] = self.ranges[_is_span(self.ranges)].tolist()
        return spans

    def holes(self) -> Ints:
        ranges = self.ranges[~_is_span(self.ranges)]
        widths = _widths(ranges)
        before = np.cumsum(widths) - widths
        return np.repeat(ranges[:, 0] - before, widths) + np.arange(widths.sum())

    @classmethod
    def _of(cls, ranges: Ints) -> Self:
        ranges = ranges[ranges[:, 0] <= ranges[:, 1]]
        is_span, widths = _is_span(ranges), _widths(ranges)
        is_holes = ~is_span & (widths <= MAX_HOLES)
        newer_holes = np.cumsum((widths * is_holes)[::-1])[::-1]
        return cls(ranges[is_span | (is_holes & (newer_holes <= MAX_HOLES))])


def _widths(ranges: Ints) -> Ints:
    """No more than just past the limit: a gap can be wider than int64 counts."""
    differences = (ranges[:, 1] - ranges[:, 0]).view(np.uint64)
    return np.minimum(differences, MAX_HOLES).astype(np.int64) + 1


def _is_span(ranges: Ints) -> Flags:
    is_wide = _widths(ranges) > _WIDEST_HOLE
    return is_wide & (np.cumsum(is_wide[::-1])[::-1] <= MAX_SPANS)
