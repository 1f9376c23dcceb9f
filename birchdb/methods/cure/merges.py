"""CURE's clusters as they grow. Closest pairs are found by bounds, as in hierarchy/linkage.py."""

from typing import NamedTuple

import numpy as np
from numba import uint64

from birchdb.arrays import Flags, Floats, Ints
from birchdb.compiled.jit import kernel, subroutine
from birchdb.methods.interface import Entries
from birchdb.methods.shared.nearest import nearest, squared_distance
from birchdb.methods.shared.pairwise import (
    as_columns,
    copy_column,
    position_of_least,
    read_column,
    squared_distances,
)

REPRESENTATIVES = 10
SHRINK = 0.3


class _Clusters(NamedTuple):
    """A cluster goes by the name of one of its entries. Live ones fill the first slots."""

    # By slot.
    name: Ints
    columns: Floats  # The means.
    weight: Floats
    extent: Floats  # No representative is farther from the mean.
    neighbour: Ints
    bound: Floats
    searched: Ints
    # By name.
    slot_of: Ints
    changed: Ints
    size: Ints
    scattered: Ints  # The entries behind its representatives.
    # By entry.
    means: Floats
    shrunk: Floats
    # Room to work in.
    row: Floats
    centre: Floats
    candidates: Ints
    apart: Floats


class Growth:
    def __init__(self, entries: Entries) -> None:
        count, width = entries.mean.shape
        means = np.array(entries.mean, np.float64, order="C")
        neighbour, bound = nearest(means, means, skip=np.arange(count))
        self.live = count
        self.pairs = np.empty((count - 1, 2), np.int64)
        self._steps = 0
        self._clusters = _Clusters(
            name=np.arange(count),
            columns=as_columns(means),
            weight=entries.n.astype(np.float64),
            extent=np.zeros(count),
            neighbour=neighbour,
            bound=bound,
            searched=np.zeros(count, np.int64),
            slot_of=np.arange(count),
            changed=np.zeros(count, np.int64),
            size=np.ones(count, np.int64),
            scattered=np.arange(count).repeat(REPRESENTATIVES).reshape(count, -1),
            means=means,
            shrunk=means.copy(),
            row=np.empty(count),
            centre=np.empty((1, width)),
            candidates=np.empty(2 * REPRESENTATIVES, np.int64),
            apart=np.empty(2 * REPRESENTATIVES),
        )

    def merge_until(self, count: int, distance: float = np.inf) -> None:
        """Merge while more than `count` clusters are left, and two are within `distance`."""
        steps = _merge(self._clusters, self.pairs, self._steps, self.live, count, float(distance))
        self.live -= steps - self._steps
        self._steps = steps

    def weights(self) -> Floats:
        return self._clusters.weight[: self.live]

    def keep(self, wanted: Flags) -> None:
        """Drop the other clusters."""
        c, slots = self._clusters, np.flatnonzero(wanted)
        c.changed[c.name[: self.live][~wanted]] = len(c.name)
        self.live = len(slots)
        for by_slot in (c.name, c.columns.T, c.weight, c.extent, c.neighbour, c.bound, c.searched):
            by_slot[: self.live] = by_slot[slots]
        c.slot_of[c.name[: self.live]] = np.arange(self.live)

    def labels(self) -> Ints:
        """Each entry's cluster, or -1 where that was dropped."""
        names = self._clusters.name
        root = np.arange(len(names))
        root[self.pairs[: self._steps, 1]] = self.pairs[: self._steps, 0]
        for _ in range(len(names).bit_length()):
            root = root[root]
        label_of = np.full(len(names), -1)
        label_of[names[: self.live]] = np.arange(self.live)
        return label_of[root]

    def representatives(self) -> tuple[Floats, Ints]:
        """The representatives, and the cluster of each."""
        c = self._clusters
        names = c.name[: self.live]
        used = np.arange(REPRESENTATIVES) < c.size[names, None]
        return c.shrunk[c.scattered[names][used]], np.nonzero(used)[0]


