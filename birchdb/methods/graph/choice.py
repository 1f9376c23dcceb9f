"""Which communities to keep, each at its own resolution."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.methods.graph.survey import Survey
from birchdb.methods.shared.overlap import hosts, totals, without_gaps

_FEW_ENTRIES = 10  # So few make a cluster only if there is evidence for it.
_COARSER = 0.12
_FEW_CLUSTERS = 5
_AS_GOOD = 0.93  # Of levels that are about as good, the finest is best.
_PRICE_STEPS = 16


class Groups(NamedTuple):
    labels: Ints
    evidence: Floats  # For each cluster; 0 is what chance gives.
    shares: Floats

    @classmethod
    def of(cls, survey: Survey, labels: Ints) -> "Groups":
        return cls(labels, survey.evidence_for(labels), totals(labels, survey.shares))

    @property
    def k(self) -> int:
        return len(self.shares)

    @property
    def worth(self) -> float:
        """The information in the labels, counted as far as the evidence bears it out."""
        return float(_information(self.shares) @ self.evidence)

    @property
    def clarity(self) -> float:
        """The mean evidence."""
        return self.worth / float(_information(self.shares).sum()) if self.k > 1 else 0.0


def _information(shares: Floats) -> Floats:
    return shares * np.abs(np.log(shares))


class Ladder:
    """The levels' communities as a tree: each belongs to the coarser one that holds most of it."""

    def __init__(self, survey: Survey) -> None:
        self.survey, levels = survey, survey.levels
        self._parents = [hosts(a, b, survey.shares)[0] for a, b in pairwise(levels)]
        self._evidence = [survey.evidence_at(level) for level in range(len(levels))]
        shares = [totals(labels, survey.shares) for labels in levels]
        # Among many clusters, joining two costs little information, and related groups hold
        # together well. So whatever is coarser than the level that is best as a whole, by a
        # measure that favours no number of clusters, needs more evidence or valleys around it.
        wholes = [(np.sqrt(s) - s) @ found for s, found in zip(shares, self._evidence, strict=True)]
        best = int(np.argmax(np.array(wholes) >= _AS_GOOD * max(wholes)))
        step = _COARSER * max(_information(shares[best]).sum() - np.log(_FEW_CLUSTERS), 0)
        self._worth = [
            _information(shares[at])
            * (self._evidence[at] - step * max(at - best, 0) * ~survey.are_basins(labels))
            for at, labels in enumerate(levels)
        ]

    def best(self) -> Groups:
        """The communities of the greatest total worth."""
        labels, evidence = self._cut(0)
        survey, chosen = self.survey, labels >= 0
        members = np.bincount(labels[chosen], minlength=len(evidence))
        weights = np.bincount(labels[chosen], survey.entries.n[chosen], len(evidence))
        stays = (weights > survey.least) & ((members >= _FEW_ENTRIES) | (evidence > 0))
        labels[~stays[labels]] = -1
        tidy = survey.tidied(labels)
        source = hosts(tidy, labels + 1, survey.shares)[0] - 1
        return Groups(tidy, evidence[source], totals(tidy, survey.shares))

    def exactly(self, k: int) -> Ints:
        """The best k: at a price for each cluster that leaves at least k, and merged down."""
        survey = self.survey

        def at(price: float) -> Ints:
            labels = self._cut(price)[0]
            weights = np.bincount(labels + 1, survey.entries.n)
            return survey.tidied(np.where(weights[labels + 1] > survey.least, labels, -1))

        low, high = -10.0, 10.0  # Prices are spaced by the hyperbolic sine.
        labels = np.arange(len(survey.entries))
        for _ in range(_PRICE_STEPS):
            middle = (low + high) / 2
            trial = at(np.sinh(middle) / 10_000)
            if trial.max() + 1 < k:
                high = middle
            else:
                low, labels = middle, trial
        return _merged_down(survey, labels, k)

    def _cut(self, price: float) -> tuple[Ints, Floats]:
        """Each entry's chosen community, or -1 between them, and the communities' evidence."""
        best = self._worth[0] - price
        taken = [np.ones(len(best), bool)]
        for parents, worth in zip(self._parents, self._worth[1:], strict=True):
            below = np.bincount(parents, best, len(worth))
            taken.append(worth - price >= below)
            best = np.maximum(below, worth - price)
        labels, evidence = np.full(len(self.survey.entries), -1), np.empty(0)
        undecided = np.ones(len(best), bool)
        for level in reversed(range(len(taken))):
            members, chosen = self.survey.levels[level], undecided & taken[level]
            joining = chosen[members] & (labels < 0)
            labels[joining] = len(evidence) + (np.cumsum(chosen) - 1)[members[joining]]
            evidence = np.append(evidence, self._evidence[level][chosen])
            undecided = (undecided & ~chosen)[self._parents[level - 1]] if level else undecided
        return labels, evidence


def _merged_down(survey: Survey, labels: Ints, k: int) -> Ints:
    """Join the clusters that are most closely linked for their size; if none is, the nearest."""
    while (extra := int(labels.max()) + 1 - k) > 0:
        network = survey.network.contracted(labels)
        source, target = network.source, network.target
        if not len(source):
            lightest = np.bincount(labels, survey.shares).argmin()
            closest = hosts(
                labels, survey.filled(np.where(labels == lightest, -1, labels)), survey.shares
            )
            labels = closest[0][labels]
            continue
        ties = network.weight / (network.volume[source] * network.volume[target])
        into, busy = np.arange(extra + k), set[int]()
        for edge in np.argsort(-ties, kind="stable")[: max(extra // 4, 1)].tolist():
            pair = int(source[edge]), int(target[edge])
            if busy.isdisjoint(pair):
                busy.update(pair)
                into[pair[0]] = pair[1]
        labels = without_gaps(into[labels])
    return labels
