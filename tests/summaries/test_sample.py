import json

import numpy as np
import pandas as pd
import pytest

import birchdb
from birchdb.errors import InvalidValueError
from tests.sql import execute_many, query, scalar

COLUMNS = ["Hair Colour", *"bcdefg"]


def people(count, seed=0, first_id=None):
    """Row i is of group i % 3, and has that group's value in all but one of the later columns."""
    random = np.random.default_rng(seed)
    cells = np.array([[name] * len(COLUMNS) for name in ("red", "grey", "black")], object)
    cells = cells[np.arange(count) % 3]
    odd = [f"odd {number}" for number in random.integers(0, 40, count)]
    cells[np.arange(count), random.integers(1, len(COLUMNS), count)] = odd
    rows = pd.DataFrame(cells, columns=COLUMNS)
    return rows if first_id is None else rows.assign(id=first_id + np.arange(count))


def baskets(count, seed=0):
    random = np.random.default_rng(seed)
    return [
        [f"{'abc'[row % 3]}{item}" for item in random.choice(8, random.integers(3, 7), False)]
        for row in range(count)
    ]


def assert_groups(ids):
    ids = np.asarray(ids)
    assert len(set(ids[:3])) == 3
    assert np.array_equal(ids, np.resize(ids[:3], len(ids)))


def labels(url, order):
    return [row[0] for row in query(url, f"SELECT cluster_id FROM t_labels ORDER BY {order}")]


def sample(url, tree="t"):
    return query(url, f"SELECT entry_id, items FROM {tree}_entries ORDER BY 1")


@pytest.mark.parametrize("kind", ["csv", "parquet", "jsonl", "table", "cursor"])
def test_every_source_is_clustered_labelled_and_followed(db, cli, database_url, tmp_path, kind):
    rows, path = people(330, first_id=0), tmp_path / f"rows.{kind}"
    is_table = kind in ("table", "cursor")
    source = ["--table", "people", *["--cursor", "id"] * (kind == "cursor")] if is_table else [path]
    fields = ", ".join(f'"{name}" text' for name in COLUMNS)
    query(database_url, f"CREATE TABLE people ({fields}, id integer PRIMARY KEY)")
    answers = []
    for start, stop in ((0, 300), (300, 330)):
        if is_table:
            statement = f"INSERT INTO people VALUES ({'?, ' * len(COLUMNS)}?)"
            execute_many(database_url, statement, rows[start:stop].values.tolist())
        elif kind == "jsonl":
            rows[:stop].to_json(path, orient="records", lines=True)
        else:
            getattr(rows[:stop], f"to_{kind}")(path, index=False)
        options = [] if start else [*source, "--categorical", "--max-entries", 100]
        run = json.loads(cli("run", database_url, "t", *options, "--json").out)
        assert (run["k"], run["n"], run["n_entries"]) == (3, stop, 100)
        answers.append(labels(database_url, "id" if is_table else "row_number"))
    assert_groups(answers[1])
    assert answers[1][:300] == answers[0]
    assert not json.loads(cli("run", database_url, "t", "--json").out)["is_new"]
    modes = "SELECT hair_colour_mode, hair_colour_share, n_labelled FROM t_clusters ORDER BY 1"
    assert query(database_url, modes) == [("black", 1, 110), ("grey", 1, 110), ("red", 1, 110)]


def test_modes_and_shares_are_those_of_the_weighted_rows(db, database_url):
    rows = people(90).assign(w=np.arange(90) % 7 + 1.0)
    rows.loc[::9, "b"] = None
    db.run("t", rows, categorical=True, weight="w", k=3, theta=0.4)
    rows["cluster"] = labels(database_url, "row_number")
    for cluster, n, mode, share in query(
        database_url, "SELECT cluster_id, n, b_mode, b_share FROM t_clusters"
    ):
        members = rows[rows.cluster == cluster]
        weights = members.groupby("b").w.sum()
        assert (n, mode) == (members.w.sum(), weights.idxmax())
        assert share == pytest.approx(weights.max() / n)


