"""Closing the gaps that rounding makes.

Whole numbers, rounded readings and flags cut the data into slices, and no neighbour lies in the
next slice. So each such value is spread over its step. A group that shows in several columns
still stands apart, and a slice does not.
"""

import numpy as np
from numpy.random import Generator

from birchdb.arrays import Floats
from birchdb.methods.interface import Entries

_REPEATS = 5  # Entries that share a value.
_COVERED = 0.9  # The share of the entries that have such values.
_WIDEST = 3  # A step of more radii of the other columns is a real gap.
_MOST_BLUR = 2.5  # Of the column's deviation, so that rare flags add little noise.


def blurred(entries: Entries, spacing: float, random: Generator) -> Entries:
    """The entries themselves, unless some column's steps are about as wide as `spacing`."""
    variance, mean = entries.mean.var(axis=0), entries.mean
    # A column that spans less than this has no such step.
    for column in np.flatnonzero(np.ptp(mean, axis=0) >= spacing / 2):
        values, which, counts = np.unique(mean[:, column], return_inverse=True, return_counts=True)
        is_level = counts >= _REPEATS
        if is_level.sum() < 2 or counts[is_level].sum() < _COVERED * len(mean):
            continue
        steps = np.diff(values[is_level])
        if (
            not spacing / 2
            <= np.median(steps)
            <= _WIDEST * np.sqrt(max(variance.sum() - variance[column], 0))
        ):
            continue
        reach = np.zeros((2, len(values)))
        reach[:, is_level] = _reaches(np.minimum(steps, _MOST_BLUR * np.sqrt(variance[column])))
        mean = mean.copy() if mean is entries.mean else mean
        # Two draws make the density run smoothly from level to level, where one would leave stairs.
        mean[:, column] += random.uniform(-reach[0, which], reach[1, which], (2, len(mean))).sum(0)
    return entries if mean is entries.mean else Entries(entries.n, mean, entries.ssd)


def _reaches(steps: Floats) -> Floats:
    """How far down and up each level extends: half way, but not across a gap among small steps."""
    padded = np.pad(steps, 1, mode="edge" if len(steps) == 1 else "reflect")
    steps = np.pad(np.minimum(steps, 2 * np.minimum(padded[:-2], padded[2:])), 1, mode="edge")
    return np.array([steps[:-1], steps[1:]]) / 2
