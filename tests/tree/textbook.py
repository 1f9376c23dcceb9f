"""BIRCH as the paper tells it, slowly. An entry is a list of row numbers."""

from itertools import combinations

import numpy as np
from scipy.spatial.distance import cdist, pdist


class Node:
    def __init__(self, items, is_leaf):
        self.items, self.is_leaf = items, is_leaf


def rows_in(item):
    return [row for part in item.items for row in rows_in(part)] if isinstance(item, Node) else item


class Textbook:
    def __init__(self, points, settings):
        self.points, self.settings, self.root = points, settings, Node([], True)

    def distance(self, one, other):
        a, b = self.points[rows_in(one)], self.points[rows_in(other)]
        step = a.mean(axis=0) - b.mean(axis=0)
        match self.settings.distance:
            case "d0":
                return step @ step
            case "d1":
                return np.abs(step).sum() ** 2
            case "d2":
                return cdist(a, b, "sqeuclidean").mean()
            case "d3":
                return pdist(np.vstack([a, b]), "sqeuclidean").mean()
        return len(a) * len(b) / (len(a) + len(b)) * (step @ step)

    def absorbs(self, entry, row):
        union = self.points[[*entry, row]]
        gap = np.linalg.norm(self.points[entry].mean(axis=0) - self.points[row])
        size = {
            "radius": np.sqrt(union.var(axis=0).sum()),
            "diameter": np.sqrt(pdist(union, "sqeuclidean").mean()),
            "centroid": gap,
        }[self.settings.absorb]
        return size <= self.settings.threshold and gap <= 3 * self.settings.threshold

    def capacity(self, node):
        return self.settings.leaf_size if node.is_leaf else self.settings.branching

    def split(self, node):
        a, b = max(combinations(node.items, 2), key=lambda pair: self.distance(*pair))
        rest = [item for item in node.items if item is not a and item is not b]
        rest.sort(key=lambda item: self.distance(item, a) - self.distance(item, b))
        nearer_a = 1 + sum(self.distance(item, a) < self.distance(item, b) for item in rest)
        cut = np.clip(nearer_a, len(node.items) - self.capacity(node), self.capacity(node))
        ordered = [a, *rest, b]
        return [Node(ordered[:cut], node.is_leaf), Node(ordered[cut:], node.is_leaf)]

    def insert(self, row):
        self.descend(self.root, row)
        if len(self.root.items) > self.capacity(self.root):
            self.root = Node(self.split(self.root), False)

    def descend(self, node, row):
        closest = min(node.items, key=lambda item: self.distance(item, [row]), default=None)
        if node.is_leaf:
            if closest and self.absorbs(closest, row):
                closest.append(row)
            else:
                node.items.append([row])
            return
        self.descend(closest, row)
        if len(closest.items) > self.capacity(closest):
            halves = self.split(closest)
            node.items = [item for item in node.items if item is not closest] + halves
            if len(node.items) <= self.capacity(node):
                self.refine(node, halves)

    def refine(self, node, halves):
        a, b = min(combinations(node.items, 2), key=lambda pair: self.distance(*pair))
        if [a, b] != halves:
            merged = Node(a.items + b.items, a.is_leaf)
            parts = self.split(merged) if len(merged.items) > self.capacity(merged) else [merged]
            node.items = [item for item in node.items if item not in (a, b)] + parts

    def shape(self, item=None):
        item = item or self.root
        return frozenset(map(self.shape, item.items) if isinstance(item, Node) else item)
