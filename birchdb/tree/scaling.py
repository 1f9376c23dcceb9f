"""The standard scale: a weight of 1 / variance for each squared column."""

from collections.abc import Iterator

import numpy as np

from birchdb.arrays import Floats
from birchdb.cf.features import Features

SAMPLE_VALUES = 2**21
_MOST_SAMPLED = 20_000
_ROUNDING = 8 * np.finfo(np.float64).eps
_LEAST_VARIANCE = 1e-200
_DRIFT = 2.0  # In variance.
# A share of the weight, and how many times smaller the variance must be without it.
_TRIMS = ((0.005, 5.0**2), (0.025, 200.0**2))
_FEW_ROWS = 10


def sample_step(count: int, n_features: int) -> int:
    """Every so many CFs are enough to tell a column's bulk from its freaks."""
    return 1 + count // min(_MOST_SAMPLED, max(SAMPLE_VALUES // n_features, 1000))


def column_variance(total: Features) -> Floats:
    """0 for a column whose values differ only by rounding."""
    variance = total.variance[0]
    noise = np.maximum((_ROUNDING * total.mean[0]) ** 2, _LEAST_VARIANCE)
    return np.where(variance > noise, variance, 0.0)


def has_drifted(variance: Floats, earlier: Floats) -> bool:
    return bool(((variance > _DRIFT * earlier) | (earlier > _DRIFT * variance)).any())


def standard_metric(variance: Floats, sample: Features) -> Floats:
    """A column that a few far values would squash is measured without them."""
    variance = variance.copy()
    for column in np.flatnonzero(variance):
        one_column = slice(column, column + 1)
        values = Features(sample.n, sample.mean[:, one_column], sample.ssd[:, one_column])
        for bulk, drastic in _trimmed(values):
            if 0 < drastic * bulk < variance[column]:
                variance[column] = bulk
    return 1 / np.where(variance > 0, variance, np.inf)


def _trimmed(column: Features) -> Iterator[tuple[float, float]]:
    values = column.mean[:, 0]
    order = np.argsort(values, kind="stable")
    reached = np.cumsum(column.n[order])
    median = values[order[np.searchsorted(reached, reached[-1] / 2)]]
    farthest_first = np.argsort(-((values - median) ** 2 + column.variance[:, 0]), kind="stable")
    passed = np.cumsum(column.n[farthest_first])
    for share, drastic in _TRIMS:
        trimmed = share * reached[-1]
        if share == _TRIMS[-1][0] and reached[-1] >= _FEW_ROWS:  # One typo in a small table.
            trimmed = max(trimmed, 1)
        yield float(column_variance(column[farthest_first[passed > trimmed]].total())[0]), drastic
