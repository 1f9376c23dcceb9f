"""A read-only copy of the pages, under the attribute names of scikit-learn's own CF-tree."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from birchdb.arrays import Floats
from birchdb.cf.cells import ID, copy_features


@dataclass(eq=False, repr=False)
class Subcluster:
    n_samples_: float
    centroid_: Floats
    linear_sum_: Floats
    squared_sum_: float
    radius: float
    child_: Node | None


@dataclass(eq=False, repr=False)
class Node:
    is_leaf: bool
    centroids_: Floats
    subclusters_: list[Subcluster] = field(default_factory=list)
    prev_leaf_: Node | None = None
    next_leaf_: Node | None = None


def linked_nodes(pages: dict[int, Floats], root_id: int, chain: list[int]) -> tuple[Node, Node]:
    """The root, and an empty leaf that comes before the first one. `pages` holds cells by node."""
    features = {node_id: copy_features(cells) for node_id, cells in pages.items()}
    nodes = {node_id: Node(False, page.mean) for node_id, page in features.items()}
    for node_id, page in features.items():
        children = [nodes.get(-int(entry_id)) for entry_id in pages[node_id][:, ID]]
        radii = page.radius(np.ones(1))
        columns = page.n, page.mean, page.ls, page.ss.sum(axis=1), radii, children
        nodes[node_id].subclusters_ = [Subcluster(*row) for row in zip(*columns, strict=True)]
    root = nodes[root_id]
    start = previous = Node(True, root.centroids_[:0])
    for leaf in map(nodes.__getitem__, chain):
        leaf.is_leaf, leaf.prev_leaf_, previous.next_leaf_ = True, previous, leaf
        previous = leaf
    return root, start
