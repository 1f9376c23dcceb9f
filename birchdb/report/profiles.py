"""What sets each cluster, and each outlier, apart from the rest."""

from typing import NamedTuple

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.report import words
from birchdb.report.snapshot import Snapshot

_NOTABLE = 0.25  # In standard deviations, as are the keys below.
_DEGREES = {4.0: "extremely ", 1.5: "very ", 0.5: "", 0.0: "slightly "}
_MOST_TRAITS = 5
_IN_HEADLINE = 3


class Trait(NamedTuple):
    name: str
    value: str
    usual: str
    deviations: float
    phrase: str


class Stray(NamedTuple):
    n: float
    cluster_id: int
    traits: list[Trait]


class Profiles:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.mean = snapshot.total.mean.ravel()
        self.spread = np.sqrt(snapshot.total.variance).ravel()
        self._varies = (self.spread > 0) & (snapshot.factors > 0)
        # A frozen scale may be out of date. Without one, gaps count in their own units, as they do
        # in the clustering, or else the rarest pixel of an image would say the most about it.
        self._importance = snapshot.factors
        if snapshot.is_standardised:
            self._importance = np.divide(
                1, self.spread, snapshot.factors.copy(), where=self._varies
            )
        # With so few columns, many clusters would share the words "high" and "low".
        self._is_tiny = snapshot.is_numeric and len(self.mean) <= 2

    def value(self, column: int, value: float) -> str:
        if self._snapshot.is_numeric:
            return words.number(value, self.spread[column])
        return words.percent(round(value, 9))

    def deviations(self, means: Floats) -> Floats:
        """How many standard deviations from the overall mean; 0 in a column that never varies."""
        return (means - self.mean) / np.where(self._varies, self.spread, np.inf)

    def telling_columns(self, most: int) -> Ints:
        """Those in which the clusters differ most, or without clusters, those that vary most."""
        cores, spread = self._snapshot.clusters.cores, self.spread
        if len(cores) > 1 and cores.n.any():
            spread = np.sqrt(np.average((cores.mean - self.mean) ** 2, axis=0, weights=cores.n))
        elif self._snapshot.is_numeric and len(spread) <= most:
            return np.arange(len(spread))
        return np.argsort(-spread * self._importance, kind="stable")[:most]

    def traits(self, rank: int) -> list[Trait]:
        cores = self._snapshot.clusters.cores
        if len(cores) == 1 or not cores.n[rank]:
            return []
        return self._traits(
            cores.mean[rank], self.mean, _MOST_TRAITS, 0 if self._is_tiny else _NOTABLE
        )

    def headline(self, traits: list[Trait]) -> str:
        """`Very high spend and visits; low age`."""
        if not traits:
            return "Close to the overall average"
        if self._is_tiny:
            return "; ".join(f"{trait.name} around {trait.value}" for trait in sorted(traits))
        names: dict[str, list[str]] = {}
        for trait in traits[:_IN_HEADLINE]:
            names.setdefault(trait.phrase, []).append(trait.name)
        text = "; ".join(f"{phrase} {words.listing(each)}" for phrase, each in names.items())
        return text[0].upper() + text[1:]

    def strays(self, most: int) -> list[Stray]:
        """The outlying entries that are farthest from their clusters."""
        snapshot = self._snapshot
        features, cluster_ids, _ = snapshot.strays
        if not len(features):
            return []
        centres = snapshot.clusters.cores.mean[[snapshot.rank_of[i] for i in cluster_ids.tolist()]]
        distances = np.linalg.norm((features.mean - centres) * snapshot.factors, axis=1)
        strays = []
        for i in np.argsort(-distances, kind="stable")[:most]:
            traits = self._traits(features.mean[i], centres[i], 2, 0)
            marked = [t for t in traits if abs(t.deviations) >= abs(traits[0].deviations) / 4]
            strays.append(Stray(features.n[i], cluster_ids[i], marked))
        return strays

    def _traits(self, values: Floats, usual: Floats, most: int, least: float) -> list[Trait]:
        snapshot = self._snapshot
        gaps = (values - usual) * self._importance
        with np.errstate(divide="ignore", invalid="ignore"):
            deviations = np.where(gaps != 0, (values - usual) / self.spread, 0)
        # That rows lack an item says less about them than that they have one.
        weights = np.abs(gaps) if snapshot.is_numeric else np.maximum(gaps, -gaps / 2)
        notable = np.flatnonzero(np.abs(deviations) > least)
        return [
            Trait(
                words.shown(snapshot.names[column]),
                self.value(column, values[column]),
                self.value(column, usual[column]),
                float(deviations[column]),
                self._phrase(values[column], deviations[column]),
            )
            for column in notable[np.argsort(-weights[notable], kind="stable")[:most]]
        ]

    def _phrase(self, value: float, deviations: float) -> str:
        if self._snapshot.is_numeric:
            degree = next(word for least, word in _DEGREES.items() if abs(deviations) >= least)
            return degree + ("high" if deviations > 0 else "low")
        if deviations < 0:
            return "seldom" if value < 0.2 else "less often"
        return "nearly always" if value >= 0.9 else "mostly" if value > 0.5 else "more often"
