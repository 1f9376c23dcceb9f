"""Labelling a row by its nearest prototype: a centre, a medoid, an entry or a representative."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.methods.models.interface import Fitting, Labels, ModelRows


@dataclass(frozen=True)
class NearestPrototype:
    prototypes: Floats  # In scaled units.
    cluster_ids: Ints
    limits: Floats
    origin: Floats
    factors: Floats

    def nearest(self, values: Any) -> tuple[Ints, Floats]:
        from birchdb.methods.shared.districts import nearest_of_many

        return nearest_of_many(values, self.prototypes, self.origin, self.factors)

    def label(self, values: Any) -> Labels:
        index, distances = self.nearest(values)
        return Labels(self.ids_of(index), distances, distances > self.limits[index])

    def ids_of(self, index: Ints) -> Ints:
        return np.append(self.cluster_ids, -1)[index]

    def to_rows(self) -> ModelRows:
        vectors = [row.tobytes() for row in self.prototypes.astype("<f8")]
        return ModelRows(self.cluster_ids, self.limits, vectors)

    @classmethod
    def from_rows(cls, rows: ModelRows, run: Fitting) -> Self:
        origin, factors = np.array(run.origin), np.array(run.factors)
        if any(not isinstance(each, bytes) or len(each) != 8 * len(origin) for each in rows.vector):
            raise ValueError(f"has a vector without {len(origin)} values")
        prototypes = np.frombuffer(bytearray().join(rows.vector), "<f8").reshape(-1, len(origin))
        return cls(prototypes, rows.cluster_id, rows.outlier_distance, origin, factors)
