"""`gmm`: a Gaussian mixture, whose size and form of covariance are chosen by BIC unless given."""

from __future__ import annotations

import logging
import math
from dataclasses import replace

import numpy as np

from birchdb.arrays import Flags, Floats, Ints
from birchdb.errors import InvalidValueError
from birchdb.methods.interface import Clustering, Entries, Prototypes, Request
from birchdb.methods.kmeans import method as kmeans
from birchdb.methods.kmeans.search import start
from birchdb.methods.mixture import em
from birchdb.methods.mixture.em import Components, Fit, Sample
from birchdb.methods.models.mixture import Mixture
from birchdb.methods.shared.choose_k import count_distinct, require_distinct
from birchdb.methods.shared.outliers import trim
from birchdb.methods.shared.row_limits import fences
from birchdb.methods.shared.sizes import row_weight

_MOST_FULL_VALUES = 2**25  # In all the covariances: 270 MB for each copy.
_MOST_CELLS = 2**25  # Components times entries.
_MOST_MERGING = 2**28  # Multiplications to price every pair of components.
_ROUGH, _FINE = 3e-3, 1e-4  # Gains in the mean log-likelihood that end the iteration.
_CLEAR_GAIN = 0.04  # What a fresh solution must gain to replace the last run's.
_FLOOR = 1e-5  # Of a column's variance within clusters.
_FLOOR_OF_REPEATS = 0.25  # Or a component would gain without end by sitting on one value.
_CERTAIN = 0.999
_SPARE = 8
_PATIENCE = 4


def cluster(entries: Entries, request: Request) -> Clustering:
    is_outlier, labels, centers = _by_kmeans(entries, request)
    request = replace(request, earlier=request.earlier and request.earlier.of(~is_outlier))
    search = _Search(entries[~is_outlier], labels, centers, request)
    found = [search.best(is_full) for is_full in search.forms()]
    fit, scores = max(found, key=lambda each: search.score(each[0]))
    if len(found) > 1:
        form = "full" if fit.components.is_full else "diagonal"
        logging.getLogger("birchdb").info(f"gmm chose {form} covariances")
    return replace(search.clustering(fit, entries, is_outlier), k_scores=scores)


def _by_kmeans(entries: Entries, request: Request) -> tuple[Flags, Ints, Floats]:
    """The outliers, and the labels and centres of the rest. For a given k, rough ones will do."""
    if request.k is not None:
        require_distinct(entries, request.k)
        random = np.random.default_rng(request.seed)
        is_outlier, rough = trim(entries, request.k, random, request.options.get("min_size"))
        return is_outlier, rough.labels, rough.centers
    found = kmeans.cluster(entries, request)
    assert isinstance(found.model, Prototypes)
    return found.is_outlier, found.labels[~found.is_outlier], found.model.prototypes


