"""Each entry's nearest neighbours, for the methods that work on a graph or on densities."""

from typing import NamedTuple

import numpy as np
from numba import uint64

from birchdb.arrays import Floats, Ints
from birchdb.compiled.jit import kernel, subroutine
from birchdb.compiled.threads import map_ranges
from birchdb.methods.shared.pairwise import as_columns, squared_distances, tile_length

_ROWS_PER_TASK = 256
_WIDE = 48  # Past this many features, a matrix product is several times as fast.


class Neighbours(NamedTuple):
    """A row for each entry, nearest first."""

    entry: Ints
    distance: Floats

    def first(self, count: int) -> "Neighbours":
        return Neighbours(self.entry[:, :count].copy(), self.distance[:, :count])


def nearest_neighbours(mean: Floats, wanted: int) -> Neighbours:
    """The `wanted` nearest other centres. There must be that many, and at least one."""
    count, width = mean.shape
    points = np.array(mean, np.float64, order="C")
    found, squared = np.zeros((count, wanted), np.int64), np.full((count, wanted), np.inf)
    if width > _WIDE:
        lengths = np.einsum("ij,ij->i", points, points)
        row = np.empty(count)
        for start in range(0, count, _ROWS_PER_TASK):
            stop = start + _ROWS_PER_TASK
            products = points[start:stop] @ points[start:].T
            _search_products(products, lengths, start, start, row, found, squared)
            mirrored = products[:, _ROWS_PER_TASK:].T.copy()  # Each pair is multiplied once.
            _search_products(mirrored, lengths, stop, start, row, found, squared)
    else:
        columns = as_columns(mean)

        def search(start: int, stop: int) -> None:
            row = np.empty(count)
            _search(points, columns, start, stop, tile_length(width), row, found, squared)

        map_ranges(search, count, _ROWS_PER_TASK)
    return Neighbours(found, np.sqrt(squared.clip(0)))


@kernel(_nrt=False)
def _search(
    points: Floats,
    columns: Floats,
    start: int,
    stop: int,
    tile: int,
    row: Floats,
    found: Ints,
    squared: Floats,
) -> None:
    count = len(points)
    tiles = -(-count // tile)
    for turn in range(tiles):
        left = (start // tile + turn) % tiles * tile  # Entries next in the chain tend to be near.
        right = min(left + tile, count)
        for i in range(start, stop):
            squared_distances(columns, points[i], left, right, row)
            _keep_nearest(row, i, left, right, found, squared)


@kernel(_nrt=False)
def _search_products(
    products: Floats,
    lengths: Floats,
    top: int,
    left: int,
    row: Floats,
    found: Ints,
    squared: Floats,
) -> None:
    right = left + products.shape[1]
    for i in range(top, top + len(products)):
        own, line, out, theirs = lengths[i], products[i - top], row[left:right], lengths[left:right]
        for j in range(uint64(len(line))):
            out[j] = own + theirs[j] - 2 * line[j]
        _keep_nearest(row, i, left, right, found, squared)


@subroutine(_nrt=False)
def _keep_nearest(row: Floats, i: int, left: int, right: int, found: Ints, squared: Floats) -> None:
    last = found.shape[1] - 1
    row[i] = np.inf
    for block in range(left, right, 64):
        end, worst, nearer = min(block + 64, right), squared[i, last], 0
        for j in range(uint64(block), uint64(end)):
            nearer += row[j] < worst
        for j in range(block, end if nearer else block):
            if row[j] < squared[i, last]:
                place = last
                while place and squared[i, place - 1] > row[j]:
                    squared[i, place] = squared[i, place - 1]
                    found[i, place] = found[i, place - 1]
                    place -= 1
                squared[i, place], found[i, place] = row[j], j
