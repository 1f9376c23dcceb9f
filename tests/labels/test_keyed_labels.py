import numpy as np
import pytest

from tests.labels.truth import (
    add_to_table,
    assert_all_published,
    n_generations,
    rows,
    saved,
    table_rows,
    wrong_by_key,
)
from tests.sql import query, scalar


@pytest.mark.parametrize("how", [{}, {"cursor": "id"}])
@pytest.mark.parametrize("is_labelled", [True, False])
def test_prospects_never_take_a_customers_label(
    db, database_url, tmp_path, caplog, how, is_labelled
):
    url, customers, prospects = database_url, rows(1000), rows(300, seed=1, first=801)
    add_to_table(url, customers)
    db.ingest("t", table="c", **how)
    tree = db.tree("t")
    tree.run(k=5) if is_labelled else tree.cluster(5)
    tree.label(saved(prospects, tmp_path / "prospects.csv"))
    if is_labelled:
        assert wrong_by_key(url, tree, customers) == 0
        assert "200 keys of" in caplog.text
    add_to_table(url, rows(40, seed=2, first=1001))
    for k in (5, 3):
        tree.run(k=k)
        assert wrong_by_key(url, tree, table_rows(url)) == 0
        assert wrong_by_key(url, tree, prospects[prospects.id > 1040]) == 0
        assert scalar(url, "SELECT count(*) FROM t_labels") == 1100
        assert_all_published(url)


@pytest.mark.parametrize("verb", ["cluster", "cut", "maintain", "repair"])
def test_labels_change_with_the_clusters_by_every_verb(db, database_url, verb):
    url = database_url
    add_to_table(url, rows(300))
    db.run("t", table="c", k=5, method="ward")
    tree = db.tree("t")
    add_to_table(url, rows(100, seed=1, first=301, shift=(0, 90)))
    tree.ingest()
    if verb == "repair":
        query(url, "DELETE FROM birchdb_prototypes WHERE cluster_id = 1")
        assert tree.check(repair=True) == []
    else:
        tree.maintain() if verb == "maintain" else getattr(tree, verb)(2)
    assert wrong_by_key(url, tree, table_rows(url)) == 0
    assert query(url, "SELECT DISTINCT run_id FROM t_labels") == [(2,)]
    assert_all_published(url)


def test_a_tree_that_was_never_labelled_gets_no_labels_from_cluster(db, database_url):
    db.ingest("t", rows(100), key="id")
    assert db.tree("t").cluster(5).labelled is None
    assert scalar(database_url, "SELECT count(*) FROM t_labels") == 0


def test_relabel_new_puts_off_the_others_until_the_next_run(db, database_url):
    frame = rows(300)
    db.run("t", frame, key="id", k=5)
    tree = db.tree("t")
    assert tree.run(k=2, relabel="new").labelled.labelled == 0
    assert_all_published(database_url)
    assert tree.run().labelled.labelled == 300
    assert wrong_by_key(database_url, tree, frame) == 0


def test_only_changed_rows_are_labelled_while_the_model_would_barely_change(db, database_url):
    url, count = database_url, 12_000
    add_to_table(url, rows(count))
    db.run("t", table="c", k=5, max_entries=300)
    tree = db.tree("t")
    query(url, "UPDATE c SET a = a + 0.5 WHERE id <= 10", "DELETE FROM c WHERE id = 11")
    add_to_table(url, rows(5, seed=1, first=count + 1))
    run = tree.run()
    assert (run.run_id, run.n, run.labelled.labelled) == (2, count + 4, 15)
    assert query(url, "SELECT run_id, count(*) FROM t_labels GROUP BY 1") == [(2, count + 4)]
    assert n_generations(url) == 1
    assert_all_published(url)
    stored = np.array(query(url, "SELECT cluster_id, distance FROM t_labels ORDER BY id"))
    parts = list(tree.predict_labels(table_rows(url)))
    for column, name in enumerate(("cluster_id", "distance")):
        np.testing.assert_allclose(stored[:, column], np.concatenate([p[name] for p in parts]))

    query(url, "UPDATE c SET b = b + 0.3 WHERE a > 40")  # No row changes cluster, but one moves.
    assert tree.run().labelled.labelled == count + 4


@pytest.mark.parametrize("verb", ["ingest", "insert", "merge"])
def test_a_row_that_changes_between_runs_changes_its_label(db, database_url, verb):
    db.run("t", rows(200), key="id", k=5)
    tree, changed = db.tree("t"), rows(50, seed=1)
    if verb == "merge":
        db.ingest("other", changed, key="id")
        tree.merge(db.tree("other"))
    else:
        getattr(tree, verb)(changed)
    assert wrong_by_key(database_url, tree, changed) == 0
    assert_all_published(database_url)
