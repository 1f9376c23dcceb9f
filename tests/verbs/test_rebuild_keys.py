"""A key that `rebuild` is given must not make one row of several."""

import pandas as pd
import pytest

from birchdb import InvalidValueError, SourceError
from tests.sql import scalar
from tests.verbs.test_rebuild import AB, holds, people


def save(frame, path):
    frame.to_csv(path, index=False)
    return path


def days(folder, count=3):
    """Each numbers its rows from 1."""
    folder.mkdir()
    frames = [people(100, day).assign(day=f"2027-03-0{day + 1}") for day in range(count)]
    return frames, [save(each, folder / f"{day}.csv") for day, each in enumerate(frames)]


@pytest.mark.parametrize("first", [{}, {"key": "day,id"}])
@pytest.mark.parametrize("as_folder", [False, True])
def test_a_key_that_repeats_across_files(db, database_url, tmp_path, first, as_folder):
    frames, files = days(tmp_path / "days")
    for source in [tmp_path / "days"] if as_folder else files:
        db.run("t", source, **AB, **first)
    tree, given = db.tree("t"), files if first and not as_folder else None
    with pytest.raises(InvalidValueError, match=r"the key id .* 200 rows.*--key.*--sources-only"):
        tree.rebuild(given, key="id")
    holds(tree, pd.concat(frames))
    assert tree.rebuild(given, key="day,id").n == 300
    holds(tree, pd.concat(frames))
    assert scalar(database_url, "SELECT count(*) FROM t_labels") == 300


def test_equal_values_and_new_rows_do_not_hide_it(db, tmp_path):
    frames, _ = days(tmp_path / "days", 1)
    save(frames[0].assign(day="2027-03-02"), tmp_path / "days" / "1.csv")
    db.run("t", tmp_path / "days", **AB)
    save(people(500, 7, 101).assign(day="2027-03-03"), tmp_path / "days" / "2.csv")
    with pytest.raises(InvalidValueError, match=r"the key id .* 100 rows"):
        db.tree("t").rebuild(key="id")
    assert db.tree("t").rebuild(key="day,id").n == 700


def test_it_is_named_where_a_row_was_corrected_too(db, tmp_path):
    frames, files = days(tmp_path / "days")
    db.run("t", tmp_path / "days", **AB)
    frames[1].loc[5, "a"] += 1
    save(frames[1], files[1])
    with pytest.raises(InvalidValueError, match=r"the key id .* 200 rows"):
        db.tree("t").rebuild(key="id")
    db.tree("t").rebuild(key="day,id")
    holds(db.tree("t"), pd.concat(frames))


@pytest.mark.parametrize("is_counted_twice", [False, True])
def test_a_rolling_export_whose_key_names_the_same_rows(db, tmp_path, caplog, is_counted_twice):
    (folder := tmp_path / "exports").mkdir()
    frame = people(400, first=5001)
    save(frame[:300], folder / "0.csv")
    db.run("t", folder, **AB)
    tree = db.tree("t")
    frame.loc[[150, 250], "a"] += 1
    save(frame[100:], folder / "1.csv")
    with pytest.raises(SourceError, match="--key id"):
        tree.ingest()
    if is_counted_twice:
        assert tree.ingest(as_new=True).added == 102
        with pytest.raises(InvalidValueError, match=r"the key id .* 2 rows.*--sources-only"):
            tree.rebuild(key="id")
    tree.rebuild(key="id", sources_only=is_counted_twice)
    holds(tree, frame)
    assert "2 rows gave way" in caplog.text


def test_overlaps_and_other_columns_lose_no_key(db, tmp_path):
    frame = people(400, first=5001)
    frame.loc[:9, "c"] = frame.loc[390:, "a"] = None
    for start in (0, 100):
        db.run("t", save(frame[start : start + 300], tmp_path / f"{start}.csv"), **AB)
    assert db.tree("t").rebuild(key="id", columns=[*"abc"]).n == 380