class _Search:
    """From k-means' clusters, from many small components merged, and from the last run's."""

    def __init__(
        self,
        entries: Entries,
        labels: Ints,
        centers: Floats,
        request: Request,
    ) -> None:
        self.entries, self.labels, self.request = entries, labels, request
        self.k = len(centers)
        if self.k * len(entries) > _MOST_CELLS:
            raise InvalidValueError(
                f"gmm fits at most {_MOST_CELLS // len(entries):,} components to "
                f"{len(entries):,} entries, not {self.k:,}; use kmeans"
            )
        by_column = entries.column_ssd
        if by_column is None:
            by_column = np.outer(entries.ssd / centers.shape[1], np.ones(centers.shape[1]))
        varies = (entries.mean != entries.mean[0]).any(axis=0) | by_column.any(axis=0)
        self.columns = np.flatnonzero(varies if varies.any() else ~varies)
        self.width, mean = len(self.columns), entries.mean.take(self.columns, axis=1)
        shares = entries.n / entries.n.sum()
        variance = by_column.take(self.columns, axis=1) / entries.n[:, None]
        offsets = mean - centers[:, self.columns][labels]
        usual = shares @ (offsets**2 + variance)
        whole = shares @ ((mean - shares @ mean) ** 2 + variance)
        floor = np.maximum(usual, np.minimum(whole, usual.mean() or np.inf))
        floor[floor == 0] = floor.max() or 1
        self.unit = math.sqrt(floor.mean())
        floor *= np.where(_repeat_values(mean), _FLOOR_OF_REPEATS, _FLOOR)
        if any(self.forms()):
            usual = np.einsum("ij,ik->jk", offsets * shares[:, None], offsets) + np.diag(
                shares @ variance
            )
        row_share = min(row_weight(entries) / entries.n.sum(), 1 / len(entries))
        variance, usual, floor = (each / self.unit**2 for each in (variance, usual, floor))
        self.sample = Sample(shares, mean / self.unit, variance, row_share, usual, floor)

    def forms(self) -> list[bool]:
        """Whether the covariances are full. That is tried unasked if the entries can tell."""
        asked = self.request.options["covariance"]
        if asked == "auto":
            can_tell = 1 < self.width < len(self.entries) / self.k and self.width <= 100
            return [False, True] if can_tell else [False]
        if asked == "full" and self.k * self.width**2 > _MOST_FULL_VALUES:
            raise InvalidValueError(
                f"{self.k:,} full covariances of {self.width:,} features are too large; "
                "use covariance diagonal"
            )
        return [asked == "full"]

    def score(self, fit: Fit) -> float:
        """Minus half the BIC, for each entry: a million rows tell no more than their entries."""
        count = max(len(self.entries), 2)
        return fit.likelihood - fit.components.n_parameters * math.log(count) / (2 * count)

    def best(self, is_full: bool) -> tuple[Fit, dict[int, float]]:
        first = self._from_labels(self.labels, is_full)
        # Components that share no rows cut through no group, so there is nothing to mend.
        certainty = (self.sample.shares * first.belonging.max(axis=0)).sum()
        is_clean = self.request.k is not None and certainty > _CERTAIN
        fits = {self.k: [first]}
        for fit in [] if is_clean else self._descent(is_full):
            fits.setdefault(fit.components.k, []).append(fit)
        best = {k: max(each, key=self.score) for k, each in sorted(fits.items())}
        scores = {k: self.score(fit) for k, fit in best.items()}
        fit = best[max(scores, key=scores.__getitem__)]
        fit = em.settled(self.sample, fit.components, 200, _FINE)
        if (held := self._resumed(is_full)) and self.score(held) > self.score(fit) - _CLEAR_GAIN:
            fit = held
        if self.request.k is not None:
            return fit, {}
        scores[fit.components.k] = max(*scores.values(), self.score(fit)) + 1e-9
        return fit, scores

    def _range(self) -> tuple[int, int]:
        if self.request.k is not None:
            return self.k, self.k
        return self.request.k_range or (1, _MOST_CELLS // len(self.entries))

    def _from_labels(self, labels: Ints, is_full: bool) -> Fit:
        return em.settled(self.sample, em.of_labels(self.sample, labels, is_full), 30, _ROUGH)

    def _resumed(self, is_full: bool) -> Fit | None:
        """The last run's mixture, moved only as far as clearly pays, so that rows stay put."""
        (low, high), earlier = self._range(), self.request.earlier
        if not earlier or earlier.scores is None:
            return None
        belonging = earlier.scores.T[np.unique(earlier.scores.argmax(axis=1))]
        if not low <= len(belonging) <= high:
            return None
        em.normalise(belonging)
        fit = em.expected(self.sample, em.maximised(self.sample, belonging, is_full))
        moved = em.settled(self.sample, fit.components, 30, _ROUGH)
        fit = moved if moved.likelihood > fit.likelihood + _CLEAR_GAIN else fit
        return fit if _is_used(fit) else None

    def _descent(self, is_full: bool) -> list[Fit]:
        """Fits within the range, on the way down from too many components."""
        (low, high), fits = self._range(), []
        top = min(high, 2 * self.k + _SPARE)
        cells = min(2 * self.k + _SPARE * (1 if low == high else 2), len(self.entries) // 4)
        cells = count_distinct(self.entries, min(cells, _MOST_CELLS // len(self.entries)))
        if cells < low or cells**2 * (self.width ** (3 if is_full else 1) + 64) > _MOST_MERGING:
            return []
        labels = start(self.entries, cells, np.random.default_rng(self.request.seed)).labels
        fit = em.settled(self.sample, em.of_labels(self.sample, labels, is_full), 3, _ROUGH)
        while (k := fit.components.k) > low:
            k = max(min(k - 1 - k // 24, max(top, k * 3 // 4)), low)
            fit = em.settled(self.sample, em.merged(fit.components, k), 2, _ROUGH)
            if k <= high and _is_used(fit):
                fits.append(fit._replace(belonging=np.empty(0)))
                if k < self.k and max(fits[-_PATIENCE:], key=self.score) is not max(
                    fits, key=self.score
                ):
                    break
        return fits

    def clustering(self, fit: Fit, entries: Entries, is_outlier: Flags) -> Clustering:
        components = fit.components
        if not _is_used(fit):
            # A component that is nowhere the most probable would be a cluster without rows.
            components = em.of_labels(self.sample, self.labels, components.is_full)
        model = self._in_all_columns(components)
        labels = model.label(entries.mean).cluster_ids
        if not np.bincount(labels[~is_outlier], minlength=components.k).all():
            labels[~is_outlier] = self.labels
        own = labels[~is_outlier]
        inside = em.spreads(self.sample, components)[own, np.arange(len(own))]
        whitened = components.whitened(self.sample.mean, own)
        limits = fences(Entries(self.entries.n, whitened, inside * self.entries.n), whitened, own)
        return Clustering(labels, is_outlier, replace(model, limits=np.maximum(limits, 1)))

    def _in_all_columns(self, components: Components) -> Mixture:
        """A column that has not varied yet gets the usual spread in every component."""
        means = np.tile(self.entries.mean[0], (components.k, 1))
        means[:, self.columns] = components.means * self.unit
        if components.is_full:
            whitenings = np.tile(np.eye(means.shape[1]), (components.k, 1, 1))
            whitenings[:, self.columns[:, None], self.columns] = components.whitenings
        else:
            whitenings = np.ones_like(means)
            whitenings[:, self.columns] = components.whitenings
        return Mixture.of(components.shares, means, whitenings / self.unit)


def _repeat_values(means: Floats) -> Flags:
    """The columns in which a tenth of the entries have one value, as counts and flags do."""
    ordered, tenth = np.sort(means[:: -(-len(means) // 1000)], axis=0), min(len(means), 1000) // 10
    return (ordered[tenth + 1 :] == ordered[: -tenth - 1]).any(axis=0)


def _is_used(fit: Fit) -> bool:
    """Whether each component is the most probable one for some entry."""
    return bool(np.bincount(fit.belonging.argmax(axis=0), minlength=fit.components.k).all())
