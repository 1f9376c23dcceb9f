"""A k-means solution, and Lloyd's iteration on it.

Each entry keeps a lower bound on its distance to the other centres (after Hamerly), so a local
change costs only the entries near it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from birchdb.arrays import Flags, Floats, Ints, kernel_input
from birchdb.compiled.jit import kernel
from birchdb.methods.interface import Entries
from birchdb.methods.shared.nearest import search, squared_distance


@dataclass
class Solution:
    """Entries in clusters. Between calls no cluster is empty, and each centre is its mean."""

    entries: Entries
    centers: Floats
    labels: Ints
    squared: Floats  # From each entry's mean to its centre.
    clearance: Floats  # No other centre is nearer to the entry than this.
    rows_searched: int = 0

    @classmethod
    def around(cls, entries: Entries, centers: Floats) -> Solution:
        """Each entry with its nearest centre. There must be as many entries as centres."""
        entries = Entries(
            kernel_input(entries.n, np.float64), kernel_input(entries.mean, np.float64), entries.ssd
        )
        found = search(entries.mean, centers)
        clearance = np.sqrt(found.runner_up)
        solution = cls(entries, np.array(centers, order="C"), *found[:2], clearance)
        solution.recenter(np.ones(len(centers), bool))
        return solution

    @property
    def k(self) -> int:
        return len(self.centers)

    @property
    def sizes(self) -> Floats:
        return np.bincount(self.labels, self.entries.n, self.k).astype(np.float64, copy=False)

    @property
    def error(self) -> float:
        """The squared error of the rows behind the entries."""
        return float((self.entries.n * self.squared).sum() + self.entries.ssd.sum())

    def copy(self) -> Solution:
        centers, labels = self.centers.copy(), self.labels.copy()
        return Solution(self.entries, centers, labels, self.squared.copy(), self.clearance.copy())

    def settle(self, tolerance: float, steps: int) -> Solution:
        """Iterate until a step gains no more than `tolerance` of a mean cluster's error."""
        error = self.error
        for _ in range(steps):
            rows = np.flatnonzero(self.clearance * self.clearance <= self.squared)
            if not len(rows):
                break
            found = search(self.entries.mean, self.centers, rows=rows)
            self.rows_searched += len(rows)
            self.squared[rows] = found.squared
            self.clearance[rows] = np.sqrt(found.runner_up)
            moving = found.prototype != self.labels[rows]
            if not moving.any():
                break
            self.move(rows[moving], found.prototype[moving])
            before, error = error, self.error
            if before - error <= tolerance * error / self.k:
                break
        return self

    def transfer(self, products: int) -> Solution:
        """Hartigan's step: move single entries while it pays, in about so many multiplications.

        It allows for how an entry pulls both centres, which Lloyd's step overlooks. That matters
        when entries are heavy or dimensions are many.
        """
        weights, allowed = self.entries.n, products // self.centers.size
        while allowed > 0:
            sizes = self.sizes
            own, least = sizes[self.labels], sizes.min()
            leaving = self.squared * (own / np.maximum(own - weights, own * 1e-6))
            joining = self.clearance**2 * (least / (least + weights))
            rows = np.flatnonzero(leaving > joining)[:allowed]
            allowed -= len(rows) + len(weights) // self.k
            labels = self.labels.copy()
            _transfer(self.entries.mean, weights, rows, labels, self.centers.copy(), sizes)
            rows = np.flatnonzero(labels != self.labels)
            if not len(rows):
                break
            self.clearance[rows] = 0
            self.move(rows, labels[rows])
            self.settle(0, 1)
        return self

    def move(self, rows: Ints, labels: Ints) -> None:
        """Give entries new labels. Their clearance must already hold for those labels."""
        changed = np.zeros(self.k, bool)
        changed[self.labels[rows]] = changed[labels] = True
        self.labels[rows] = labels
        self.recenter(changed)

    def recenter(self, changed: Flags) -> None:
        """Move the centres of the changed clusters to their means."""
        while not _recenter(
            self.entries.mean,
            self.entries.n,
            self.labels,
            changed,
            self.centers,
            self.squared,
            self.clearance,
            np.zeros(self.centers.shape),
            np.zeros((5, self.k)),
        ):
            self._fill_empty_clusters(changed)

    def _fill_empty_clusters(self, changed: Flags) -> None:
        """Give each the worst-placed entry that its own cluster can spare."""
        members = np.bincount(self.labels, minlength=self.k)
        donors = iter(np.argsort(-self.entries.n * self.squared, kind="stable"))
        for cluster in np.flatnonzero(members == 0):
            row = next(row for row in donors if members[self.labels[row]] > 1)
            members[self.labels[row]] -= 1
            changed[self.labels[row]] = changed[cluster] = True
            self.labels[row] = cluster
            self.centers[cluster] = self.entries.mean[row]
        self.clearance[:] = 0


