"""A tree's stored pages, as its cache reads and writes them."""

from collections.abc import Iterator

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.cf.cells import ID
from birchdb.store.db import bulk
from birchdb.store.db.transaction import Transaction
from birchdb.store.pages import page_rows
from birchdb.store.pages.page_head import Head
from birchdb.store.pages.page_rows import Entries
from birchdb.store.schema import page_tables
from birchdb.tree import page_arrays
from birchdb.tree.errors import damage
from birchdb.tree.page_arrays import COUNT, LEVEL, NEXT, NODE, PREV
from birchdb.tree.pages import Changes, positions_in, slots_of
from birchdb.tree.state import TreeState


class StoredPages:
    """Serves one summary for one transaction. Compiled code trusts whatever `read` lets through."""

    def __init__(self, tx: Transaction, tree_id: int, summary: TreeState, head: Head) -> None:
        self._tx, self._tree_id, self._summary = tx, tree_id, summary
        self._n_features = summary.settings.n_features
        self._version = head.version + 1
        self._is_blank = head.next_node_id == 1 and not head.n_set_aside
        self.has_written = False

    def read(self, node_ids: Ints) -> tuple[Ints, Floats, Ints]:
        found, entries = page_rows.fetch_pages(self._tx, self._tree_id, self._n_features, node_ids)
        nodes = np.zeros((len(found), page_arrays.NODE_FIELDS), np.int64)
        nodes[:, :COUNT] = found
        order = np.lexsort((entries.slots, entries.owners))
        owners = entries.owners[order]
        ends = np.searchsorted(owners, nodes[:, NODE], "right")
        nodes[:, COUNT] = ends - np.searchsorted(owners, nodes[:, NODE])
        if nodes[:, COUNT].sum() < len(owners):
            raise damage(f"node {np.setdiff1d(owners, nodes[:, NODE])[0]} is missing")
        self._validate(nodes, owners, entries.slots[order], entries.cells[order, ID])
        return nodes, entries.cells, order

    def _validate(self, nodes: Ints, owners: Ints, slots: Ints, cell_ids: Floats) -> None:
        settings, head = self._summary.settings, self._summary.pages.head
        links, counts, is_inner = nodes[:, PREV : NEXT + 1], nodes[:, COUNT], nodes[:, LEVEL] != 0
        capacities = np.where(is_inner, settings.branching, settings.leaf_size)
        link_ends = np.where(is_inner, 1, head[page_arrays.NEXT_NODE_ID])[:, None]
        is_inner_entry = np.repeat(is_inner, counts)
        ids = np.where(is_inner_entry, -cell_ids, cell_ids)
        id_ends = np.where(
            is_inner_entry, head[page_arrays.NEXT_NODE_ID], head[page_arrays.NEXT_ENTRY_ID]
        )
        is_astray = (links < 0) | (links >= link_ends) | (links == nodes[:, :1])
        for node_ids, is_wrong, what in (
            (nodes[:, NODE], nodes[:, LEVEL] < 0, "has an impossible level"),
            (nodes[:, NODE], (counts == 0) | (counts > capacities), "is empty or overfull"),
            (nodes[:, NODE], is_astray.any(axis=1), "has a broken link"),
            (owners, slots != slots_of(counts), "has a slot missing or doubled"),
            (owners, (ids < 1) | (ids >= id_ends), "has an entry with an impossible id"),
        ):
            if is_wrong.any():
                raise damage(f"node {node_ids[is_wrong][0]} {what}")

    def locate(self, ids: Ints) -> Ints:
        condition, parameters = bulk.in_tree_among(
            self._tx, page_tables.entries, self._tree_id, "entry_id", ids
        )
        query = f"SELECT entry_id, node_id FROM birchdb_entries WHERE {condition}"
        next_node_id = self._summary.pages.head[page_arrays.NEXT_NODE_ID]
        rows = [
            (entry_id, node_id)
            for entry_id, node_id in self._tx.sql(query, parameters).fetchall()
            if isinstance(node_id, int) and 0 < node_id < next_node_id
        ]
        found, owners = np.array(rows, np.int64).reshape(-1, 2), np.zeros(len(ids), np.int64)
        owners[positions_in(ids, found[:, 0])[0]] = found[:, 1]
        return owners

    def write(self, changes: Changes) -> None:
        tx, tree_id = self._tx, self._tree_id
        nodes = [page_rows.node_columns(tree_id, changes.nodes, self._version)]
        entries = self._entry_chunks(changes)
        if self._is_blank:
            bulk.insert_chunks(tx, page_tables.nodes, nodes)
            bulk.insert_chunks(tx, page_tables.entries, entries)
        else:
            ids = changes.cells[changes.members, ID].astype(np.int64)
            bulk.delete_among(tx, page_tables.nodes, tree_id, changes.gone_nodes)
            bulk.delete_among(tx, page_tables.entries, tree_id, changes.gone_ids)
            bulk.upsert_chunks(tx, page_tables.nodes, tree_id, changes.nodes[:, NODE], nodes)
            bulk.upsert_chunks(tx, page_tables.entries, tree_id, ids, entries)
        self.has_written, self._is_blank = True, False

    def _entry_chunks(self, changes: Changes) -> Iterator[bulk.Columns]:
        metric, step = self._summary.rule.metric[0], page_rows.entries_per_chunk(self._n_features)
        order = np.arange(len(changes.members))
        # Key order is quicker to index. A larger tree is better kept, and updated, page by page.
        if self._summary.n_entries <= step // 2:
            order = np.argsort(changes.cells[changes.members, ID])
        for start in range(0, len(order), step):
            part = order[start : start + step]
            cells = changes.cells[changes.members[part]]
            entries = Entries(changes.owners[part], changes.slots[part], cells)
            yield page_rows.entry_columns(self._tx, self._tree_id, entries, metric)

    def clear(self) -> None:
        if not self._is_blank:
            for table in (page_tables.nodes, page_tables.entries):
                self._tx.sql(f"DELETE FROM {table.name} WHERE tree_id = ?", (self._tree_id,))
            self.has_written = self._is_blank = True
