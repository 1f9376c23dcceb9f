"""Phase 2 on a copy: many CFs summarised in fewer, in bounded memory."""

from collections.abc import Iterable

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.cf.features import Features
from birchdb.tree.engine import CFTree
from birchdb.tree.settings import TreeSettings

_HEADROOM = 1.25  # The last merges are then chosen with all the data in view.


def condensed(
    chunks: Iterable[Features], metric: Floats, max_entries: int
) -> tuple[Features, Ints]:
    """At most `max_entries` CFs, and the row among them that each given CF went into."""
    tree = CFTree(TreeSettings(len(metric), max_entries=int(_HEADROOM * max_entries)))
    tree.state.measure_by(metric, 0.0)
    holders = [tree.insert_features(chunk, want_ids=True) for chunk in chunks]
    if tree.n_entries > max_entries:
        tree.condense(max_entries)
    ids, features = tree.entries()
    order = np.argsort(ids)
    held_by = tree.current_ids(np.concatenate([ids[:0], *holders]))
    return features, order[np.searchsorted(ids[order], held_by)]
