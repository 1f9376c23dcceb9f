"""Files with no record in common: the same rows changed, or other rows under the same ids."""

import numpy as np
import pandas as pd
import pytest

from birchdb.changes.append import index
from birchdb.errors import SourceError
from tests.changes.helpers import assert_holds, points
from tests.changes.test_records import save
from tests.sql import query


def rows(seed=0, count=200, **others):
    return pd.DataFrame(points(count, seed), columns=["a", "b"]).assign(**others)


def forget_traits(url):
    """As format 0008 left it."""
    query(url, "UPDATE birchdb_sources SET traits = NULL")
    query(url, "UPDATE birchdb_ledgers SET handles = '{}'")


NAMES = [f"n{i}" for i in range(200)]
REGIONS = np.random.default_rng(0).choice(["north", "south", "east"], 200)
COUNTED, ISSUED = np.arange(200) + 1, np.arange(200) + 1001
STAMPED = pd.date_range("2027-01-01", periods=200, freq="min")
REEXPORTS = {
    "issued ids": ({"id": ISSUED}, rows(1)),
    "counted ids, and values that follow them": ({"id": COUNTED}, rows() * 1.1),
    "counted ids of customers": ({"customer_id": COUNTED}, rows(1)),
    "counted ids with names": ({"id": COUNTED, "name": NAMES}, rows(1)),
    "counted ids with regions": ({"id": COUNTED, "region": REGIONS}, rows(1)),
    "counted ids, loosely followed": ({"id": COUNTED}, rows() + 1.5 * rows(1)),
    "the same day": ({"id": ISSUED, "day": "2027-01-01"}, rows(1)),
    "another status": ({"id": ISSUED, "at": STAMPED, "status": "open"}, rows(1, status="paid")),
    "update times": ({"id": ISSUED, "updated_at": STAMPED}, rows(1, updated_at="2027-02-02")),
}


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("case", REEXPORTS)
def test_a_reexport_in_which_every_row_changed_is_refused(lite, path, tmp_path, case, is_old):
    others, changed = REEXPORTS[case]
    lite.ingest("t", save(rows(**others), tmp_path / "first.csv"))
    if is_old:
        forget_traits(path)
    changed = changed.assign(**{name: others[name] for name in others if name not in changed})
    second, key = save(changed[::-1], tmp_path / "second.csv"), next(iter(others))
    with pytest.raises(SourceError, match=rf"--as-new.*rebuild.*--key {key}$"):
        lite.ingest("t", second)
    assert lite.ingest("t", second, as_new=True, dry_run=True).added == 200
    lite.tree("t").rebuild(second, key=key)
    assert_holds(lite.tree("t"), changed[["a", "b"]])


def timetable(day):
    """A tenth of its rows are the same each day, at the same number or near it."""
    random, table = np.random.default_rng(day), rows(day + 1)
    places = np.arange(5, 200, 10)
    table.iloc[places + random.integers(0, 4, 20)] = rows().iloc[places].to_numpy()
    return table