@pytest.mark.parametrize("options", [{}, {"key": "id"}])
def test_the_sample_is_bounded_and_the_same_whatever_the_batches(db, database_url, options):
    rows = people(1000, first_id=0)
    db.ingest("whole", rows, categorical=True, max_entries=50, **options)
    db.ingest("batched", rows, categorical=True, max_entries=50, batch_size=77, **options)
    db.create_tree("restarted", categorical=True, max_entries=50)
    for start in range(0, 1000, 400):
        with birchdb.connect(database_url) as again:
            again.tree("restarted").insert(rows[start : start + 400], **options)
    whole = sample(database_url, "whole")
    assert whole == sample(database_url, "batched") == sample(database_url, "restarted")
    assert len(whole) == 50
    assert 400 < np.mean([entry_id for entry_id, _ in whole]) < 600


def test_rows_are_predicted_after_a_restart_by_either_rule(db, cli, database_url, tmp_path):
    db.run("t", people(150), categorical=True)
    strangers = pd.DataFrame([["new"] * 7, [None] * 7], columns=COLUMNS)
    pd.concat([people(30, 1), strangers])[COLUMNS[::-1]].to_json(
        tmp_path / "new.jsonl", orient="records", lines=True
    )
    for options in ([], ["--assign", "knn", "--neighbors", 3]):
        assert cli("cluster", database_url, "t", *options).code == 0
        printed = cli("predict", database_url, "t", tmp_path / "new.jsonl", "--json").out
        rows = [json.loads(line) for line in printed.splitlines()]
        assert [row["cluster_id"] for row in rows[:30]] == labels(database_url, "row_number")[:30]
        assert [row["is_outlier"] for row in rows[29:31]] == [False, True]
        assert rows[31]["cluster_id"] is None
    assert db.tree("t").label(tmp_path / "new.jsonl").labelled == 31


def test_the_worked_vote_of_three_neighbours(db):
    rows = ["ABABCB", "AAABAB", "BBABAB", "BABACA", "ACBABB", "ACBABB"]
    db.run("t", np.array(list(map(list, rows))), categorical=True, k=2, theta=0.3, assign="knn")
    tree = db.tree("t")
    tree.cluster(neighbors=3)
    ids = tree.predict(np.array(list(map(list, [*rows[:3], "ACABCA", *rows[4:]]))))
    assert ids[0] == ids[1] == ids[2] == ids[3] != ids[4]


def test_ids_outlast_the_replacement_of_every_row(db):
    db.run("t", people(150, first_id=0), categorical=True, key="id", max_entries=60)
    tree = db.tree("t")
    before = tree.predict(people(3))
    tree.forget(keys=range(150))
    run = tree.run(people(300, 1, first_id=1000)[::-1].drop(range(0, 150, 3)))
    assert np.array_equal(tree.predict(people(3)), before)
    assert {link["event"] for link in run.lineage} == {"continued"}


@pytest.mark.parametrize("verb", ["maintain", "cluster"])
def test_a_keyed_sample_is_filled_again_after_deletions(db, database_url, verb):
    db.run("t", people(900, first_id=0), categorical=True, key="id", max_entries=60)
    tree = db.tree("t")
    assert tree.forget(keys=range(90, 900)) == 810
    assert len(sample(database_url)) < 30
    getattr(tree, verb)()
    assert (tree.n, len(sample(database_url)), tree.last_run.run_id) == (90, 60, 2)
    assert_groups(labels(database_url, "id"))
    assert tree.condense(12).entries_after == 12
    assert tree.maintain(recluster_change=9).ok
    assert len(sample(database_url)) == 12


def test_values_are_forgotten_exactly_from_a_whole_sample(db, database_url):
    db.ingest("t", people(30), categorical=True)
    tree = db.tree("t")
    assert tree.forget(people(30)[10:]) == 20
    with pytest.raises(InvalidValueError, match="not in the tree"):
        tree.forget(people(30).assign(b="unknown")[:2])
    kept = sorted(json.loads(items) for _, items in sample(database_url))
    assert (tree.n, kept) == (10, sorted(people(30)[:10].values.tolist()))


def test_forgetting_repeated_rows_keeps_a_partial_sample_fair(db, database_url):
    rows = pd.DataFrame({"side": ["left", "right"] * 5000})
    db.ingest("t", rows, categorical=True, max_entries=400)
    db.tree("t").forget(rows[::2][:1000])
    left = sum("left" in items for _, items in sample(database_url))
    assert left / len(sample(database_url)) == pytest.approx(4 / 9, abs=0.06)


