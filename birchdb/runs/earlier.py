"""The published run as seen from today's leaves, for a method that carries its clusters on."""

from dataclasses import replace

import numpy as np

from birchdb.cf.features import Features
from birchdb.methods.interface import Earlier
from birchdb.methods.models.mixture import Mixture
from birchdb.methods.models.prototypes import NearestPrototype
from birchdb.methods.shared.nearest import nearest
from birchdb.runs.draft import Predecessor
from birchdb.summaries.cf_leaves import CFLeaves
from birchdb.summaries.leaves import Leaves


def earlier_of(before: Predecessor, leaves: Leaves, method: str) -> Earlier | None:
    """None unless that run was made by the same method, or by the k-means that auto follows."""
    run, model = before.run, before.model
    if not (
        run
        and (run.method, method) in {(method, method), ("kmeans", "auto")}
        and isinstance(model, NearestPrototype | Mixture)
    ):
        return None
    assert isinstance(leaves, CFLeaves)
    then = replace(leaves.encoding, states=run.encoding)
    means = then.recoded(leaves.features, leaves.encoding)[0].mean
    ids = model.label(means).cluster_ids
    scores = model.scores(means).T if isinstance(model, Mixture) else None
    centers = model.means if isinstance(model, Mixture) else model.prototypes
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
    points = np.tile(model.origin, (len(centers), 1))
    if then != leaves.encoding:  # A prototype lacks the values behind its logarithms.
        points = means[nearest(centers, (means - model.origin) * model.factors)[0]]
    used = np.flatnonzero(model.factors)
    points[:, used] = centers[:, used] / model.factors[used] + model.origin[used]
    points = leaves.encoding.recoded(Features.of_points(points), then)[0].mean
    prototypes = (points - leaves.origin) * leaves.factors
    return Earlier(np.unique(ids, return_inverse=True)[1], held, prototypes, run.structure, scores)
