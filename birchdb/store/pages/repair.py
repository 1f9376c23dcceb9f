"""Building a damaged tree anew around its leaf entries, which keep their ids."""

import numpy as np

from birchdb.arrays import Ints
from birchdb.cf.cells import ID
from birchdb.store.db import bulk
from birchdb.store.db.transaction import Transaction
from birchdb.store.pages import page_rows
from birchdb.store.pages.page_head import MAX_ENTRY_ID, Head, empty_head, inspect_head, put_head
from birchdb.store.pages.pager import Pager
from birchdb.tree.rebuild.building import Builder
from birchdb.tree.rebuild.rebuilding import cells_per_chunk
from birchdb.tree.settings import TreeSettings

_CACHE_MB = 32
_VERSION_LEAP = 2**32  # Past any version that a live cache can hold, when the stored one is lost.
_SURVIVING_FIELDS = (
    "version",
    "next_entry_id",
    "rebuilds",
    "threshold",
    "scale_frozen",
    "metric",
    "scale_basis",
)


def repair_pages(tx: Transaction, tree_id: int, settings: TreeSettings) -> list[str]:
    """Rebuild the nodes, links and head from the leaf entries. Returns what could not be saved."""
    tx.sql("DELETE FROM birchdb_nodes WHERE tree_id = ?", (tree_id,))
    tx.sql("DELETE FROM birchdb_entries WHERE tree_id = ? AND entry_id < 1", (tree_id,))
    ids, losses = _drop_unreadable(tx, tree_id, settings.n_features)
    # Node 0 does not exist, so no new page can be mistaken for the home of an entry yet to move.
    tx.sql("UPDATE birchdb_entries SET node_id = 0, slot = 0 WHERE tree_id = ?", (tree_id,))
    head, lost_fields = _bare_head(tx, tree_id, settings, int(ids.max(initial=0)))
    put_head(tx, tree_id, head)
    _drop_dangling_forwards(tx, tree_id)
    with Pager(tree_id, settings, _CACHE_MB).writing(tx) as tree:
        pages = tree.state.pages
        builder, step = Builder(pages, tree.state.rule.metric), cells_per_chunk(pages)
        for start in range(0, len(ids), step):
            condition, parameters = bulk.among_ids(tx, "entry_id", ids[start : start + step])
            condition += " ORDER BY entry_id"
            builder.add(
                page_rows.fetch_entries(
                    tx, tree_id, settings.n_features, condition, parameters
                ).cells
            )
        builder.finish()
    return losses + lost_fields


def _drop_unreadable(tx: Transaction, tree_id: int, n_features: int) -> tuple[Ints, list[str]]:
    """Returns the others' ids, with former neighbours side by side, and the losses."""
    query = page_rows.select_entries(tx, "TRUE ORDER BY coalesce(node_id, 0), entry_id")
    ids, dropped = [np.zeros(0, np.int64)], []
    for rows in tx.stream(query, (tree_id,), page_rows.entries_per_chunk(n_features)):
        placeless = [(*row[:4], 0, 0, *row[6:]) for row in rows]
        entries, _, unreadable = page_rows.salvage_entries(tx, placeless, n_features)
        ids.append(entries.cells[:, ID].astype(np.int64))
        dropped += unreadable
    for row, _ in dropped:
        tx.sql("DELETE FROM birchdb_entries WHERE tree_id = ? AND entry_id = ?", (tree_id, row[3]))
    return np.concatenate(ids), [
        f"{text}, and was dropped (weight {row[0]})" for row, text in dropped
    ]


def _bare_head(
    tx: Transaction, tree_id: int, settings: TreeSettings, last_entry_id: int
) -> tuple[Head, list[str]]:
    """The head of a tree with no pages, with all that can be kept of the stored one."""
    stored, unsound = inspect_head(tx, tree_id, settings.n_features)
    kept = {n: getattr(stored, n) for n in _SURVIVING_FIELDS if stored and n not in unsound}
    head = empty_head(settings)._replace(**kept)
    last_forwarded = tx.scalar(
        "SELECT max(old_id) FROM birchdb_forwards WHERE tree_id = ? AND old_id < ?",
        (tree_id, MAX_ENTRY_ID),
    )
    head = head._replace(
        version=head.version + (1 if "version" in kept else _VERSION_LEAP),
        next_entry_id=max(head.next_entry_id, last_entry_id + 1, int(last_forwarded or 0) + 1),
        rebuilds=head.rebuilds + 1,
        next_node_id=2,  # Unlike a new tree's: there are rows already.
    )
    losses = [] if "threshold" in kept else ["the threshold was lost, and starts again"]
    if "metric" not in kept and settings.scale == "standard":
        head = head._replace(scale_frozen=False, scale_basis=None)
        losses.append("the scale was lost, and is taken from the data again")
    return head, losses


def _drop_dangling_forwards(tx: Transaction, tree_id: int) -> None:
    live = "SELECT 1 FROM birchdb_entries e WHERE e.tree_id = birchdb_forwards.tree_id"
    tx.sql(
        f"""DELETE FROM birchdb_forwards WHERE tree_id = ? AND (
        NOT EXISTS ({live} AND e.entry_id = birchdb_forwards.entry_id)
        OR EXISTS ({live} AND e.entry_id = birchdb_forwards.old_id))""",
        (tree_id,),
    )
