"""Counted rows that come again with neither their place nor a recent source to tie them."""

import numpy as np
import pandas as pd
import pytest

from birchdb.errors import SourceError
from tests.changes.helpers import assert_holds, points
from tests.changes.test_records import save
from tests.changes.test_restated import TRIPS, VALUES, holds

FINE = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 4)).round(4), columns=[*"abcd"])


def shuffled(rows):
    return rows.sample(frac=1, random_state=1)


@pytest.mark.parametrize("value", [0, -7.25, 1.5])
@pytest.mark.parametrize("name", ["first.csv", "second.csv"])
@pytest.mark.parametrize("rows", [FINE, FINE.assign(shop=np.resize(["x", "y"], 400))])
def test_one_corrected_cell_is_found_in_any_order(lite, tmp_path, rows, name, value):
    later = rows[70:].copy()
    later.loc[200, "c"] = value
    for way, added in (("as_counted", 100), ("as_new", 101)):
        lite.ingest(way, save(rows[:300], tmp_path / "first.csv"))
        second = save(shuffled(later), tmp_path / name)
        with pytest.raises(SourceError, match=r"other values in row \d+ than.*--as-counted"):
            lite.ingest(way, second)
        assert lite.ingest(way, second, **{way: True}).added == added


@pytest.mark.parametrize("decimals", [1, 2, 3])
@pytest.mark.parametrize("columns", ["ab", "abc", "abcd"])
def test_rows_that_agree_in_all_but_one_column_by_chance_are_new(lite, tmp_path, columns, decimals):
    rows = (FINE * 30).round(decimals)[[*columns]]
    for start in range(0, 250, 50):
        lite.ingest("t", save(shuffled(rows[start : start + 200]), tmp_path / f"{start}.csv"))
    assert_holds(lite.tree("t"), rows.to_numpy())


def test_a_corrected_text_is_found_in_any_order(db, tmp_path):
    later = TRIPS[70:].copy()
    later.loc[[100, 200], "van"] = "hired"
    for way, added in (("as_counted", 100), ("as_new", 102)):
        db.ingest(way, save(TRIPS[:300], tmp_path / "first.csv"))
        second = save(shuffled(later), tmp_path / "second.csv")
        with pytest.raises(SourceError, match=r"values of 2 rows.*not their other columns"):
            db.ingest(way, second)
        assert db.ingest(way, second, **{way: True}).added == added


@pytest.mark.parametrize("others", [{}, {"shop": "north"}])
def test_a_row_that_was_entered_twice_leaves_the_ids_standing(lite, tmp_path, others):
    orders = VALUES.assign(order_id=np.arange(400) + 5001, **others)
    lite.ingest("t", save(first := orders.iloc[[0, *range(300)]], tmp_path / "first.csv"))
    later = orders.iloc[[*range(300, 400), 399, 17]].copy()
    later.loc[17, ["a", "b"]] += 3
    with pytest.raises(SourceError, match=r"other values in row 102 than.*--key order_id$"):
        lite.ingest("t", second := save(later, tmp_path / "second.csv"))
    lite.ingest("t", second, as_counted=True)
    holds(lite, pd.concat([first, later[:-1]]))


def night(seed, count, is_numbered):
    rows = pd.DataFrame(points(count, seed), columns=["a", "b"])
    return rows.assign(id=np.arange(count) + 1) if is_numbered else rows


@pytest.mark.parametrize(
    ("count", "is_numbered", "changed"),
    [
        (60, False, lambda rows: rows.round(2)),
        (60, True, lambda rows: rows.assign(a=rows.a * 1.1, b=rows.b + 5)),
        (4, True, lambda rows: rows.assign(a=rows.a[::-1].to_numpy())),
    ],
)
def test_a_changed_copy_of_an_old_source_is_refused(lite, tmp_path, count, is_numbered, changed):
    for seed in range(55):
        save(night(seed, count, is_numbered), tmp_path / f"{seed:02}.csv")
    lite.ingest("t", str(tmp_path / "*.csv"))
    copy = save(changed(night(1, count, is_numbered)), tmp_path / "copy.txt")
    with pytest.raises(SourceError, match=r"01\.csv"):
        lite.ingest("t", copy)
    assert lite.tree("t").n == 55 * count


@pytest.mark.parametrize("overlap", [1, 40])
def test_a_few_rows_under_other_numbers_are_refused_and_either_advice_holds(db, tmp_path, overlap):
    first, second = (
        save(shuffled(rows).assign(id=np.arange(len(rows)) + 1), tmp_path / f"{len(rows)}.csv")
        for rows in (FINE[:199], FINE[199 - overlap :])
    )
    for way, added in (("as_counted", 201), ("as_new", 201 + overlap)):
        db.ingest(way, first)
        with pytest.raises(SourceError, match=f"has {overlap} row.* under other numbers"):
            db.ingest(way, second)
        assert db.ingest(way, second, **{way: True}).added == added


def plans(seed, count):
    """Every column follows the plan, so rows are far more alike than their columns suggest."""
    random = np.random.default_rng(seed)
    plan = random.integers(0, 5000, count)
    fees = {
        name: np.round(plan * rate + 20, 2)
        for name, rate in {"a": 0.05, "b": 0.07, "c": 0.11}.items()
    }
    return pd.DataFrame(fees).assign(
        **{name: random.choice(["yes", "no"], count) for name in ("web", "tv", "post")}
    )


def test_other_rows_that_happen_to_have_the_same_record_are_not_dropped(lite, tmp_path):
    first, second = (plans(seed, 250).drop_duplicates() for seed in (1, 2))
    assert len(first.merge(second)) > 0
    lite.ingest("t", save(first, tmp_path / "first.csv"))
    with pytest.raises(SourceError, match="may be chance"):
        lite.ingest("t", save(second, tmp_path / "second.csv"))
    assert lite.ingest("t", tmp_path / "second.csv", as_new=True).added == len(second)
    third = pd.concat([second[-1:], plans(3, 250)])
    assert lite.ingest("t", save(third, tmp_path / "third.csv")).added == 250


def test_a_shuffled_overlap_is_not_lost_among_rows_that_were_entered_twice(lite, tmp_path):
    rows = FINE.loc[FINE.index.repeat(np.resize([1, 1, 1, 2], 400))]
    lite.ingest("t", save(rows[:280], tmp_path / "first.csv"))
    with pytest.raises(SourceError, match="repeat too often to tell"):
        lite.ingest("t", save(shuffled(rows[220:]), tmp_path / "second.csv"))
    assert lite.ingest("t", save(rows[220:], tmp_path / "second.csv")).added == 220
    assert_holds(lite.tree("t"), rows.to_numpy())