DAYS = {
    "restarting ids": lambda day: rows(day, id=COUNTED, note=np.resize(list("xy"), 200)),
    "and coarse values": lambda day: (rows(day) / rows().std()).round().assign(id=COUNTED),
    "in few rows": lambda day: rows(day, 12, id=COUNTED[:12]),
    "and a rare value": lambda day: rows(day, id=COUNTED, a=np.isin(COUNTED, [7, 50 + day]) * 1.0),
    "and a long cycle": lambda day: rows(day, id=COUNTED, a=COUNTED % 60),
    "and sorted values": lambda day: rows(day).sort_values("a").assign(id=COUNTED),
    "and a cycle": lambda day: rows(day, id=COUNTED, a=COUNTED % 12 + day / 10),
    "and update times": lambda day: rows(day, id=COUNTED, updated_at=STAMPED.shift(day, "D")),
    "stores by day": lambda day: rows(day, store_id=ISSUED, day=f"2027-01-0{day + 1}"),
    "sensors by time": lambda day: rows(day, sensor_id=ISSUED, at=STAMPED.shift(day, "D")),
    "ids that go on": lambda day: rows(day, id=COUNTED + 200 * day),
    "one row from 0": lambda day: rows(day, 1, id=0, city="Lima"),
    "two rows from 0": lambda day: rows(day, 2, id=[0, 1]),
    "one row after many": lambda day: rows(day, id=COUNTED, region=REGIONS)[: 1 if day else 200],
    "three regions": lambda day: rows(day, 3, id=[1, 2, 3], region=NAMES[:3]),
    "fixed doses": lambda day: rows(day, 5, id=COUNTED[:5], a=[0.125, 1.5, 20, 300, 4000]),
    "dropped rows": lambda day: rows(day, id=COUNTED).sample(frac=0.8, random_state=day),
    "customers by time": lambda day: rows(
        day, customer_id=ISSUED + 150 * day, at=STAMPED.shift(day, "D"), region=REGIONS
    ),
    "ids that repeat": lambda day: rows(day, user_id=ISSUED // 2),
    "a missing id": lambda day: rows(day, id=np.where(COUNTED == 9, np.nan, ISSUED + 200 * day)),
    "a timetable with times": lambda day: rows(id=COUNTED, at=STAMPED.shift(day, "D")).assign(
        **{name: np.roll(rows()[name], day) for name in "ab"}
    ),
}


@pytest.mark.parametrize("case", DAYS)
def test_other_rows_under_the_same_ids_all_count(lite, tmp_path, case):
    days = [DAYS[case](day) for day in range(4)]
    for number, day in enumerate(days):
        lite.ingest("t", save(day, tmp_path / f"{number}.csv"))
    assert_holds(lite.tree("t"), pd.concat(days)[["a", "b"]])


def test_a_dateless_timetable_is_asked_about_once(lite, tmp_path):
    days = [timetable(day).assign(id=COUNTED) for day in range(4)]
    paths = [save(day, tmp_path / f"{number}.csv") for number, day in enumerate(days)]
    lite.ingest("t", paths[0])
    with pytest.raises(SourceError, match=r"under other numbers.*--as-new"):
        lite.ingest("t", paths[1])
    lite.ingest("t", paths[1], as_new=True)
    for path in paths[2:]:
        lite.ingest("t", path)
    assert_holds(lite.tree("t"), pd.concat(days)[["a", "b"]])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (rows(id=COUNTED), rows(1, id=COUNTED)[100:110]),
        (rows(id=COUNTED), (rows() * 1.1).assign(id=COUNTED, note="x")),
        (rows(id=ISSUED), rows(1, id=ISSUED, note="x")),
        (rows(id=ISSUED, name=NAMES), rows(1, id=ISSUED, note="x")),
        (rows(id=COUNTED)[:12], (rows() * 1.1).assign(id=COUNTED)[:12]),
        (rows(id=ISSUED), rows(1, id=ISSUED)[7:9]),
        (rows(id=ISSUED), rows(1, id=ISSUED + 190)),
        (rows(id=ISSUED, name=NAMES), rows(1, id=ISSUED)),
        (rows(id=ISSUED, name=NAMES), pd.concat([rows()[:50], rows(1)[50:]]).assign(id=ISSUED)),
    ],
)
def test_corrections_are_refused_when_few_or_with_other_columns(lite, tmp_path, first, second):
    lite.ingest("t", save(first, tmp_path / "first.csv"))
    with pytest.raises(SourceError, match=r"--key id$"):
        lite.ingest("t", save(second, tmp_path / "second.csv"))


def late(row, **others):
    """A large file of new orders, and among them a correction."""
    return rows(1, **others).assign(order_id=np.where(COUNTED == 77, row, ISSUED + 200))


READINGS = {"sensor_id": ISSUED, "at": STAMPED, "status": "draft"}
CORRECTED = {  # The first file, the second, and the key.
    "one among new rows": (rows(order_id=ISSUED), late(1005), "order_id"),
    "at another time": (
        rows(order_id=ISSUED, at=STAMPED),
        late(1005, at=STAMPED.shift(1, "D")),
        "order_id",
    ),
    "on another day": (rows(order_id=ISSUED, day="mon"), late(1005, day="tue"), "order_id"),
    "after ids from 1": (rows(order_id=COUNTED), late(1), "order_id"),
    "after a few ids from 1": (
        rows(0, 10, id=COUNTED[:10]),
        rows(1, id=[5, *COUNTED[1:] + 9]),
        "id",
    ),
    "beside an id that repeats": (
        rows(store_id=COUNTED % 7, order_id=ISSUED),
        rows(1, 1, store_id=3, order_id=1005),
        "order_id",
    ),
    "a reading and its status": (
        rows(**READINGS),
        rows(1, sensor_id=ISSUED, at=STAMPED.where(COUNTED == 9, "2027-02-02"), status="final"),
        "sensor_id,at",
    ),
    "one column of two numbered rows": (
        rows(0, 2, id=[1, 2]),
        rows(0, 2, id=[1, 2], b=[50.5, 0.25]),
        "id",
    ),
}


