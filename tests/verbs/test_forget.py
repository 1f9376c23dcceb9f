import json

import numpy as np
import pytest

from birchdb.errors import InvalidValueError
from tests.sql import query, scalar
from tests.verbs.samples import frame, points


def assert_holds(tree, rows):
    total = tree.entries().total()
    assert tree.n == pytest.approx(len(rows))
    np.testing.assert_allclose(total.mean[0], np.mean(rows, axis=0))
    np.testing.assert_allclose(total.variance[0], np.var(rows, axis=0))


def test_keys_are_forgotten_exactly_with_their_labels(db, cli, database_url, tmp_path):
    rows = frame(300, first_id=0)
    db.run("t", rows, key="id", k=3, max_entries=30)
    rows[["id"]][3:100].to_csv(tmp_path / "gone.csv", index=False)
    assert cli("forget", database_url, "t", "--keys", "0,1,2,999").out == "Forgot 3 rows\n"
    for expected in (97, 0):
        outcome = cli("forget", database_url, "t", tmp_path / "gone.csv", "--json")
        assert json.loads(outcome.out) == {"deleted": expected}
    assert_holds(db.tree("t"), points(300)[100:])
    assert query(database_url, "SELECT min(id), count(*) FROM t_labels") == [(100, 200)]


def test_composite_and_text_keys_are_forgotten_as_typed(db):
    rows = frame(4).assign(shop=["007", "7", "007", "7"], day=[1, 1, 2, 2])
    db.ingest("t", rows, key="shop,day")
    tree = db.tree("t")
    assert tree.forget(keys=[("007", 1), ("007", 1), ("7", 2)]) == 2
    assert tree.forget(keys=[]) == 0
    assert_holds(tree, points(4)[1:3])
    for wrong in (["007"], rows):
        with pytest.raises(InvalidValueError):
            tree.forget(keys=wrong)


@pytest.mark.parametrize("is_keyed", [False, True])
def test_pages_go_with_their_rows_until_the_tree_is_empty(db, database_url, is_keyed):
    rows = frame(400, first_id=0)
    db.ingest("t", rows, branching=3, leaf_size=4, **({"key": "id"} if is_keyed else {}))
    tree = db.tree("t")
    height = tree.info()["height"]
    tree.forget(rows[3:])
    assert_holds(tree, points(3))
    assert tree.info()["height"] < height
    assert scalar(database_url, "SELECT count(*) FROM birchdb_nodes") < 10
    tree.forget(rows[:3])
    assert tree.n == scalar(database_url, "SELECT count(*) FROM birchdb_nodes") == 0
    assert tree.maintain().ok
    assert tree.condense(5).entries_after == 0
    tree.insert(rows[:9])
    assert_holds(tree, points(9))


def test_values_that_the_tree_cannot_hold_are_refused_whole(db):
    tree = db.create_tree("t", max_entries=20)
    tree.insert(points(300))
    for rows in (np.vstack([points(10), [[500, 500]]]), np.tile(points(300), (2, 1))):
        with pytest.raises(InvalidValueError, match="nothing was forgotten"):
            tree.forget(rows)
    assert_holds(tree, points(300))
    assert tree.forget(points(100)) == 100
    assert_holds(tree, points(300)[100:])


def test_condense_keeps_the_totals_and_the_cluster_ids(db, cli, database_url):
    db.run("t", frame(600), k=3)
    tree = db.tree("t")
    before = tree.predict(frame(30))
    report = json.loads(cli("condense", database_url, "t", "--max-entries", 25, "--json").out)
    assert report["entries_before"] == 600
    assert report["entries_after"] == len(tree.entries()) <= 25
    assert_holds(tree, points(600))
    tree.maintain()
    tree.cluster(fresh=True)
    assert np.array_equal(tree.predict(frame(30)), before)


def test_an_unscaled_tree_has_no_scale_to_renew(db):
    db.ingest("t", points(30))
    with pytest.raises(InvalidValueError, match="scale=none"):
        db.tree("t").condense(rescale=True)
