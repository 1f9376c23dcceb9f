"""Fewer prototypes that label every entry the same.

Past a few dimensions nothing spares a row the comparison with every prototype, so it pays to
merge the entries inside a cluster. Those on its borders stay as they are.
"""

from dataclasses import replace

import numpy as np

from birchdb.arrays import Floats
from birchdb.methods.interface import Clustering, Entries, Prototypes
from birchdb.methods.shared.nearest import nearest
from birchdb.methods.shared.shapes import clustering_by_entries
from birchdb.methods.shared.sums import merge_entries

_CELLS = 128
_ROUNDS = 8


def thinned(entries: Entries, clustering: Clustering, spacing: Floats) -> Clustering:
    """The clustering as it is, where that would not halve its prototypes."""
    labels, noise, own = clustering.labels, clustering.is_outlier, np.arange(len(entries))
    members = np.flatnonzero(~noise)
    seeds = entries.mean[members[:: -(-len(members) // _CELLS)]]
    cells = labels * len(seeds) + nearest(entries.mean, seeds)[0]
    alone = np.zeros(len(entries), bool)
    for _ in range(_ROUNDS):
        # Noise needs a prototype only where it would pass for a member without one.
        kept = alone | ~noise
        keys = np.where(alone, -1 - own, cells)[kept]
        _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        if len(firsts) > len(entries) / 2:
            break
        merged, firsts = merge_entries(entries[kept], groups, len(firsts)), own[kept][firsts]
        model = clustering_by_entries(merged, labels[firsts], spacing[firsts], noise[firsts]).model
        assert isinstance(model, Prototypes)
        index, distances = nearest(entries.mean, model.prototypes)
        found = model.labels[index]
        is_wrong = ((distances > model.limits[index]) != noise) | ((found != labels) & ~noise)
        if not is_wrong.any():
            return replace(clustering, labels=found, model=model)
        alone |= is_wrong
    return clustering