@pytest.mark.parametrize("case", CORRECTED)
def test_one_corrected_id_is_refused_and_either_advice_counts_right(lite, tmp_path, case):
    first, second, key = CORRECTED[case]
    files = [save(each, tmp_path / f"{n}.csv") for n, each in enumerate([first, second])]
    for name in "tu":
        lite.ingest(name, files[0])
        with pytest.raises(SourceError, match=rf"other values.*--as-new.*--key {key}$"):
            lite.ingest(name, files[1])
    both = pd.concat([first, second])
    lite.ingest("t", files[1], as_new=True)
    assert_holds(lite.tree("t"), both[["a", "b"]])
    lite.tree("u").rebuild(files, key=key)
    assert_holds(lite.tree("u"), both.drop_duplicates(key.split(","), keep="last")[["a", "b"]])


def test_ids_that_come_again_each_day_stand_for_their_rows_within_one(lite, tmp_path):
    for day in range(4):
        lite.ingest("t", save(rows(day, ticket_id=ISSUED, day=NAMES[day]), tmp_path / f"{day}.csv"))
    with pytest.raises(SourceError, match=r"1.csv.*--key ticket_id$"):
        lite.ingest("t", save(rows(9, 1, ticket_id=1005, day=NAMES[1]), tmp_path / "corrected.csv"))
    assert lite.tree("t").n == 800


def test_the_tail_of_a_file_may_correct_another_file(db, tmp_path):
    db.ingest("t", save(rows(order_id=ISSUED), tmp_path / "first.csv"))
    db.ingest("t", log := save(late(1005)[:50], tmp_path / "log.csv"))
    with pytest.raises(SourceError, match=r"other values in row 77 than .*first.csv"):
        db.ingest("t", save(late(1005), log))
    assert db.ingest("t", as_new=True).added == 150


@pytest.mark.parametrize(
    ("table", "chosen"),
    [
        (rows(0, 300), np.arange(300)[::-1]),
        (rows(0, 300), np.arange(190, 300)),
        (rows(0, 300, region=np.resize(REGIONS, 300)), np.arange(1, 300)),
        (
            rows(0, 300).round().assign(at=pd.date_range("2027", periods=300)),
            np.arange(299, 180, -1),
        ),
    ],
)
def test_an_export_may_number_the_same_rows_anew(lite, tmp_path, table, chosen):
    for name, part in {"first": table[:200], "second": table.iloc[chosen]}.items():
        lite.ingest("t", save(part.assign(id=np.arange(len(part)) + 1), tmp_path / f"{name}.csv"))
    assert_holds(lite.tree("t"), table[["a", "b"]])


def test_one_corrected_row_of_a_long_file_is_refused(lite, tmp_path):
    ids = np.arange(5000) + 1001
    lite.ingest("t", save(rows(0, 5000, id=ids), tmp_path / "first.csv"))
    for row in (0, 2500, 4999):
        with pytest.raises(SourceError, match="other values in row 1 than"):
            lite.ingest("t", save(rows(1, 1, id=ids[row]), tmp_path / "second.csv"))


def test_one_record_or_id_is_found_in_short_blocks_and_once_they_merge(db, url, monkeypatch):
    monkeypatch.setattr(index, "_BLOCK_WORDS", 2)
    nights = [rows(night, id=ISSUED + 200 * night) for night in range(9)]
    for night in nights:
        db.ingest("t", night)
    lengths = query(url, "SELECT length(words) FROM birchdb_record_index")
    assert {length % 2 for (length,) in lengths} == {0, 1}
    for night in nights[0], nights[-1]:
        assert db.ingest("t", night[7:8]).added == 0
        with pytest.raises(SourceError, match="other values in row 1 than"):
            db.ingest("t", night[9:10].assign(a=0.5))


def test_rows_that_keep_only_their_ids_are_known_and_others_count(lite, tmp_path):
    lite.ingest("t", save(rows(id=ISSUED, name=NAMES), tmp_path / "first.csv"))
    later = pd.concat([rows(id=ISSUED)[100:], rows(1, id=ISSUED + 200)]).sample(
        frac=1, random_state=0
    )
    assert lite.ingest("t", save(later, tmp_path / "second.csv")).added == 200


def test_an_event_that_was_logged_twice_leaves_an_overlap_beyond_doubt(lite, tmp_path):
    events = rows(at=STAMPED).iloc[[0, *range(200)]]
    lite.ingest("t", save(events[:100], tmp_path / "first.csv"))
    lite.ingest("t", save(events[70:].sample(frac=1, random_state=0), tmp_path / "second.csv"))
    assert_holds(lite.tree("t"), events[["a", "b"]])


