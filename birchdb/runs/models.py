"""A run's model, as it labels rows and as it is stored."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from birchdb.arrays import Flags, Floats, Ints
from birchdb.errors import CorruptionError
from birchdb.handle.open_tree import Access
from birchdb.methods.shared.nearest import nearest
from birchdb.store.db import bulk
from birchdb.store.runs import RunRecord
from birchdb.store.schema import tables


class Labels(NamedTuple):
    cluster_ids: Ints  # -1 for a skipped row.
    distances: Floats
    is_outlier: Flags


class Labeller(Protocol):
    def label(self, values: Any) -> Labels: ...

    def columns(self) -> dict[str, Any]:
        """Its rows in birchdb_prototypes."""


@dataclass(frozen=True)
class NearestPrototype:
    prototypes: Floats  # In scaled units.
    cluster_ids: Ints
    limits: Floats
    origin: Floats
    factors: Floats

    @classmethod
    def stored(cls, run: RunRecord, cluster_ids: Any, limits: Any, vectors: Any) -> Self:
        origin, factors = np.array(run.origin), np.array(run.factors)
        prototypes = bulk.decode_blobs(vectors, len(origin))
        return cls(prototypes, np.array(cluster_ids), np.array(limits), origin, factors)

    def nearest(self, values: Any) -> tuple[Ints, Floats]:
        return nearest(values, self.prototypes, self.origin, self.factors)

    def label(self, values: Any) -> Labels:
        index, distances = self.nearest(values)
        return Labels(self.ids_of(index), distances, distances > self.limits[index])

    def ids_of(self, index: Ints) -> Ints:
        return np.append(self.cluster_ids, -1)[index]

    def columns(self) -> dict[str, Any]:
        vectors = bulk.encode_blobs(self.prototypes)
        return {"cluster_id": self.cluster_ids, "outlier_distance": self.limits, "vector": vectors}


def load_labeller(access: Access, run: RunRecord) -> Labeller:
    names = ("cluster_id", "outlier_distance", "vector")
    columns = access.runs.columns(tables.prototypes, run.run_id, names)
    if not columns[0]:
        raise CorruptionError(f"the model of run {run.run_id} is missing; cluster the tree again")
    if access.record.shape.is_numeric:
        return NearestPrototype.stored(run, *columns)
    from birchdb.runs.sample import SampleVote

    return SampleVote.stored(run, columns[0], columns[2])
