"""Damage done by hand in SQL is named by the check, survived by writers, and repaired."""

from contextlib import suppress

import numpy as np
import pytest

from birchdb.errors import CorruptionError
from birchdb.store.pages.repair import repair_pages
from birchdb.tree.settings import TreeSettings
from tests.tree.stored import StoredTree, blobs

LEAF = "(SELECT min(node_id) FROM birchdb_nodes WHERE prev_id > 0 AND next_id > 0)"
INNER = "(SELECT min(node_id) FROM birchdb_nodes WHERE level = 1)"
ROOT = "(SELECT root_id FROM birchdb_heads)"
ENTRY = f"(SELECT min(entry_id) FROM birchdb_entries WHERE node_id = {LEAF})"


def node(change, which=LEAF):
    return f"UPDATE birchdb_nodes SET {change} WHERE node_id = {which}"


def entry(change, which=ENTRY):
    return f"UPDATE birchdb_entries SET {change} WHERE entry_id = {which}"


# What is done, what the check must say, and how many entries are beyond saving.
DAMAGE = {
    "cut link": (node("next_id = NULL"), "chain is broken", 0),
    "wild link": (node("prev_id = 99999"), "chain is broken", 0),
    "looped link": (node("next_id = node_id"), "chain is broken", 0),
    "wrong level": (node("level = 3", INNER), "out of balance", 0),
    "missing leaf": (f"DELETE FROM birchdb_nodes WHERE node_id = {LEAF}", "is an orphan", 0),
    "missing root": (f"DELETE FROM birchdb_nodes WHERE node_id = {ROOT}", "root", 0),
    "orphan node": (f"DELETE FROM birchdb_entries WHERE child_id = {INNER}", "is an orphan", 0),
    "orphan entry": (entry("node_id = 99999"), "is an orphan", 0),
    "cycle": (entry(f"entry_id = -{ROOT}, child_id = {ROOT}", f"-{LEAF}"), "has a parent", 0),
    "overfull": (f"UPDATE birchdb_entries SET node_id = {LEAF} WHERE entry_id > 0", "room for", 0),
    "wrong sum": (entry("n = n + 1", f"-{LEAF}"), "not that node's sum", 0),
    "wrong child": (entry("child_id = 5"), "wrong child_id", 0),
    "wrong radius": (entry("radius = 99"), "wrong radius", 0),
    "wrong slot": (entry("slot = 77"), "slot", 0),
    "wrong weight": ("UPDATE birchdb_heads SET n = 5", "total weight is 5", 0),
    "wrong count": ("UPDATE birchdb_heads SET n_entries = 99999", "count of entries", 0),
    "wrong height": ("UPDATE birchdb_heads SET height = height + 1", "height", 0),
    "early ids": ("UPDATE birchdb_heads SET next_entry_id = 2", "not yet due", 0),
    "wild root": ("UPDATE birchdb_heads SET root_id = -4", "impossible root_id", 0),
    "short metric": ("UPDATE birchdb_heads SET metric = '[1]'", "impossible metric", 0),
    "no head": ("DELETE FROM birchdb_heads", "no head", 0),
    "dangling": ("INSERT INTO birchdb_forwards VALUES (1, 88888, 99999)", "dangles", 0),
    "short vector": (entry("mean = '<1>'"), "not 2 numbers long", 1),
    "null in vector": (entry("mean = '<1,null>'"), "entry", 1),
    "negative variance": (entry("ssd = '<1,-1>'"), "no CF can have", 1),
    "no weight": (entry("n = 0"), "no CF can have", 1),
}
SQLITE_DAMAGE = {
    "text weight": (entry("n = 'many'"), "not a number", 1),
    "text level": (node("level = 'top'"), "impossible level", 0),
    "text node": (entry("node_id = 'there'"), "not a number", 0),
    "text version": ("UPDATE birchdb_heads SET version = 'new'", "impossible version", 0),
}
POINTS = blobs(300)


def suffer(store, statement, symptom, lost):
    stored = StoredTree.create(store, TreeSettings(2, 400, branching=4, leaf_size=4))
    holders = stored.insert(POINTS, want_ids=True)
    before = set(holders)
    opening, closing = "{}" if store.is_postgres else "[]"
    stored.sql(statement.replace("'<", "'" + opening).replace(">'", closing + "'"))
    assert symptom in "\n".join(stored.faults())

    for work in (
        lambda tree: tree.insert(POINTS[:200] + 0.01),
        lambda tree: tree.insert(np.vstack([POINTS, POINTS + 0.01])),
        lambda tree: tree.remove(holders[:250], POINTS[:250]),
        lambda tree: tree.forget_values(POINTS[:50]),
        lambda tree: (tree.age(0.5), tree.condense(20), tree.entries()),
    ):
        stored.restart()
        with suppress(CorruptionError, InterruptedError), stored.writing() as tree:
            work(tree)
            raise InterruptedError
    with suppress(CorruptionError):
        stored.entries()

    with store.write() as tx:
        losses = repair_pages(tx, 1, stored.settings)
    assert sum("dropped" in loss for loss in losses) == lost
    assert stored.faults() == []
    after = set(stored.entries()[0])
    assert (after <= before, len(before - after)) == (True, lost)
    stored.insert(POINTS + 1)
    assert (stored.head().n, stored.faults()) == (600 - lost, [])


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage(store, kind):
    suffer(store, *DAMAGE[kind])


@pytest.mark.parametrize("kind", SQLITE_DAMAGE)
def test_values_of_the_wrong_type(sqlite_store, kind):
    suffer(sqlite_store, *SQLITE_DAMAGE[kind])


@pytest.mark.parametrize("kind", ["cycle", "overfull", "short vector", "wrong level", "wild link"])
def test_a_writer_refuses_damaged_pages(store, kind):
    stored = StoredTree.create(store, TreeSettings(2, 400, branching=4, leaf_size=4))
    stored.insert(POINTS)
    stored.sql(DAMAGE[kind][0].replace("'<1>'", "'{1}'" if store.is_postgres else "'[1]'"))
    stored.restart()
    with pytest.raises(CorruptionError, match="check --repair"), stored.writing() as tree:
        tree.condense()