def test_an_overwritten_file_may_number_other_times_from_one(db, tmp_path):
    days = [rows(day, id=COUNTED, at=STAMPED.shift(day, "h")) for day in range(3)]
    assert [db.ingest("t", save(day, tmp_path / "today.csv")).added for day in days] == [200] * 3
    with pytest.raises(SourceError, match="--key id"):
        db.ingest("t", save(days[2].assign(a=rows(9).a, b=0), tmp_path / "today.csv"))


def test_an_overwritten_file_may_have_the_same_sensors_at_other_times(lite, tmp_path):
    days = [rows(day, **READINGS | {"at": STAMPED.shift(day, "D")}) for day in range(3)]
    assert [lite.ingest("t", save(day, tmp_path / "today.csv")).added for day in days] == [200] * 3
    with pytest.raises(SourceError, match="--key sensor_id"):
        lite.ingest("t", save(days[2].assign(a=0, status="final"), tmp_path / "today.csv"))


@pytest.mark.parametrize(
    ("night", "name"),
    [
        (lambda day: rows(day, store_id=ISSUED), "{}.csv"),
        (lambda day: rows(day, store_id=ISSUED).round(), "{}.csv"),
        (lambda day: rows(day, store_id=ISSUED).round(), "today.csv"),
        (lambda day: rows(day, item_id=ISSUED + 199 * day), "{}.csv"),
        (lambda day: rows(day, id=COUNTED, a=rows().a), "{}.csv"),
        (lambda day: rows(day, store_id=ISSUED), "today.csv"),
        (lambda day: rows(day, id=COUNTED), "today.csv"),
    ],
)
def test_ids_that_have_come_again_are_asked_about_once(db, tmp_path, night, name):
    def ingest(day, **options):
        return db.ingest("t", save(night(day), tmp_path / name.format(day)), **options).added

    ingest(0)
    with pytest.raises(SourceError, match="--as-new"):
        ingest(1)
    assert [ingest(1, as_new=True), ingest(2), ingest(3)] == [200] * 3


def test_a_forgotten_file_can_be_replaced_by_its_correction(lite, tmp_path):
    lite.ingest("t", [save(rows(n, id=ISSUED + 200 * n), tmp_path / f"{n}.csv") for n in (0, 1)])
    lite.tree("t").forget(tmp_path / "0.csv")
    assert lite.ingest("t", save(rows(2, id=ISSUED), tmp_path / "corrected.csv")).added == 200


WEEK = pd.date_range("2027-01-01", periods=200, freq="50min")
OVERWRITTEN = {  # Other columns, those of the next file, and whether its rows are new.
    "another day": ({"day": "2027-01-01"}, {"day": "2027-01-02"}, True),
    "another named day": ({"day": "mon"}, {"day": "tue"}, True),
    "with ids": ({"id": COUNTED, "on": "01/02/2027"}, {"on": "02/01/2027"}, True),
    "another week": ({"date": WEEK}, {"date": WEEK.shift(7, "D")}, True),
    "a day respelled": ({"day": "2027-01-02"}, {"day": "1/2/2027"}, False),
    "times respelled": ({"date": WEEK, "x": "y"}, {"date": WEEK.strftime("%d.%m.%Y")}, False),
    "another export": ({"exported_at": "2027-01-01"}, {"exported_at": "2027-01-02"}, False),
}


@pytest.mark.parametrize("name", ["today.csv", "other.csv"])
@pytest.mark.parametrize("case", OVERWRITTEN)
def test_equal_values_are_new_only_on_another_day(lite, tmp_path, case, name):
    first, second, is_new = OVERWRITTEN[case]
    lite.ingest("t", save(rows(**first), tmp_path / "today.csv"))
    assert lite.ingest("t", save(rows(**first | second), tmp_path / name)).added == 200 * is_new


def test_an_older_tree_does_not_know_its_day(db, url, tmp_path):
    db.ingest("t", file := save(rows(day="2027-01-01"), tmp_path / "today.csv"))
    forget_traits(url)
    with pytest.raises(SourceError, match=r"perhaps of another day.*--as-new"):
        db.ingest("t", save(rows(day="2027-01-02"), file))
    assert db.ingest("t", as_new=True).added == 200
    assert db.ingest("t", save(rows(day="2027-01-03"), file)).added == 200
