"""A cell is one CF as one row of doubles, so that moving or changing it touches one place.

After the fields below come the mean and the squared deviations, a value per feature each.
"""

import numpy as np

from birchdb.arrays import Floats
from birchdb.cf.features import Features
from birchdb.compiled.threads import map_ranges

WEIGHT = 0
ROWS = 1  # Whole rows, so that an entry of fractional weights is known to be empty.
ERROR = 2  # A bound on the relative error that subtractions have left.
ID = 3  # A leaf entry's id, minus the child's node id in an inner page, or 0 for none yet.
CHANGED = 4  # 1 if the cell differs from its stored row.
MEAN = 5

_MOST_ROWS_GUESSED = 1e9
_VALUES_PER_TASK = 2**19


def cell_width(n_features: int) -> int:
    return MEAN + 2 * n_features


def features_of(cells: Floats) -> Features:
    """A view: changing it changes the cells."""
    ssd_start = MEAN + (cells.shape[1] - MEAN) // 2
    return Features(cells[:, WEIGHT], cells[:, MEAN:ssd_start], cells[:, ssd_start:])


def copy_features(cells: Floats) -> Features:
    view = features_of(cells)
    return Features(view.n.copy(), view.mean.copy(), view.ssd.copy())


def cells_of_points(points: Floats, weights: Floats | None) -> Floats:
    cells = np.zeros((len(points), cell_width(points.shape[1])))

    def fill(start: int, stop: int) -> None:
        part = cells[start:stop]
        part[:, MEAN : MEAN + points.shape[1]] = points[start:stop]
        part[:, WEIGHT] = 1 if weights is None else weights[start:stop]
        part[:, ROWS] = 1

    map_ranges(fill, len(cells), _VALUES_PER_TASK // cells.shape[1] + 1)
    return cells


def cells_of_features(features: Features) -> Floats:
    """A CF does not say how many rows it holds, so its weight stands in."""
    cells = cells_of_points(features.mean, features.n)
    features_of(cells).ssd[:] = features.ssd
    cells[:, ROWS] = np.clip(np.round(features.n), 1 + features.ssd.any(axis=1), _MOST_ROWS_GUESSED)
    return cells
