"""Damage done by hand in SQL: `check` names it, no verb crashes on it, and `--repair` mends it."""

import json

import numpy as np
import pytest

import birchdb
from tests.sql import is_postgres, query, scalar
from tests.verbs.samples import frame

A_LEAF = "(SELECT min(node_id) FROM birchdb_nodes WHERE level = 0 AND next_id IS NOT NULL)"
AN_ENTRY = "entry_id = (SELECT max(entry_id) FROM birchdb_entries)"
AN_INNER_ENTRY = "entry_id = (SELECT min(entry_id) FROM birchdb_entries)"

# What is done, and what `check` then says.
MENDED_FROM_THE_LEAVES = {
    "link": (f"UPDATE birchdb_nodes SET next_id = 9999 WHERE node_id = {A_LEAF}", "chain"),
    "loop": (f"UPDATE birchdb_nodes SET next_id = node_id WHERE node_id = {A_LEAF}", "chain"),
    "inner count": (f"UPDATE birchdb_entries SET n = n + 5 WHERE {AN_INNER_ENTRY}", "sum"),
    "head count": ("UPDATE birchdb_heads SET n_entries = 2", "count of entries"),
    "orphan entry": (f"UPDATE birchdb_entries SET node_id = 9999 WHERE {AN_ENTRY}", "orphan"),
    "orphan node": (f"DELETE FROM birchdb_entries WHERE {AN_INNER_ENTRY}", "orphan"),
    "lost node": (f"DELETE FROM birchdb_nodes WHERE node_id = {A_LEAF}", "missing"),
    "lost head": ("DELETE FROM birchdb_heads", "no head"),
    "short inner vector": (
        f"UPDATE birchdb_entries SET ssd = '[1]' WHERE {AN_INNER_ENTRY}",
        "long",
    ),
    "lost labels": ("DELETE FROM birchdb_labels_1 WHERE cluster_id = 1", "labels"),
    "lost cluster": ("DELETE FROM birchdb_clusters WHERE cluster_id = 2", "do not agree"),
    "lost model": ("DELETE FROM birchdb_prototypes", "do not agree"),
    "short model": ("UPDATE birchdb_prototypes SET vector = substr(vector, 1, 8)", "2 values"),
    "lost run": ("DELETE FROM birchdb_runs WHERE run_id = 2", "missing"),
}
MENDED_FROM_THE_ROWS = {
    "short vector": (f"UPDATE birchdb_entries SET mean = '[1]' WHERE {AN_ENTRY}", "2 numbers"),
    "wrong weight": (f"UPDATE birchdb_entries SET n = n + 5 WHERE {AN_ENTRY}", "stored rows"),
    "wrong count": (f"UPDATE birchdb_entries SET n_rows = 99 WHERE {AN_ENTRY}", "counts 99 rows"),
    "wrong mean": (f"UPDATE birchdb_entries SET mean = '[5,5]' WHERE {AN_ENTRY}", "stored rows"),
    "lost entry": (f"DELETE FROM birchdb_entries WHERE {AN_ENTRY}", "counts 0 rows"),
    "lost entries": ("DELETE FROM birchdb_entries", "counts 0 rows"),
    "lost forwards": ("DELETE FROM birchdb_forwards", "counts 0 rows"),
    "stray row": ("UPDATE birchdb_rows_1 SET entry_id = 99999 WHERE k0 = '3'", "entry 99999"),
}
DAMAGE = MENDED_FROM_THE_LEAVES | MENDED_FROM_THE_ROWS
ALSO_KEYED = ["link", "lost head", "lost model"]
CASES = [(kind, False) for kind in MENDED_FROM_THE_LEAVES] + [
    (kind, True) for kind in [*MENDED_FROM_THE_ROWS, *ALSO_KEYED]
]
# One of each sort of fault. The rest run on SQLite alone, which takes a third of the time.
ON_POSTGRES = ["link", "inner count", "orphan entry", "short vector", "lost labels", "lost run"]
every_case = pytest.mark.parametrize(
    ("database_url", "kind", "is_keyed"),
    [("sqlite", *case) for case in CASES]
    + [("postgres", *case) for case in CASES if case[0] in ON_POSTGRES],
    indirect=["database_url"],
)


def damaged_tree(url, folder, kind, is_keyed):
    frame(300, first_id=0).to_csv(folder / "rows.csv", index=False)
    with birchdb.connect(url) as db:
        options = {"key": "id"} if is_keyed else {}
        db.run("t", folder / "rows.csv", k=3, branching=4, leaf_size=4, max_entries=60, **options)
        db.tree("t").condense(40)
        db.run("t")
    statement = DAMAGE[kind][0]
    query(url, statement.replace("[", "{").replace("]", "}") if is_postgres(url) else statement)


@every_case
def test_damage_is_named_and_mended(cli, database_url, tmp_path, kind, is_keyed):
    damaged_tree(database_url, tmp_path, kind, is_keyed)
    found = cli("check", database_url)
    assert found.code == 1
    assert DAMAGE[kind][1] in found.out
    assert cli("check", database_url, "t", "--repair").out == "t: ok\n"
    with birchdb.connect(database_url) as db:
        tree = db.tree("t")
        assert tree.run().sizes.tolist() == [100] * 3
        total = tree.entries().total()
        np.testing.assert_allclose(total.mean[0], frame(300).mean())
        np.testing.assert_allclose(total.variance[0], frame(300).var(ddof=0))
        assert tree.check() == []
    assert scalar(database_url, "SELECT count(*) FROM t_labels") == 300
    assert scalar(database_url, "SELECT sum(n_labelled) FROM t_clusters") == 300


@pytest.mark.parametrize(
    ("database_url", "kind", "is_keyed"),
    [("sqlite", *case) for case in CASES] + [("postgres", "short vector", True)],
    indirect=["database_url"],
)
def test_no_verb_crashes_on_damage(cli, database_url, tmp_path, kind, is_keyed):
    damaged_tree(database_url, tmp_path, kind, is_keyed)
    rows, more = tmp_path / "rows.csv", tmp_path / "more.csv"
    frame(90, 1, first_id=250).to_csv(more, index=False)
    assert cli("maintain", database_url).code == 1
    for verb, *rest in [
        ["info"],
        ["predict", rows],
        ["label"],
        ["cluster"],
        ["run", more],
        ["forget", more],
        ["condense", "--max-entries", 10],
    ]:
        outcome = cli(verb, database_url, "t", *rest, "--quiet")
        assert outcome.code == 0 or (outcome.code, outcome.err.count("\n")) == (1, 1)
    assert cli("merge", tmp_path / "copy.db", "t", "--from", database_url, "t").code in (0, 1)
    assert cli("check", database_url, "--repair").code == 0
    assert cli("drop", database_url, "t").code == 0


@pytest.mark.parametrize("kind", ["short vector", "lost entry"])
def test_repair_says_what_a_keyless_tree_has_lost(cli, database_url, tmp_path, kind):
    damaged_tree(database_url, tmp_path, kind, is_keyed=False)
    outcome = cli("check", database_url, "--repair")
    assert outcome.code == 0
    left = json.loads(cli("info", database_url, "t", "--json").out)["n"]
    assert 250 < left < 300
    assert f"weigh {left:g}, where 300 was recorded" in " ".join(outcome.err.split())
