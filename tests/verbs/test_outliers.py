import csv
import io
import json

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import birchdb
from birchdb.errors import BirchDBError, InvalidValueError
from tests.methods.blobs import around


@pytest.fixture
def local(tmp_path):
    with birchdb.connect(tmp_path / "a.db") as db:
        yield db


def customers():
    random = np.random.default_rng(0)
    rows = around(np.array([[30.0, 100, 5], [60, 200, 15]]), 600, random)[0].round(2)
    rows[17, 1], rows[300, [0, 2]] = 9999, (-60, 45)
    names = [f"=c{number}" for number in range(600)]
    return pl.DataFrame(rows, ["age", "spend", "visits"]).with_columns(id=pl.Series(names))


def test_a_keyed_tree_ranks_its_stored_rows_and_names_the_columns(cli, database_url, tmp_path):
    customers().write_csv(file := tmp_path / "a.csv")
    cli("run", database_url, "t", file, "--key", "id", "-k", 2)
    file.unlink()
    printed = list(csv.reader(io.StringIO(cli("outliers", database_url, "t").out)))
    assert printed[0] == ["id", "cluster_id", "score", "reason"]
    assert len(printed) == 101
    assert [(row[0], row[3]) for row in printed[1:3]] == [
        ("'=c17", "spend = 9999 (high)"),
        ("'=c300", "visits = 45 (high); age = -60 (low)"),
    ]
    lines = cli("outliers", database_url, "t", "--top", 0, "--json").out.splitlines()
    scores = [json.loads(line)["score"] for line in lines]
    assert len(scores) == 600
    assert scores == sorted(scores, reverse=True)
    assert scores[1] > 3 * scores[2]
    assert np.median(scores) == pytest.approx(1, abs=0.15)


def test_files_give_their_names_and_row_numbers_and_skip_gaps(local, tmp_path):
    frame = customers().drop("id")
    frame[3, "age"] = None
    (folder := tmp_path / "days").mkdir()
    frame[:200].write_csv(folder / "1.csv")
    frame[200:].write_csv(folder / "2.csv")
    local.run("t", folder, k=2)
    found = local.tree("t").outliers(top=2)
    assert list(found) == ["source", "row_number", "cluster_id", "score", "reason"]
    assert found["source"].tolist() == [str(folder / "1.csv"), str(folder / "2.csv")]
    assert found["row_number"].tolist() == [18, 101]
    assert np.array_equal(found["cluster_id"], local.tree("t").predict(frame[[17, 300]]))
    assert len(local.tree("t").outliers(top=0)["score"]) == 599
    assert len(local.tree("t").outliers(frame[:0])["reason"]) == 0


@pytest.mark.parametrize("kind", ["between many clusters", "in a clump", "among repeats"])
def test_odd_rows_rank_first(local, kind):
    random = np.random.default_rng(0)
    if kind == "between many clusters":
        grid = 20.0 * np.column_stack(np.divmod(np.arange(49), 7))
        rows, odd = around(grid, 9000, random)[0], grid[:30] + 10
    elif kind == "in a clump":
        rows, odd = random.normal(size=(9000, 5)), random.normal(4, 0.2, (250, 5))
    else:
        rows, odd = random.integers(2, size=(9000, 2)), np.array([[3, 0], [0.5, 0.5]])
    tree = local.create_tree("t", max_entries=1000)
    tree.insert(every := np.vstack([odd, rows]))
    tree.cluster(2)
    found = tree.outliers(every, top=0)
    assert roc_auc_score(found["row_number"] <= len(odd), found["score"]) > 0.999


def test_a_categorical_row_is_odd_for_its_unusual_values(local):
    rows = [list("aaaa"), list("bbbb"), list("aaac"), list("bbbc")] * 30 + [list("axya")]
    frame = pl.DataFrame(rows, list("pqrs"), orient="row")
    local.run("t", frame, categorical=True, k=2)
    found = local.tree("t").outliers(frame, top=1)
    assert found["row_number"].tolist() == [121]
    assert found["reason"].tolist() == ["q = x; r = y"]


def test_a_key_may_be_named_score(local):
    local.run("t", customers().rename({"id": "score"}), key="score", k=2)
    found = local.tree("t").outliers(top=1)
    assert list(found) == ["score", "cluster_id", "score_2", "reason"]
    assert found["score"].tolist() == ["=c17"]


def test_what_cannot_be_ranked_is_refused(local):
    tree = local.create_tree("t")
    tree.insert(np.ones((5, 2)))
    with pytest.raises(BirchDBError, match="cluster"):
        tree.outliers(np.ones((5, 2)))
    tree.cluster(1)
    assert tree.outliers(np.ones((5, 2)))["reason"].tolist() == [""] * 5
    with pytest.raises(InvalidValueError, match="top must be"):
        tree.outliers(np.ones((5, 2)), top=-1)
    with pytest.raises(BirchDBError, match="source"):
        tree.outliers()


def test_the_report_lists_the_oddest_rows_with_their_keys(db, tmp_path):
    frame = customers()
    frame[17, "id"] = "<b>c17"
    db.run("keyed", frame, key="id", k=2)
    page = db.tree("keyed").report()
    assert (
        page.index("id &lt;b&gt;c17") < page.index("spend = 9999 (high)") < page.index("id =c300")
    )

    frame.drop("id").write_csv(file := tmp_path / "private.csv")
    db.run("keyless", file, k=2)
    file.unlink()
    page = db.tree("keyless").report()
    assert page.index("Flagged rows") < page.index("Row 18<") < page.index("Row 301<")
    assert "private" not in page


def test_reasons_give_categories_dates_and_long_tails_as_the_source_has_them(local):
    random = np.random.default_rng(0)
    days = np.datetime64("2024-01-01") + random.integers(60, size=2000)
    plans, spend = np.array(["free", "paid"] * 1000), random.lognormal(3, 1.2, 2000)
    plans[5], days[6], spend[7] = "gold", np.datetime64("2019-03-04"), 5e7
    frame = pl.DataFrame({"plan": plans, "joined": days, "spend": spend})
    local.run("t", frame, columns="plan,joined,spend", k=2)
    found = local.tree("t").outliers(frame, top=0)
    reasons = dict(zip(found["row_number"].tolist(), found["reason"], strict=True))
    assert found["row_number"][:2].tolist() == [7, 8]
    assert reasons[6].startswith("plan = gold")
    assert reasons[7] == "joined = 2019-03-04 00:00:00 (early)"
    assert reasons[8] == "spend = 50000000 (high)"
