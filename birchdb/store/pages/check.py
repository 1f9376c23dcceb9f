"""Every invariant of a tree's stored pages, checked in one pass over its rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from birchdb.arrays import Flags, Floats
from birchdb.cf.cells import ID, ROWS, WEIGHT, cell_width, features_of
from birchdb.cf.features import Features
from birchdb.store.db.transaction import Transaction
from birchdb.store.pages import page_rows
from birchdb.store.pages.page_head import Head, inspect_head
from birchdb.store.pages.page_rows import Entries
from birchdb.tree.page_arrays import LEVEL, NEXT, NODE, PREV
from birchdb.tree.pages import positions_in
from birchdb.tree.settings import TreeSettings

_TOLERANCE = 1e-9
_SSD_TOLERANCE = 1e-6
_LAST_DIGITS = 1e-11
_MOST_OF_A_KIND = 100


def check_pages(tx: Transaction, tree_id: int, settings: TreeSettings) -> list[str]:
    """Each fault with its place. Memory grows with the nodes, not with the leaf entries."""
    with np.errstate(all="ignore"):
        return _Check(tx, tree_id, settings).run()


class _Check:
    def __init__(self, tx: Transaction, tree_id: int, settings: TreeSettings) -> None:
        self._tx, self._tree_id, self._settings = tx, tree_id, settings
        self._faults: dict[str, list[str]] = {}
        self._unlisted: dict[str, int] = {}
        # Place 0 stands for no node: it gathers the set-aside entries.
        self._nodes = np.vstack([np.zeros(4, np.int64), page_rows.fetch_nodes(tx, tree_id)])
        self._report(
            "node {} has an impossible id", self._nodes[1:, NODE] < 1, self._nodes[1:, NODE]
        )
        self._nodes = self._nodes[(self._nodes[:, NODE] > 0) | (np.arange(len(self._nodes)) == 0)]
        self._ids, count = self._nodes[:, NODE].copy(), len(self._nodes)
        self._sums, self._claims = np.zeros((2, count, cell_width(settings.n_features)))
        self._counts, self._parents = np.zeros((2, count), np.int64)
        self._slot_sums = np.zeros((2, count))
        self._is_unreadable = np.zeros(count, bool)
        self._last_entry_id = 0

    def run(self) -> list[str]:
        head, unsound = inspect_head(self._tx, self._tree_id, self._settings.n_features)
        self._report("the tree has no head", np.array([head is None]))
        self._report("the head has an impossible {}", np.ones(len(unsound), bool), unsound)
        head = None if unsound else head
        self._scan(np.array(head.metric, np.float64) if head else None)
        self._check_pages()
        self._check_sums()
        self._check_chain()
        self._check_references()
        if head:
            self._check_head(head)
        faults = [fault for kind in self._faults.values() for fault in kind]
        unlisted = [(kind, n) for kind, n in self._unlisted.items() if n]
        return faults + [f"and {n:,} more like: {self._faults[kind][0]}" for kind, n in unlisted]

    def _report(self, template: str, is_faulty: Any, *details: Any) -> None:
        places = np.flatnonzero(is_faulty)
        listed = self._faults.setdefault(template, [])
        shown = places[: _MOST_OF_A_KIND - len(listed)]
        listed += [template.format(*(values[place] for values in details)) for place in shown]
        self._unlisted[template] = self._unlisted.get(template, 0) + len(places) - len(shown)

    def _scan(self, metric: Floats | None) -> None:
        tx, n_features = self._tx, self._settings.n_features
        query = page_rows.select_entries(tx, "TRUE", ", radius, diameter")
        for chunk in tx.stream(query, (self._tree_id,), page_rows.entries_per_chunk(n_features)):
            entries, rows, unreadable = page_rows.salvage_entries(tx, chunk, n_features)
            texts = [text for _, text in unreadable]
            self._report("{}", np.ones(len(texts), bool), texts)
            for row, _ in unreadable:
                if isinstance(row[4], int):
                    self._is_unreadable |= self._ids == row[4]
            if rows:
                self._gather(entries)
            if rows and metric is not None:
                self._check_sizes(entries.cells, metric, rows)

    def _check_sizes(self, cells: Floats, metric: Floats, rows: Sequence[Any]) -> None:
        features = features_of(cells)
        sizes = [[v if isinstance(v, float) else np.nan for v in row[8:]] for row in rows]
        radius = features.radius(metric)
        expected = np.column_stack([radius, radius * features.diameter_in_radii])
        is_wrong = ~np.isclose(sizes, expected, rtol=_SSD_TOLERANCE, atol=0).all(axis=1)
        self._report("entry {:.0f} has the wrong radius or diameter", is_wrong, cells[:, ID])

    def _gather(self, entries: Entries) -> None:
        ids = entries.cells[:, ID].astype(np.int64)
        self._last_entry_id = max(self._last_entry_id, int(ids.max()))
        homes, has_home = positions_in(self._ids, entries.owners)
        self._report("entry {} is an orphan: there is no node {}", ~has_home, ids, entries.owners)
        is_misplaced = has_home & ((self._nodes[homes, LEVEL] != 0) != (ids < 0))
        self._report("entry {} is of the wrong kind for its level", is_misplaced, ids)
        children, has_child = positions_in(self._ids, -ids)
        is_lost = (ids < 0) & ~has_child
        self._report("node {} points to node {}, which is missing", is_lost, entries.owners, -ids)
        is_link = has_home & has_child & (ids < 0)
        self._parents[children[is_link]] = homes[is_link]
        self._claims[children[is_link]] = entries.cells[is_link]

        cells, slots = entries.cells[has_home], entries.slots[has_home].astype(np.float64)
        touched, groups = np.unique(homes[has_home], return_inverse=True)
        self._counts[touched] += np.bincount(groups)
        self._slot_sums[:, touched] += np.bincount(groups, slots), np.bincount(groups, slots**2)
        sums = self._sums[touched]
        view = features_of(sums)
        added = view.plus(features_of(cells).grouped(groups, len(touched)))
        view.n[:], view.mean[:], view.ssd[:] = added.n, added.mean, added.ssd
        sums[:, ROWS] += np.bincount(groups, cells[:, ROWS])
        self._sums[touched] = sums

    def _check_pages(self) -> None:
        ids, levels, counts = self._ids[1:], self._nodes[1:, LEVEL], self._counts[1:]
        is_whole = ~self._is_unreadable[1:]
        capacities = np.where(levels > 0, self._settings.branching, self._settings.leaf_size)
        self._report("node {} has an impossible level", levels < 0, ids)
        self._report("node {} is empty", is_whole & (counts == 0), ids)
        self._report(
            "node {} has {} entries, and room for {}", counts > capacities, ids, counts, capacities
        )
        pairs = counts * (counts - 1) // 2
        is_numbered = (self._slot_sums[:, 1:] == [pairs, pairs * (2 * counts - 1) // 3]).all(axis=0)
        self._report("node {} has a slot missing or doubled", is_whole & ~is_numbered, ids)
        parents = self._nodes[self._parents[1:]]
        is_unbalanced = (parents[:, NODE] > 0) & (parents[:, LEVEL] != levels + 1)
        self._report(
            "the tree is out of balance: node {} is on level {}, under node {} on level {}",
            is_unbalanced,
            *(ids, levels, parents[:, NODE], parents[:, LEVEL]),
        )

    def _check_sums(self) -> None:
        step = page_rows.entries_per_chunk(self._settings.n_features)
        for start in range(0, len(self._ids), step):
            part = slice(start, start + step)
            claims, sums, parents = self._claims[part], self._sums[part], self._parents[part]
            is_equal = _are_close(features_of(claims), features_of(sums))
            is_equal &= np.isclose(claims[:, ROWS], sums[:, ROWS], rtol=_TOLERANCE, atol=0)
            self._report(
                "node {}'s entry for node {} is not that node's sum (weight {:.12g} for {:.12g})",
                (parents > 0) & ~is_equal & ~self._is_unreadable[part],
                *(self._ids[parents], self._ids[part], claims[:, WEIGHT], sums[:, WEIGHT]),
            )

    def _check_chain(self) -> None:
        nodes, ids = self._nodes, self._ids
        is_leaf = (nodes[:, LEVEL] == 0) & (ids > 0)
        self._report("inner node {} has a link", ~is_leaf & nodes[:, PREV:].any(axis=1), ids)
        for side, back, name in ((NEXT, PREV, "next"), (PREV, NEXT, "previous")):
            places, is_there = positions_in(ids, nodes[:, side])
            is_mutual = is_there & is_leaf[places] & (nodes[places, back] == ids)
            self._report(
                f"the leaf chain is broken: node {{}}'s {name} link, to {{}}, is not returned",
                is_leaf & (nodes[:, side] != 0) & ~is_mutual,
                *(ids, nodes[:, side]),
            )
        unseen = dict(nodes[is_leaf][:, [NODE, NEXT]].tolist())
        node_id = next(iter(ids[is_leaf & (nodes[:, PREV] == 0)].tolist()), 0)
        while node_id in unseen:
            node_id = unseen.pop(node_id)
        self._report(
            "the leaf chain does not reach {} leaves, node {} among them",
            np.array([bool(unseen)]),
            *([len(unseen)], list(unseen)),
        )

    def _check_references(self) -> None:
        self._report_rows(
            "entry {} has the wrong child_id",
            """SELECT entry_id FROM birchdb_entries WHERE tree_id = ? AND (node_id = 0 OR
            coalesce(child_id, 0) <> CASE WHEN entry_id < 0 THEN -entry_id ELSE 0 END)""",
        )
        self._report_rows(
            "the forward from entry {} dangles",
            """SELECT old_id FROM birchdb_forwards f WHERE tree_id = ? AND (entry_id < 1
            OR NOT EXISTS (SELECT 1 FROM birchdb_entries e
                WHERE e.tree_id = f.tree_id AND e.entry_id = f.entry_id)
            OR EXISTS (SELECT 1 FROM birchdb_entries e
                WHERE e.tree_id = f.tree_id AND e.entry_id = f.old_id))""",
        )

    def _report_rows(self, template: str, query: str) -> None:
        for rows in self._tx.stream(query, (self._tree_id,)):
            self._report(template, np.ones(len(rows), bool), [row[0] for row in rows])

    def _check_head(self, head: Head) -> None:
        ids, levels = self._ids, self._nodes[:, LEVEL]
        is_root, is_leaf = (ids == head.root_id), (levels == 0) & (ids > 0)
        is_orphan = (ids > 0) & ~is_root & (self._parents == 0)
        self._report("node {} is an orphan: no entry points to it", is_orphan, ids)
        self._report("the root, node {}, has a parent", is_root & (self._parents > 0), ids)
        is_missing = np.array([head.root_id is not None and not is_root.any()])
        self._report("the root, node {}, is missing", is_missing, [head.root_id])
        self._report("node {} has an id that is not yet due", ids >= head.next_node_id, ids)
        is_early = np.array([self._last_entry_id >= head.next_entry_id])
        self._report("entry {} has an id that is not yet due", is_early, [self._last_entry_id])
        weight = self._sums[is_leaf, WEIGHT].sum() + self._sums[0, WEIGHT]
        for name, stated, found in (
            ("total weight", head.n, weight),
            ("count of entries", head.n_entries, self._counts[is_leaf].sum()),
            ("count of set-aside entries", head.n_set_aside, self._counts[0]),
            ("count of nodes", head.n_nodes, len(ids) - 1),
            ("height", head.height, levels[is_root].max(initial=-1) + 1),
        ):
            is_wrong = np.array([not abs(stated - found) <= _TOLERANCE * found])
            template = f"the head's {name} is {{:.12g}}, but the rows make it {{:.12g}}"
            self._report(template, is_wrong, [stated], [found])


def _are_close(a: Features, b: Features) -> Flags:
    """Equal but for the rounding of adding up in another order."""
    spread = np.sqrt(b.variance)
    blur = _LAST_DIGITS * np.abs(b.mean) + _TOLERANCE * spread
    slack = _SSD_TOLERANCE * b.ssd + b.n[:, None] * blur * (blur + 2 * spread) + 1e-300
    is_close = (np.abs(a.mean - b.mean) <= blur + 1e-300) & (np.abs(a.ssd - b.ssd) <= slack)
    return np.asarray(is_close.all(axis=1) & (np.abs(a.n - b.n) <= _TOLERANCE * b.n))
