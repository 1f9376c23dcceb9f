"""Distances between entry centres: from one to many, and the whole matrix.

Centres are held one feature a row (`columns`), so that loops over entries vectorise. Those loops
count in unsigned integers, which spares numba its check for negative indexes.
"""

import numpy as np
from numba import uint64

from birchdb.arrays import Floats
from birchdb.compiled.jit import kernel, subroutine
from birchdb.compiled.threads import map_ranges

# Up to this width, computing a distance again is quicker than fetching it from a matrix.
MAX_MATRIX_FREE_FEATURES = 16

# Non-negative doubles sort like their bits, so one integer minimum, with the position in the low
# bits, finds a least value and its place. Values within 1.5e-11 of each other count as tied.
_POSITION_MASK = 2**16 - 1
_ROWS_PER_TASK = 256
_VALUES_IN_CACHE = 32_768
_MIRROR_FROM_FEATURES = 8


def tile_length(width: int) -> int:
    """How many centres stay in the processor's cache while many others are compared with them."""
    return max(256, _VALUES_IN_CACHE // width)


def as_columns(mean: Floats) -> Floats:
    """A copy of the centres that a kernel may overwrite."""
    return np.array(mean.T, dtype=np.float64, order="C")


@subroutine(_nrt=False)
def position_of_least(values: Floats, stop: int) -> int:
    """Where the first least of up to 65,536 non-negative values is."""
    least = np.int64(2**63 - 1)
    for j in range(uint64(stop)):
        bits = np.float64(values[j]).view(np.int64)
        least = min(least, (bits & ~_POSITION_MASK) | np.int64(j))
    return least & _POSITION_MASK  # type: ignore[return-value]


@subroutine(_nrt=False)
def greatest(values: Floats, start: int, stop: int) -> float:
    """The greatest value, or 0 if none is positive."""
    most = np.int64(0)
    for j in range(uint64(start), uint64(stop)):
        bits = np.float64(values[j]).view(np.int64)
        most = bits if bits > most else most
    return np.int64(most).view(np.float64)


@subroutine(_nrt=False, fastmath={"contract"})
def squared_distances(columns: Floats, point: Floats, start: int, stop: int, out: Floats) -> None:
    """Fill `out[start:stop]` with the squared distances from `point` to those centres."""
    width = len(point)
    first, last = uint64(start), uint64(stop)
    done = 2 - width % 2
    p = point[0]
    if done == 1:
        for j in range(first, last):
            out[j] = (columns[0, j] - p) * (columns[0, j] - p)
    else:
        q = point[1]
        for j in range(first, last):
            a, b = columns[0, j] - p, columns[1, j] - q
            out[j] = a * a + b * b
    if (width - done) % 4:
        p, q = point[done], point[done + 1]
        for j in range(first, last):
            a, b = columns[done, j] - p, columns[done + 1, j] - q
            out[j] += a * a + b * b
        done += 2
    for f in range(done, width, 4):
        p, q, r, s = point[f], point[f + 1], point[f + 2], point[f + 3]
        for j in range(first, last):
            a, b = columns[f, j] - p, columns[f + 1, j] - q
            c, d = columns[f + 2, j] - r, columns[f + 3, j] - s
            out[j] += a * a + b * b + c * c + d * d


@subroutine(_nrt=False)
def read_column(columns: Floats, column: int, point: Floats) -> None:
    for f in range(len(point)):
        point[f] = columns[f, column]


@subroutine(_nrt=False)
def copy_column(columns: Floats, source: int, target: int) -> None:
    for f in range(len(columns)):
        columns[f, target] = columns[f, source]


def distance_matrix(
    mean: Floats, squared_radii: Floats | None = None, *, squared: bool = False
) -> Floats:
    """All distances between centres (D0) or, given their radii, between entries (D2)."""
    count = len(mean)
    matrix = np.empty((count, count))
    points = np.array(mean, dtype=np.float64, order="C")
    columns = as_columns(mean)
    spread = np.zeros(count) if squared_radii is None else squared_radii

    def fill(start: int, stop: int) -> None:
        _fill_rows(points, columns, spread, squared, start, stop, tile_length(len(columns)), matrix)

    map_ranges(fill, count, _ROWS_PER_TASK)
    np.fill_diagonal(matrix, 0)
    return matrix


@kernel(_nrt=False)
def _fill_rows(
    points: Floats,
    columns: Floats,
    spread: Floats,
    squared: bool,
    start: int,
    stop: int,
    tile: int,
    matrix: Floats,
) -> None:
    count, width = points.shape
    mirror = width >= _MIRROR_FROM_FEATURES
    for left in range(start if mirror else 0, count, tile):
        right = min(left + tile, count)
        for i in range(start, stop):
            row, own = matrix[i], spread[i]
            squared_distances(columns, points[i], left, right, row)
            if not squared:
                for j in range(uint64(left), uint64(right)):
                    row[j] = np.sqrt(row[j] + (own + spread[j]))
        if mirror:
            for j in range(max(left, stop), right):
                for i in range(uint64(start), uint64(stop)):
                    matrix[j, i] = matrix[i, j]