@subroutine(_nrt=False)
def _find_neighbour(c: _Clusters, slot: int, live: int) -> None:
    """Means and extents rule out most clusters; the others' representatives are compared."""
    row, own = c.row, c.name[slot]
    read_column(c.columns, slot, c.centre[0])
    squared_distances(c.columns, c.centre[0], 0, live, row)
    row[slot] = np.inf
    first = position_of_least(row, live)
    least, block = np.inf, -1
    while block < live:
        start, stop = (first, first + 1) if block < 0 else (block, min(block + 64, live))
        block = 0 if block < 0 else stop
        reach, hopeful = least + c.extent[slot], 0
        for j in range(uint64(start), uint64(stop)):
            hopeful += row[j] < (reach + c.extent[j]) * (reach + c.extent[j])
        for j in range(start, stop if hopeful else start):
            if row[j] < (reach + c.extent[j]) * (reach + c.extent[j]):
                other, squared = c.name[j], np.inf
                for x in range(c.size[own]):
                    for y in range(c.size[other]):
                        ours, theirs = c.scattered[own, x], c.scattered[other, y]
                        squared = min(squared, squared_distance(c.shrunk, ours, c.shrunk, theirs))
                if np.sqrt(squared) < least:
                    least, c.neighbour[slot] = np.sqrt(squared), other
                    reach = least + c.extent[slot]
    c.bound[slot] = least


@subroutine(_nrt=False)
def _scatter(c: _Clusters, slot: int, absorbed: int) -> None:
    """From both parts' scattered points, take the farthest from the mean, then from those taken."""
    own, pool = c.name[slot], 0
    read_column(c.columns, slot, c.centre[0])
    for part in (own, absorbed):
        for x in range(c.size[part]):
            c.candidates[pool] = c.scattered[part, x]
            c.apart[pool] = squared_distance(
                c.means, c.candidates[pool], c.centre, len(c.centre) - 1
            )
            pool += 1
    for taken in range(REPRESENTATIVES):
        best = 0
        for x in range(pool):
            if c.apart[x] > c.apart[best]:
                best = x
        if taken == 0:
            c.extent[slot] = (1 - SHRINK) * np.sqrt(c.apart[best])
        elif c.apart[best] == 0:
            break
        entry = c.candidates[best]
        c.scattered[own, taken], c.size[own] = entry, taken + 1
        for f in range(len(c.columns)):
            c.shrunk[entry, f] = c.means[entry, f] + SHRINK * (c.centre[0, f] - c.means[entry, f])
        for x in range(pool):
            squared = squared_distance(c.means, c.candidates[x], c.means, entry)
            c.apart[x] = min(c.apart[x], squared) if taken else squared


@kernel(_nrt=False)
def _merge(c: _Clusters, pairs: Ints, step: int, live: int, count: int, distance: float) -> int:
    while live > count:
        a = position_of_least(c.bound, live)
        if c.changed[c.neighbour[a]] <= c.searched[a]:
            if c.bound[a] > distance:
                break
            b = c.slot_of[c.neighbour[a]]
            a, b = min(a, b), max(a, b)
            pairs[step, 0], pairs[step, 1] = c.name[a], c.name[b]
            step += 1
            live -= 1
            c.changed[c.name[a]] = c.changed[c.name[b]] = step
            c.weight[a] += c.weight[b]
            share = c.weight[b] / c.weight[a]
            for f in range(len(c.columns)):
                c.columns[f, a] += (c.columns[f, b] - c.columns[f, a]) * share
            _scatter(c, a, c.name[b])
            copy_column(c.columns, live, b)
            c.name[b], c.weight[b], c.extent[b] = c.name[live], c.weight[live], c.extent[live]
            c.neighbour[b], c.bound[b] = c.neighbour[live], c.bound[live]
            c.searched[b], c.slot_of[c.name[b]] = c.searched[live], b
        _find_neighbour(c, a, live)
        c.searched[a] = step
    return step
