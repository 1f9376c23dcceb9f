"""Checking the rows that a tree is given, before it changes."""

from typing import Any, NamedTuple

import numpy as np

from birchdb.arrays import Floats, Ints, kernel_input
from birchdb.cf.algebra import absorb, total_of
from birchdb.cf.cells import cells_of_points
from birchdb.cf.features import Features
from birchdb.compiled.jit import kernel
from birchdb.compiled.lanes import row_at
from birchdb.compiled.threads import map_ranges
from birchdb.errors import InvalidValueError
from birchdb.limits import MAX_MAGNITUDE, MAX_WEIGHT
from birchdb.tree.errors import BadValueAt

_VALUES_PER_TASK = 2**20
_MAX_SUM = 1e270  # Room for any CF of allowed rows, and for adding many such.


class Points(NamedTuple):
    """The rows being inserted. `weights` and `holders` are empty when not in use."""

    points: Any
    weights: Floats
    holders: Ints

    def cells(self, rows: Any) -> Floats:
        return cells_of_points(self.points[rows], self.weights[rows] if len(self.weights) else None)


@kernel(_nrt=False)
def _is_in_range(values: Any) -> bool:
    outside = 0
    for i in range(len(values)):
        outside += not abs(values[i]) <= MAX_MAGNITUDE
    return outside == 0


@kernel(_nrt=False)
def _absorb_rows(batch: Points, start: int, stop: int, cells: Floats) -> None:
    for row in range(start, stop):
        weight = batch.weights[row] if len(batch.weights) else 1.0
        absorb(row_at(cells, 0), weight, 1.0, row_at(batch.points, row), batch.points.shape[1])


def _rows_per_task(points: Any) -> int:
    return max(_VALUES_PER_TASK // points.shape[1], 1)


def _refuse_outside(values: Any, least: float, most: float, first_row: int = 0) -> None:
    values = values.astype(np.float64)
    if len(outside := np.argwhere(~((values >= least) & (values <= most)))):
        row, *column = outside[0].tolist()
        raise BadValueAt(first_row + row, column[0] if column else None, values[row, *column])


def _require_width(matrix: Any, n_features: int) -> None:
    if matrix.ndim != 2 or matrix.shape[1] != n_features:
        raise InvalidValueError(
            f"the tree takes rows of {n_features} features, not an array of shape {matrix.shape}"
        )


def checked_batch(points: Any, weights: Any, n_features: int, *, want_ids: bool = False) -> Points:
    points = np.asarray(points)
    _require_width(points, n_features)
    points = kernel_input(points)

    def check(start: int, stop: int) -> int | None:
        return None if _is_in_range(points[start:stop].ravel()) else start

    for start in map_ranges(check, len(points), step := _rows_per_task(points)):
        if start is not None:
            _refuse_outside(points[start : start + step], -MAX_MAGNITUDE, MAX_MAGNITUDE, start)
    if weights is None:
        weights = np.empty(0)
    else:
        weights = np.asarray(weights, np.float64)
        if weights.shape != (len(points),):
            raise InvalidValueError(f"{len(points)} rows cannot take {weights.size} weights")
        _refuse_outside(weights, np.nextafter(0, 1), MAX_WEIGHT)
    return Points(points, kernel_input(weights), np.empty(len(points) * want_ids, np.int64))


def check_features(features: Features, n_features: int) -> None:
    _require_width(features.mean, n_features)
    if features.ssd.shape != features.mean.shape or features.n.shape != (len(features.mean),):
        raise InvalidValueError("the CFs' weights, means and deviations differ in shape")
    _refuse_outside(features.n, np.nextafter(0, 1), MAX_WEIGHT**2)
    _refuse_outside(features.mean, -2 * MAX_MAGNITUDE, 2 * MAX_MAGNITUDE)
    _refuse_outside(features.ssd, 0, _MAX_SUM)


def total_of_batch(batch: Points) -> Floats:
    """One cell for all the rows, of which there is at least one."""

    def total_of_range(start: int, stop: int) -> Floats:
        cells = batch.cells(slice(start, start + 1))
        _absorb_rows(batch, start + 1, stop, cells)
        return cells

    points = batch.points
    return total_of(np.concatenate(map_ranges(total_of_range, len(points), _rows_per_task(points))))
