"""Expectation-maximisation on entries, each a weighted normal (Lang and Schubert's BETULA)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.methods.models.mixture import Mixture

_FAINT = 1e-6  # A smaller share of an entry moves no component.
_SLANT = 1 / 3  # The power of a component's shape that its entries have.


class Sample(NamedTuple):
    """The entries to fit, in units that make their spread about 1."""

    shares: Floats  # They add up to 1.
    mean: Floats
    variance: Floats  # Within each entry, by column.
    # Each component also gets one row's worth of the usual spread, so that none collapses.
    row_share: float
    usual: Floats  # The mean covariance within clusters, or its diagonal if none is full.
    floor: Floats  # Added to every variance alike, for columns that others determine.


@dataclass(frozen=True)
class Components:
    shares: Floats
    means: Floats
    covariances: Floats  # A matrix each, or only its diagonal.

    @property
    def k(self) -> int:
        return len(self.shares)

    @property
    def is_full(self) -> bool:
        return self.covariances.ndim == 3

    @property
    def n_parameters(self) -> int:
        width = self.means.shape[1]
        return self.k * (1 + width + (width * (width + 1) // 2 if self.is_full else width)) - 1

    @cached_property
    def whitenings(self) -> Floats:
        if self.is_full:
            return np.linalg.inv(np.linalg.cholesky(self.covariances))
        return self.covariances**-0.5

    def whitened(self, points: Floats, labels: Ints) -> Floats:
        """Each point's offset from its own component, in that one's deviations."""
        offsets = points - self.means[labels]
        if not self.is_full:
            return offsets * self.whitenings[labels]
        for label, whitening in enumerate(self.whitenings):
            offsets[labels == label] = offsets[labels == label] @ whitening.T
        return offsets

    @cached_property
    def model(self) -> Mixture:
        return Mixture.of(self.shares, self.means, self.whitenings)


class Fit(NamedTuple):
    components: Components
    likelihood: float  # The mean logarithm, but for a constant.
    belonging: Floats  # The part of each entry in each component, a row for each component.


def of_labels(sample: Sample, labels: Ints, is_full: bool) -> Components:
    return maximised(sample, (np.unique(labels)[:, None] == labels).astype(float), is_full)


def maximised(sample: Sample, belonging: Floats, is_full: bool) -> Components:
    k, width = len(belonging), sample.mean.shape[1]
    shares, means, within = np.empty(k), np.empty((k, width)), np.empty((k, width))
    between = np.empty((k, width, width) if is_full else (k, width))
    for component, parts in enumerate(belonging):
        rows = np.flatnonzero(parts >= _FAINT * parts.max())
        weights = np.maximum(parts[rows], 1e-100) * sample.shares[rows]
        shares[component] = weights.sum()
        weights /= shares[component]
        offsets = sample.mean.take(rows, axis=0)
        means[component] = weights @ offsets
        offsets -= means[component]
        within[component] = weights @ sample.variance.take(rows, axis=0)
        between[component] = (offsets.T * weights) @ offsets if is_full else weights @ offsets**2
    doubt = (sample.row_share / (shares + sample.row_share))[:, None]
    if not is_full:
        usual = sample.usual.diagonal() if sample.usual.ndim == 2 else sample.usual
        variances = (1 - doubt) * (between + within) + doubt * usual
        return Components(shares, means, variances + sample.floor)
    covariances = (1 - doubt[:, None]) * (between + _slanted(within, between))
    covariances += doubt[:, None] * sample.usual
    diagonal = np.einsum("kjj->kj", covariances)
    diagonal += sample.floor + 1e-10 * diagonal
    return Components(shares, means, covariances)


def _slanted(within: Floats, between: Floats) -> Floats:
    """The scatter inside the entries, of which they keep only the diagonal.

    It is taken to slant as the entries' centres do, though less, since entries are rounder.
    """
    if not within.any():
        return np.zeros_like(between)
    values, vectors = np.linalg.eigh(between)
    values = (values.clip(0) + 1e-12 * within.sum(axis=1, keepdims=True) + 1e-200) ** _SLANT
    shape = (vectors * values[:, None]) @ vectors.transpose(0, 2, 1)
    scales = np.sqrt(within / shape.diagonal(0, 1, 2))
    return shape * scales[:, None] * scales[:, :, None]


def expected(sample: Sample, components: Components) -> Fit:
    scores = components.model.scores(sample.mean)
    scores -= spreads(sample, components) / 2
    likelihoods = normalise(scores)
    return Fit(components, float((sample.shares * likelihoods).sum()), scores)


def normalise(scores: Floats) -> Floats:
    """Turn each entry's scores into its parts in the components, and give its log-likelihood."""
    top = scores.max(axis=0)
    scores -= top
    np.exp(scores.clip(-100, out=scores), out=scores)
    totals = scores.sum(axis=0)
    scores /= totals
    return top + np.log(totals)


def spreads(sample: Sample, components: Components) -> Floats:
    """What each entry's own spread adds to its rows' squared distance from each component."""
    variances = components.covariances
    variances = variances.diagonal(0, 1, 2) if components.is_full else variances
    # Not a matrix product, whose threads would go on spinning beside ours.
    return np.einsum("kj,ij->ki", 1 / variances, sample.variance)


def settled(sample: Sample, components: Components, steps: int, tolerance: float) -> Fit:
    fit, before = expected(sample, components), -math.inf
    for _ in range(steps):
        if fit.likelihood - before <= tolerance:
            break
        before = fit.likelihood
        fit = expected(sample, maximised(sample, fit.belonging, components.is_full))
    return fit


def merged(components: Components, k: int) -> Components:
    """With k left, by joining the pairs that lose the least likelihood (Runnalls's bound)."""
    parts = components.shares.copy(), components.means.copy(), components.covariances.copy()
    shares, means, covariances = parts
    alive = np.ones(components.k, bool)

    def log_volumes(of: Floats) -> Floats:
        return np.linalg.slogdet(of)[1] if components.is_full else np.log(of).sum(axis=1)

    def unions(a: Ints, b: Ints) -> tuple[Floats, Floats, Floats]:
        part = (shares[b] / (shares[a] + shares[b]))[:, None]
        gaps = means[b] - means[a]
        mean, scatter = means[a] + part * gaps, gaps**2
        if components.is_full:
            part, scatter = part[:, None], gaps[:, None] * gaps[:, :, None]
        mixed = (1 - part) * (covariances[a] + part * scatter) + part * covariances[b]
        return shares[a] + shares[b], mean, mixed

    own, costs = shares * log_volumes(covariances), np.full((components.k,) * 2, np.inf)

    def price(a: int, others: Ints) -> None:
        share, _, covariance = unions(np.full(len(others), a), others)
        costs[a, others] = costs[others, a] = share * log_volumes(covariance) - own[a] - own[others]

    for a in range(1, components.k):
        price(a, np.arange(a))
    for _ in range(components.k - k):
        a, b = divmod(int(costs.argmin()), components.k)
        (shares[a],), (means[a],), (covariances[a],) = unions(np.array([a]), np.array([b]))
        own[a] = shares[a] * log_volumes(covariances[a : a + 1])[0]
        alive[b], costs[b], costs[:, b] = False, np.inf, np.inf
        price(a, np.flatnonzero(alive & (np.arange(components.k) != a)))
    return Components(*(part[alive] for part in parts))
