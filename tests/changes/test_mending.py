import numpy as np
import pytest

from tests.durability.scenarios import blobs, fill_table
from tests.durability.trials import require_totals
from tests.sql import query


def scatter(tree):
    return tree.entries().ssd.sum()


def rebuilds(tree):
    return tree.info()["rebuilds"]


@pytest.mark.parametrize(("scale", "wild"), [("auto", "ab"), ("auto", "a"), ("none", "ab")])
def test_a_tree_is_as_before_once_a_bad_night_is_corrected(db, database_url, scale, wild):
    fill_table(database_url, blobs(3000, 1, spread=3) + 50)
    first = db.run("t", table="points", k=3, max_entries=300, scale=scale)
    tree = db.tree("t")
    before = scatter(tree)
    for operator in "*/":
        change = ", ".join(f"{name} = {name} {operator} 100" for name in wild)
        query(database_url, f"UPDATE points SET {change} WHERE id % 2 = 0")
        tree.ingest()
    assert 250 < len(tree.entries()) <= 300 and scatter(tree) < 1.3 * before
    require_totals(tree, np.array(query(database_url, "SELECT a, b FROM points")))
    run = tree.run()
    np.testing.assert_allclose(run.centers, first.centers, atol=0.1)
    assert (run.cluster_ids == first.cluster_ids).all()
    count = rebuilds(tree)
    tree.ingest()
    assert rebuilds(tree) == count


def test_ordinary_nights_and_a_condensed_tree_are_left_alone(db, database_url, caplog):
    caplog.set_level("INFO", "birchdb")
    fill_table(database_url, blobs(2000, 1))
    db.ingest("t", table="points", max_entries=200)
    for night in range(6):
        if night == 3:
            db.tree("t").condense(30)
        query(database_url, f"UPDATE points SET a = a + 0.3 WHERE id % 10 = {night}")
        assert db.ingest("t").updated == 200
    assert "coarser" not in caplog.text and len(db.tree("t").entries()) < 100


def test_clusters_of_any_shape_keep_their_ids(db, database_url):
    angles, radii = (
        np.arange(2400) * 2.4,
        np.tile([1, 1, 4, 4], 600) + 0.1 * blobs(2400, 1)[:, 0] / 20,
    )
    fill_table(database_url, np.c_[radii * np.cos(angles), radii * np.sin(angles)])
    db.run("t", table="points", method="single", k=2, max_entries=400, scale="none")
    labels = "SELECT id, cluster_id FROM t_labels WHERE id % 2 = 1 ORDER BY 1"
    before = query(database_url, labels)
    query(database_url, "UPDATE points SET a = a * 30, b = b * 30 WHERE id % 2 = 0")
    db.ingest("t")
    query(database_url, "DELETE FROM points WHERE id % 2 = 0")
    run = db.run("t", max_delete=1)
    assert run.n_entries > 300 and query(database_url, labels) == before
