"""Each row's nearest prototype: the kernel behind `predict`, `label` and k-means.

A float32 matrix product gives a lower bound on every distance. Only the prototypes that their
bound cannot rule out, nearly always one, are then measured in float64. So the answer is that of
a float64 brute-force search, and it depends on the row alone.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from birchdb.arrays import Floats, Ints
from birchdb.compiled.jit import kernel, subroutine
from birchdb.compiled.threads import map_ranges
from birchdb.errors import InvalidValueError
from birchdb.methods.nearest_lanes import BLOCK_ROWS, LANES, score_block, two_least

Points = NDArray[np.floating[Any]]

_NO_ROWS = np.empty(0, np.int64)
_CHUNK_PRODUCTS = 2**25  # About half a millisecond of work: worth waking a thread for.
_FLOAT32_SAFE = 1e30  # A greater squared length could overflow the product.
_FLOAT32_FLOOR = 1e-30  # Covers what underflow loses.


class Found(NamedTuple):
    prototype: Ints
    squared: Floats
    runner_up: Floats  # A close lower bound on the squared distance to any other prototype.


def nearest(
    points: Points,
    prototypes: Floats,
    origin: Floats | None = None,
    factors: Floats | None = None,
    *,
    skip: Ints | None = None,
) -> tuple[Ints, Floats]:
    """The index of the prototype nearest to each of `(points - origin) * factors`, and how far.

    The lowest index wins a tie. Row i may not take the prototype `skip[i]`. A row that holds NaN
    or infinity, or that has no prototype to take, gets -1 and NaN.
    """
    found = search(points, prototypes, origin, factors, skip=skip, runner_up=False)
    return found.prototype, np.sqrt(found.squared, out=found.squared)


def search(
    points: Points,
    prototypes: Floats,
    origin: Floats | None = None,
    factors: Floats | None = None,
    *,
    skip: Ints | None = None,
    rows: Ints | None = None,
    runner_up: bool = True,
) -> Found:
    """`nearest` in squared distances. With `rows`, it answers for `points[rows]` without a copy."""
    count, width = prototypes.shape
    if points.ndim != 2 or points.shape[1] != width:
        raise InvalidValueError(f"expected rows of {width} features, not the shape {points.shape}")
    total = len(points if rows is None else rows)
    found = Found(np.empty(total, np.int64), np.empty(total), np.empty(total if runner_up else 0))
    if count == 0:
        return Found(np.full(total, -1), found.squared * np.nan, found.runner_up * np.nan)
    prototypes = kernel_input(prototypes, np.float64)
    origin = kernel_input(np.zeros(width) if origin is None else origin, np.float64)
    factors = kernel_input(np.ones(width) if factors is None else factors, np.float64)
    skip = _NO_ROWS if skip is None else np.array(skip, np.int64)
    screen = _screen(prototypes)

    def work(start: int, stop: int) -> None:
        _search(
            kernel_input(points[start:stop] if rows is None else points),
            _NO_ROWS if rows is None else rows[start:stop],
            skip[start:stop],
            origin,
            factors,
            prototypes,
            *screen,
            np.empty((BLOCK_ROWS, width)),
            np.zeros((BLOCK_ROWS, width), np.float32),
            np.empty(BLOCK_ROWS),
            np.empty((BLOCK_ROWS, len(screen[0]) * LANES), np.float32),
            found.prototype[start:stop],
            found.squared[start:stop],
            found.runner_up[start:stop],
        )

    map_ranges(work, total, rows_per_task(count, width))
    return found


def rows_per_task(prototypes: int, width: int) -> int:
    """Up to this many rows are searched in the calling thread."""
    return BLOCK_ROWS * (1 + _CHUNK_PRODUCTS // ((prototypes + 48) * (width + 8) * 8))


def kernel_input(values: NDArray[Any], dtype: type | None = None) -> NDArray[Any]:
    """A contiguous, read-only view, so that each kind of array needs no compilation of its own."""
    dtype = dtype or (np.float32 if values.dtype == np.float32 else np.float64)
    view: NDArray[Any] = np.ascontiguousarray(values, dtype).view()
    if not view.flags.aligned:
        view = view.copy()
    view.flags.writeable = False
    return view


def _screen(prototypes: Floats) -> tuple[NDArray[np.float32], Floats, float, float]:
    """The float32 form of the prototypes, with the centre, scale and safety factor behind it."""
    count, width = prototypes.shape
    # A median, so that one far prototype does not cost the others their digits.
    sample = np.sort(prototypes[:: -(-count // 7)], axis=0)
    center = sample[len(sample) // 2]
    offsets = prototypes - center
    scale = 1 / max(float(np.abs(offsets).max(initial=0)), 1e-140)
    offsets *= scale
    safety = 1 - (width + 8) * 2.0**-23
    padded = np.zeros((-(-count // LANES) * LANES, width + 1), np.float32)
    padded[:count, :width] = -2 * offsets
    padded[:count, width] = safety * np.einsum("ij,ij->i", offsets, offsets)
    padded[count:, width] = np.inf
    panels = padded.reshape(-1, LANES, width + 1).transpose(0, 2, 1)
    return np.ascontiguousarray(panels), center, scale, safety


@subroutine(fastmath={"reassoc"}, _nrt=False)
def _add(total: float, value: float) -> float:
    """An addition that may be regrouped, which lets a sum be vectorised."""
    return total + value


@subroutine(_nrt=False)
def squared_distance(a: Floats, i: int | np.int64, b: Floats, j: int | np.int64) -> float:
    total = 0.0
    for column in range(a.shape[1]):
        gap = a[i, column] - b[j, column]
        total = _add(total, gap * gap)
    return total


@kernel(_nrt=False)
def _search(
    points: Points,
    rows: Ints,
    skip: Ints,
    origin: Floats,
    factors: Floats,
    prototypes: Floats,
    panels: NDArray[np.float32],
    center: Floats,
    scale: float,
    safety: float,
    exact: Floats,
    block: NDArray[np.float32],
    lengths: Floats,
    scores: NDArray[np.float32],
    index: Ints,
    squared: Floats,
    runner_up: Floats,
) -> None:
    count, width = prototypes.shape
    unscale = 1 / (scale * scale)
    for first in range(0, len(index), BLOCK_ROWS):
        size = len(index) - first if first + BLOCK_ROWS > len(index) else BLOCK_ROWS
        for r in range(size):
            row = np.uint64(rows[first + r] if len(rows) else first + r)
            length = 0.0
            for column in range(width):
                value = (points[row, column] - origin[column]) * factors[column]
                exact[r, column] = value
                value = (value - center[column]) * scale
                block[r, column] = value
                length = _add(length, value * value)
            if length < _FLOAT32_SAFE:
                lengths[r] = length * safety - _FLOAT32_FLOOR
            else:  # No bound holds, so every prototype is measured.
                lengths[r] = -math.inf
                for column in range(width):
                    block[r, column] = 0
        score_block(block, panels, scores)
        for r in range(size):
            barred = skip[first + r] if len(skip) else -1
            if 0 <= barred < count:
                scores[r, barred] = math.inf
            best, second_score = two_least(scores, r)
            second = (second_score + lengths[r]) * unscale
            least = squared_distance(exact, r, prototypes, best)
            if best == barred or not second > least:
                best, second, limit, least = -1, math.inf, least, math.inf
                for other in range(count):
                    bound = (scores[r, other] + lengths[r]) * unscale
                    if bound <= limit and other != barred:
                        bound = squared_distance(exact, r, prototypes, other)
                        if bound < least:
                            best, least, bound = other, bound, least
                    if bound < second:
                        second = bound
            index[first + r] = best
            squared[first + r] = least if best >= 0 else math.nan
            if len(runner_up):
                runner_up[first + r] = second
