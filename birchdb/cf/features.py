"""Clustering features in the stable form: weight, mean and squared deviations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from birchdb.arrays import Floats, Ints


@dataclass(frozen=True)
class Features:
    """Many CFs, one a row, in the source's units. A `metric` is a weight per squared column."""

    n: Floats
    mean: Floats
    ssd: Floats

    @classmethod
    def of_points(cls, points: Floats, weights: Floats | None = None) -> Features:
        n = np.ones(len(points)) if weights is None else weights
        return cls(n, points, np.zeros(points.shape))

    @classmethod
    def concatenate(cls, parts: Sequence[Features]) -> Features:
        return cls(
            np.concatenate([part.n for part in parts]),
            np.concatenate([part.mean for part in parts]),
            np.concatenate([part.ssd for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.n)

    def __getitem__(self, rows: Any) -> Features:
        return Features(self.n[rows], self.mean[rows], self.ssd[rows])

    def columns(self, places: Any) -> Features:
        return Features(self.n, self.mean[:, places], self.ssd[:, places])

    @property
    def ls(self) -> Floats:
        """The textbook linear sums."""
        return self.n[:, None] * self.mean

    @property
    def ss(self) -> Floats:
        """The textbook sums of squares, per column."""
        return self.ssd + self.n[:, None] * self.mean**2

    @property
    def variance(self) -> Floats:
        return self.ssd / np.where(self.n > 0, self.n, 1)[:, None]

    def radius(self, metric: Floats) -> Floats:
        return np.sqrt((self.variance * metric).sum(axis=1))

    def diameter(self, metric: Floats) -> Floats:
        return self.radius(metric) * self.diameter_in_radii

    @property
    def diameter_in_radii(self) -> Floats:
        """Below a weight of 2, as ageing leaves it, a CF is measured as a pair."""
        pairs = np.maximum(self.n, 2)
        return np.sqrt(2 * pairs / (pairs - 1))

    def grouped(self, groups: Ints, count: int) -> Features:
        """The sum of each group's CFs. A group without members has weight 0."""
        n = np.bincount(groups, self.n, count).astype(np.float64)
        width = self.mean.shape[1]
        cells = (groups[:, None] * width + np.arange(width)).ravel()

        def sums(values: Floats) -> Floats:
            flat = np.bincount(cells, values.ravel(), count * width)
            return flat.astype(np.float64).reshape(count, width)

        divisor = np.where(n > 0, n, 1)[:, None]
        mean = sums(self.ls) / divisor
        # The second pass wins back the digits that the first loses far from the origin.
        mean += sums(self.n[:, None] * (self.mean - mean[groups])) / divisor
        return Features(n, mean, sums(self.ssd + self.n[:, None] * (self.mean - mean[groups]) ** 2))

    def total(self) -> Features:
        """One CF for all the rows."""
        return self.grouped(np.zeros(len(self), np.int64), 1)

    def plus(self, other: Features) -> Features:
        """Row by row. Negative weights and deviations are allowed, and subtract."""
        n = self.n + other.n
        share = (other.n / np.where(n != 0, n, np.inf))[:, None]
        gap = other.mean - self.mean
        ssd = self.ssd + other.ssd + self.n[:, None] * share * gap**2
        return Features(n, self.mean + share * gap, ssd)

    def minus(self, other: Features) -> Features:
        """Row by row. Taking out what was never added can leave negative deviations."""
        return self.plus(Features(-other.n, other.mean, -other.ssd))
