"""The standard scale: a weight of 1 / variance for each squared column."""

import numpy as np

from birchdb.arrays import Floats
from birchdb.cf.features import Features

SAMPLE_VALUES = 2**21
_MOST_SAMPLED = 20_000
_ROUNDING = 8 * np.finfo(np.float64).eps
_LEAST_VARIANCE = 1e-200
_DRIFT = 2.0  # In variance.
_TRIMMED_SHARE = 0.005
_DRASTIC = 5.0**2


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
        bulk = _trimmed(Features(sample.n, sample.mean[:, one_column], sample.ssd[:, one_column]))
        if 0 < _DRASTIC * bulk < variance[column]:
            variance[column] = bulk
    return 1 / np.where(variance > 0, variance, np.inf)


def _trimmed(column: Features) -> float:
    values = column.mean[:, 0]
    order = np.argsort(values, kind="stable")
    reached = np.cumsum(column.n[order])
    median = values[order[np.searchsorted(reached, reached[-1] / 2)]]
    farthest_first = np.argsort(-((values - median) ** 2 + column.variance[:, 0]), kind="stable")
    is_kept = np.cumsum(column.n[farthest_first]) > _TRIMMED_SHARE * reached[-1]
    return float(column_variance(column[farthest_first[is_kept]].total())[0])
