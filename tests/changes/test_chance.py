"""Records that two sources share, where neither an id nor their order says what they are."""

from contextlib import suppress

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from birchdb.changes.append import rounding as probes
from birchdb.changes.append.tracker import open_ledger
from birchdb.errors import ConflictError, SourceError
from tests.changes.helpers import assert_holds
from tests.changes.test_records import save
from tests.changes.test_untied import FINE, shuffled


def grid(count, side, seed=0):
    """Distinct rows, though their values are few."""
    cells = np.random.default_rng(seed).choice(side**2, count, replace=False)
    return pd.DataFrame({"a": cells // side, "b": cells % side})


@pytest.mark.parametrize("side", [40, 100, 1000, 3000, 100_000])
@pytest.mark.parametrize("overlap", [1, 3, 10, 60, 270])
def test_distinct_rows_never_count_twice_however_coarse(lite, tmp_path, side, overlap):
    rows = grid(600, side)
    lite.ingest("t", save(shuffled(rows[:300]), tmp_path / "first.csv"))
    second = save(shuffled(rows[300 - overlap :]), tmp_path / "second.csv")
    with suppress(SourceError):
        lite.ingest("t", second)
    lite.ingest("t", second, as_counted=True)
    assert_holds(lite.tree("t"), rows)


def test_a_record_that_may_be_chance_is_refused_once_and_either_advice_holds(db, tmp_path):
    rows = grid(900, 2000)
    first, second, third = (
        save(shuffled(rows[start:stop]), tmp_path / f"{start}.csv")
        for start, stop in [(0, 300), (299, 600), (599, 900)]
    )
    for way, added in (("as_counted", 300), ("as_new", 301)):
        db.ingest(way, first)
        with pytest.raises(SourceError, match=r"has 1 record of .*may be chance.*--as-counted"):
            db.ingest(way, second)
        assert db.ingest(way, second, **{way: True}).added == added
    assert db.ingest("as_new", third).added == 301


def test_a_dateless_timetable_is_refused_only_once(lite, tmp_path):
    slots = pd.DataFrame({"day": np.arange(168) // 24, "hour": np.arange(168) % 24})
    weeks = [slots.assign(cars=np.random.default_rng(n).integers(0, 6, 168)) for n in range(4)]
    lite.ingest("t", weeks[0], columns=["day", "hour", "cars"])
    with pytest.raises(SourceError, match="may be chance"):
        lite.ingest("t", weeks[1])
    for number, rows in enumerate(weeks[1:]):
        assert lite.ingest("t", rows, as_new=not number).added == 168


def test_trees_that_share_a_few_coarse_records_do_not_merge(lite):
    rows = grid(600, 1000)
    lite.ingest("t", shuffled(rows[:300]))
    lite.ingest("other", shuffled(rows[292:]))
    with pytest.raises(ConflictError, match="count twice"):
        lite.merge("t", lite.tree("other"))


def with_a_common_record(rows):
    rows = rows.copy()
    rows[np.arange(len(rows)) % 6 < 2] = 0.0
    return rows


def test_one_common_record_does_not_hide_an_overlap_of_rare_ones(lite, tmp_path):
    rows = with_a_common_record(FINE)
    lite.ingest("t", save(rows[:201], tmp_path / "first.csv"))
    with pytest.raises(SourceError, match="repeat too often"):
        lite.ingest("t", save(shuffled(rows[160:]), tmp_path / "second.csv"))
    lite.ingest("t", save(rows[200:], tmp_path / "second.csv"))
    assert_holds(lite.tree("t"), rows)


def test_rows_entered_twice_hide_no_overlap_though_both_sides_are_shuffled(lite, tmp_path):
    rows = FINE.loc[FINE.index.repeat(np.resize([1, 2], 400))]
    lite.ingest("t", save(shuffled(rows[:300]), tmp_path / "first.csv"))
    with pytest.raises(SourceError, match=r"repeat too often.*--as-counted"):
        lite.ingest("t", save(shuffled(rows[270:]), tmp_path / "second.csv"))
    lite.ingest("t", tmp_path / "second.csv", as_counted=True)
    assert_holds(lite.tree("t"), rows)


def test_a_reading_that_stays_put_from_one_file_to_the_next_counts(lite, tmp_path):
    rows = FINE.loc[FINE.index.repeat(np.resize([1, 1, 2], 400))]
    for start in range(0, len(rows), 53):
        lite.ingest("t", save(rows[start : start + 53], tmp_path / f"{start}.csv"))
    assert_holds(lite.tree("t"), rows)


def test_an_odd_double_at_the_seam_is_refused_and_either_advice_holds(lite, tmp_path):
    rows = FINE.iloc[np.sort([*range(400), 50, 199, 300])]
    first, second = save(rows[:201], tmp_path / "1.csv"), save(rows[201:], tmp_path / "2.csv")
    for way, added in (("as_counted", 201), ("as_new", 202)):
        lite.ingest(way, first)
        with pytest.raises(SourceError, match="has 1 record of"):
            lite.ingest(way, second)
        assert lite.ingest(way, second, **{way: True}).added == added


def test_a_copy_within_one_source_puts_those_across_others_in_doubt(lite, tmp_path):
    days = [[*range(100), 7], range(100, 200), [*range(200, 250), 150, *range(250, 300)]]
    paths = [save(FINE.iloc[rows], tmp_path / f"{day}.csv") for day, rows in enumerate(days)]
    lite.ingest("t", paths[:2])
    with pytest.raises(SourceError, match="may be chance"):
        lite.ingest("t", paths[2])
    assert lite.ingest("t", paths[2], as_new=True).added == 101
    assert lite.ingest("t", FINE.iloc[[*range(300, 350), 270, *range(350, 400)]]).added == 101


def test_a_new_row_that_equals_one_that_has_rolled_out_counts(lite, tmp_path):
    rows = FINE.iloc[[*range(150), 120, *range(150, 200), 130, 140, *range(200, 350), 20]]
    for some in (rows[:300], rows[100:]):
        lite.ingest("t", save(some, tmp_path / "rows.csv"))
    assert_holds(lite.tree("t"), rows)


ROUNDINGS = {
    "all columns": lambda rows: rows.round(1),
    "one column": lambda rows: rows.round({"b": 2}),
    "two digits": lambda rows: rows.map(lambda value: float(f"{value:.2g}")),
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("start", [0, 100, 200])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_rounded_export_is_refused_in_any_order(lite, tmp_path, rounding, start, is_first):
    first, second = FINE[:200], FINE[start:]
    if is_first:
        first = ROUNDINGS[rounding](first)
    else:
        second = ROUNDINGS[rounding](second)
    lite.ingest("t", save(first, tmp_path / "first.csv"))
    path = save(second.sort_values("c"), tmp_path / "second.csv")
    if start < 200:
        with pytest.raises(SourceError, match=r"first\.csv"):
            lite.ingest("t", path)
    else:
        assert lite.ingest("t", path).added == 200


def test_one_rounded_row_is_found_where_an_export_rolls_on(lite, tmp_path):
    lite.ingest("t", save(FINE[:200], tmp_path / "first.csv"))
    with pytest.raises(SourceError, match="with other decimals"):
        lite.ingest("t", save(shuffled(FINE[199:].round(2)), tmp_path / "second.csv"))


def test_a_rounded_copy_is_refused_though_every_row_lacks_a_value(lite, tmp_path):
    rows = FINE.mask(np.resize(np.eye(4, dtype=bool), FINE.shape))
    lite.ingest("t", save(rows, tmp_path / "first.csv"), missing="zero")
    with pytest.raises(SourceError, match="with other decimals"):
        lite.ingest("t", save(shuffled(rows.round(2)), tmp_path / "second.csv"))


def test_a_forgotten_row_leaves_no_rounded_hash(db, tmp_path, monkeypatch):
    rows, opened = FINE[["a"]].assign(a=FINE.a + np.arange(400) * 10), []

    def noted(tree, **options):
        opened.append(tree)
        return open_ledger(tree, **options)

    def is_traceable():
        ledger, _ = open_ledger(opened[0])
        words = probes.words_of(rows[199:200].to_numpy(), 4)
        stored = [probes.probes_of(each.traits.get("digits", {})) for each in ledger.sources()]
        return bool(ledger.holders([words])), words[0] in np.concatenate(stored)

    monkeypatch.setattr("birchdb.changes.append.forgetting.open_ledger", noted)
    db.ingest("t", save(rows[:200], tmp_path / "first.csv"))
    db.ingest("t", save(rows[100:], tmp_path / "second.csv"))  # It takes the row over.
    tree = db.tree("t")
    assert tree.forget(save(rows[150:151], tmp_path / "plain.csv")) == 1
    assert is_traceable() == (True, True)
    assert tree.forget(save(rows[199:200], tmp_path / "last.csv")) == 1
    assert is_traceable() == (False, False)
    assert db.ingest("t", save(shuffled(rows), tmp_path / "all.csv")).added == 0


def test_each_advice_for_a_rounded_export_holds(db, tmp_path):
    rounded = FINE.round(2).sort_values("c")
    ways = [(shuffled(FINE), False, 200), (FINE[200:].round(2), False, 200), (rounded, True, 400)]
    for number, (rows, as_new, added) in enumerate(ways):
        db.ingest(tree := f"t{number}", save(FINE[:200], tmp_path / "first.csv"))
        with pytest.raises(SourceError, match="with other decimals"):
            db.ingest(tree, save(rounded, tmp_path / "second.csv"))
        assert db.ingest(tree, save(rows, tmp_path / "second.csv"), as_new=as_new).added == added


def test_a_rounded_copy_of_an_old_source_is_refused_in_partitions_too(lite, tmp_path):
    for start in range(0, 400, 20):
        save(FINE[start : start + 20], tmp_path / "in" / f"{start:03}.csv")
    lite.ingest("t", tmp_path / "in")
    with pytest.raises(SourceError, match=r"060\.csv with other decimals"):
        lite.ingest("t", dd.from_pandas(FINE[60:80].round(1).sort_values("a"), 1, sort=False))


@pytest.mark.parametrize("name", ["anomalies/pageblocks", "anomalies/shuttle", "tables/penguins"])
def test_real_rows_that_are_distinct_never_count_twice(lite, tmp_path, shared_data, name):
    rows = pd.read_csv(shared_data / f"{name}.csv.gz", nrows=3000).dropna()
    for night in range(3):
        start, stop = night * len(rows) // 3, (night + 1) * len(rows) // 3
        path = save(shuffled(rows[max(start - 1, 0) : stop]), tmp_path / f"{night}.csv")
        with suppress(SourceError):
            lite.ingest("t", path)
        lite.ingest("t", path, as_counted=True)
    assert lite.tree("t").n == len(rows)