def test_merged_samples_stand_for_their_rows_in_proportion(db, database_url, tmp_path):
    db.ingest("t", people(900).assign(b="big"), categorical=True, max_entries=200)
    with birchdb.connect(tmp_path / "other.db") as other:
        other.ingest("part", people(300, 1).assign(b="small")[COLUMNS[::-1]], categorical=True)
        assert db.merge("t", other.tree("part")).added == 300
        assert db.merge("t", other.tree("part")).already_merged == ["part"]
        rows = [json.loads(items) for _, items in sample(database_url)]
        assert len(rows) == 200
        assert np.mean([row[1] == "small" for row in rows]) == pytest.approx(0.25, abs=0.05)
        run = db.tree("t").cluster(3, theta=0.4)
        other.merge("moved", db.tree("t"))
        assert np.array_equal(other.tree("moved").last_run.sizes, run.sizes)
        assert_groups(other.tree("moved").predict(people(30, 2)))
        assert other.check() == {"moved": [], "part": []}
    db.ingest("numbers", np.ones((3, 7)))
    with pytest.raises(InvalidValueError, match="categorical"):
        db.merge("numbers", db.tree("t"))


@pytest.mark.parametrize("options", [{}, {"key": "id"}])
@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM birchdb_samples WHERE entry_id = 5",
        "UPDATE birchdb_samples SET items = '[\"red\"]' WHERE entry_id = 5",
        "UPDATE birchdb_prototypes SET vector = substr(vector, 1, 5)",
    ],
)
def test_damage_is_named_and_mended(db, cli, database_url, damage, options):
    db.run("t", people(60, first_id=0), categorical=True, **options)
    query(database_url, damage)
    assert cli("check", database_url).code == 1
    assert cli("check", database_url, "--repair").code == 0
    assert db.tree("t").n == (60 if options or "prototypes" in damage else 59)
    assert_groups(db.tree("t").predict(people(9)))


def test_baskets_come_from_lines_and_from_lists(db, cli, database_url, tmp_path):
    path = tmp_path / "baskets.txt"
    path.write_text("".join(",".join(items) + "\n" for items in baskets(240)))
    assert cli("run", database_url, "t", path, "--baskets").code == 0
    assert_groups(labels(database_url, "row_number"))
    tops = [row[0] for row in query(database_url, "SELECT CAST(top_items AS text) FROM t_clusters")]
    assert sorted(sorted(json.loads(top)) for top in tops) == [
        [f"{group}{item}" for item in range(8)] for group in "abc"
    ]
    tree = db.tree("t")
    assert_groups(tree.predict(pd.DataFrame({"items": baskets(30, 1)})))
    assert tree.forget(pd.DataFrame({"items": [items[::-1] for items in baskets(30)]})) == 30
    keyed = pd.DataFrame({"id": range(90), "bought": baskets(90, 2)})
    assert db.run("keyed", keyed, baskets=True, key="id").k == 3
    assert db.tree("keyed").ingest(keyed).updated == 0
    assert db.tree("keyed").forget(keyed[["id"]][:9]) == 9
    assert all(report.ok for report in db.maintain())


def test_what_cannot_work_is_explained(db):
    unlike = pd.DataFrame({"a": list("pqrs"), "b": list("wxyz")})
    with pytest.raises(InvalidValueError, match="theta"):
        db.run("t", unlike, categorical=True)
    with pytest.raises(InvalidValueError, match="rock"):
        db.tree("t").cluster(2, "kmeans")
    with pytest.raises(InvalidValueError, match="numeric"):
        db.tree("t").maintain(half_life="1d")


def test_mushrooms_are_told_apart(cli, database_url, shared_data):
    path = shared_data / "categorical" / "mushroom.csv.gz"
    options = "--categorical", "--exclude", "label", "--theta", 0.8, "-k", 20
    assert cli("run", database_url, "t", path, *options).code == 0
    truth = pd.read_csv(path).label
    assert scalar(database_url, "SELECT count(*) FROM t_labels WHERE NOT is_outlier") > 0.99 * 8124
    agreement = pd.crosstab(np.array(labels(database_url, "row_number")), truth)
    assert agreement.max(axis=1).sum() > 0.99 * len(truth)


def test_groceries_fall_into_a_few_sizeable_groups(cli, database_url, shared_data):
    path = shared_data / "categorical" / "groceries.csv"
    assert cli("run", database_url, "t", path, "--baskets").code == 0
    sizes = np.bincount(labels(database_url, "row_number")) / 9835
    assert sizes.max() < 0.6
    assert (sizes > 0.04).sum() >= 4
    assert len(sizes) <= 20
