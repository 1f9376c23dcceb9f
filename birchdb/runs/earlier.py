"""The published run as seen from today's leaves, for a method that carries its clusters on."""

import numpy as np

from birchdb.methods.interface import Earlier
from birchdb.methods.models.prototypes import NearestPrototype
from birchdb.runs.draft import Predecessor
from birchdb.summaries.cf_leaves import CFLeaves
from birchdb.summaries.leaves import Leaves


def earlier_of(before: Predecessor, leaves: Leaves, method: str) -> Earlier | None:
    """None unless that run was made by the same method."""
    run, model = before.run, before.model
    if not (run and run.method == method and isinstance(model, NearestPrototype)):
        return None
    assert isinstance(leaves, CFLeaves)
    width = len(model.origin)  # Points may have gained coordinates since.
    ids = model.ids_of(model.nearest(leaves.features.mean[:, :width])[0])
    held = np.zeros(len(ids))
    places = np.searchsorted(
        leaves.entry_ids, before.entry_ids, sorter=(order := np.argsort(leaves.entry_ids))
    )
    entry = order[places.clip(max=len(order) - 1)]
    np.add.at(
        held,
        leaves.leaf_of_entry[entry],
        before.weights * (leaves.entry_ids[entry] == before.entry_ids),
    )
    points = np.tile(leaves.origin, (len(model.prototypes), 1))
    used = np.flatnonzero(model.factors)
    points[:, used] = model.prototypes[:, used] / model.factors[used] + model.origin[used]
    prototypes = (points - leaves.origin) * leaves.factors
    return Earlier(np.unique(ids, return_inverse=True)[1], held, prototypes, run.structure)