@kernel(_nrt=False)
def _transfer(
    means: Floats, weights: Floats, rows: Ints, labels: Ints, centers: Floats, sizes: Floats
) -> None:
    for row in rows:
        weight, own = weights[row], labels[row]
        rest = sizes[own] - weight
        if rest <= weight * 1e-6:
            continue
        # The margin stops rounding from passing an entry back and forth.
        best, least = own, squared_distance(means, row, centers, own) * sizes[own] / rest * 0.999999
        for other in range(len(centers)):
            share = sizes[other] / (sizes[other] + weight)
            cost = squared_distance(means, row, centers, other) * share
            if cost < least and other != own:
                best, least = other, cost
        if best != own:
            labels[row], sizes[own] = best, rest
            sizes[best] += weight
            push, pull = weight / rest, weight / sizes[best]
            for column in range(means.shape[1]):
                centers[own, column] -= push * (means[row, column] - centers[own, column])
                centers[best, column] += pull * (means[row, column] - centers[best, column])


@kernel(_nrt=False)
def _recenter(
    means: Floats,
    weights: Floats,
    labels: Ints,
    changed: Flags,
    centers: Floats,
    squared: Floats,
    clearance: Floats,
    pulls: Floats,
    scratch: Floats,
) -> bool:
    """Update centres, distances and bounds; or return False, with none changed, if one is empty."""
    k, width = centers.shape
    sizes, shifts, extents, drops, gaps = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    for row in range(len(means)):
        own = np.uint64(labels[row])
        if changed[own]:
            weight = weights[row]
            sizes[own] += weight
            for column in range(width):
                pulls[own, column] += weight * (means[row, column] - centers[own, column])
    for cluster in range(k):
        if changed[cluster] and sizes[cluster] == 0:
            return False
    moved, greatest_shift = 0, 0.0
    for cluster in range(k):
        if changed[cluster]:
            shift = 0.0
            for column in range(width):
                step = pulls[cluster, column] / sizes[cluster]
                centers[cluster, column] += step
                shift += step * step
            shifts[cluster] = shift = math.sqrt(shift)
            greatest_shift = shift if shift > greatest_shift else greatest_shift
            moved += 1
    for row in range(len(means)):
        own = np.uint64(labels[row])
        if changed[own]:
            squared[row] = squared_distance(means, row, centers, labels[row])
        extents[own] = squared[row] if squared[row] > extents[own] else extents[own]

    # A centre that moved nearby lowers a cluster's bounds by its shift. One that is over twice
    # the cluster's extent away can take no member, however far it came.
    for cluster in range(k):
        gaps[cluster] = math.inf
        if moved * k > 4 * len(means):  # Measuring the pairs would cost more than it saves.
            drops[cluster] = greatest_shift
            continue
        for other in range(k):
            if changed[other] and other != cluster:
                gap = squared_distance(centers, cluster, centers, other)
                if gap > 5 * extents[cluster]:
                    gaps[cluster] = gap if gap < gaps[cluster] else gaps[cluster]
                elif shifts[other] > drops[cluster]:
                    drops[cluster] = shifts[other]
        gaps[cluster] = math.sqrt(gaps[cluster]) - math.sqrt(extents[cluster])
    for row in range(len(means)):
        own = np.uint64(labels[row])
        bound = clearance[row] - drops[own]
        bound = gaps[own] if gaps[own] < bound else bound
        clearance[row] = bound if bound > 0 else 0.0
    return True
