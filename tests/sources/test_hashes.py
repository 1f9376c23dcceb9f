import datetime as dt
import json
import random
import sqlite3
import uuid
from contextlib import closing
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from birchdb.sources.hashes import hash_floats, hash_values
from birchdb.sources.interface import Batch, Selection
from birchdb.sources.open import open_source
from birchdb.sources.raw import objects
from tests.sources.reading import saved, table_source, workbook

MOMENT = dt.datetime(2024, 2, 29, 3, 4, 5, 120_000)
ALIKE = [
    [7, 7.0, "7", " 7\t", "\N{NO-BREAK SPACE}7", "7.00", "007", "+7", "7e0", Decimal("7.0")],
    [-7, "-7", np.int8(-7), np.float32(-7)],
    [0, -0.0, "-0", "0e5", False, "f", "FALSE", np.False_],
    [1, True, "true", "t", "True", 1 - 2**-53],
    [0.1, np.float32(0.1), "0.1", ".1", "0,1", "1e-01", 0.1 + 2**-56, Decimal("0.10")],
    [1e-70, "1e-70"],
    [2e-70, "2E-70"],
    [123456789.12, "123456789.12", 123456789.12000002],
    [123456789.13],
    [2**53 + 1, str(2**53 + 1), Decimal(2**53 + 1)],
    [2**53, 2.0**53],
    [-(2**63), -(2.0**63), str(-(2**63))],
    [2**64 - 1, np.uint64(2**64 - 1), str(2**64 - 1)],
    [2**64, 2.0**64],
    [2**64 + 1],
    [10**22, 1e22, "1E+22", Decimal("1e22")],
    [np.inf, "inf", "Infinity"],
    ["12e999"],
    ["13e999"],
    [dt.date(2024, 2, 29), dt.datetime(2024, 2, 29), "2024-02-29", "2024-02-29T00:00Z"],
    [
        *(MOMENT, MOMENT.replace(tzinfo=dt.UTC), pd.Timestamp(MOMENT), np.datetime64(MOMENT)),
        *("2024-02-29 03:04:05.12+00", "2024-02-29T03:04:05.120000000Z"),
        *("2024-02-29 03:04:05.120 UTC", "2024-02-28T21:34:05.12-05:30"),
    ],
    ["2023-02-29"],
    ["2023-03-01"],
    [dt.time(9, 30), "09:30", "9:30:00.000"],
    ["Zoë", " Zoë "],
    ["zoë"],
    ["two\nlines", "two\r\nlines"],
    [[1, 2.5], "[1.0, 2.5]", "{1,2.5}", np.array([1, 2.5], np.float32)],
    [[2.5, 1]],
    [["a", "b"], '["a", "b"]', "{a,b}", "['a', 'b']", {"b", "a"}],
    [{"k": "v"}, '{"k": "v"}'],
    [uuid.UUID(int=5), str(uuid.UUID(int=5))],
    [b"\xff\xab", "ffab"],
]


def hashed(*values):
    return hash_values(objects(values)).tolist()


def others(source, names=None):
    source = source if hasattr(source, "batches") else open_source(source)
    selection = Selection(others=tuple(names or source.names))
    return Batch.joined(list(source.batches(selection))).others


def test_values_agree_just_where_they_are_the_same():
    groups = [{*hashed(*group), *(hashed(value)[0] for value in group)} for group in ALIKE]
    assert [alike for alike, found in zip(ALIKE, groups, strict=True) if len(found) > 1] == []
    assert len(set().union(*groups) - {0}) == len(ALIKE)


def test_a_missing_value_is_zero():
    assert set(hashed(None, np.nan, "", "  ", "NA", "null", "\\N", pd.NaT, pd.NA)) == {0}
    assert hash_floats(np.array([[np.nan]])).tolist() == [[0]]


def test_the_hashes_that_trees_have_stored_stay():
    found = hashed(7, -(2**70), 0.1, 1e9 + 0.5, "a longer text", MOMENT, "9:30", [1, 2], ["a"])
    assert found == [
        7191089600892374487,
        11077043876241461672,
        13581918390902753297,
        5638028359379337539,
        6712037112725550412,
        3821734979675060420,
        15351225064070067860,
        5519344393349721661,
        11735352659838379832,
    ]


def test_no_value_is_too_odd():
    class Mute:
        def __str__(self):
            raise RuntimeError

    odd = [Mute(), "\ud800", 10**5000, Decimal("sNaN"), Decimal("1e99999"), 1j, "[1,", "[1,{}]"]
    odd += [[[1], [2, 3]], [2**70], {1: b""}, "1e", "-", "9" * 5000 + ".5", "\0", "2024-01-01T"]
    assert len(hashed(*odd)) == len(odd)


def test_numbers_and_times_agree_with_their_text():
    rng = np.random.default_rng(0)
    doubles = rng.normal(size=20_000) * 10.0 ** rng.integers(-30, 30, 20_000)
    # Halfway between two float32, where the last bit of the parser decides.
    edges = (rng.random(2000).astype(np.float32).astype(float).view(np.int64) + 2**28).view(float)
    wholes = rng.integers(-(2**63), 2**63 - 1, 5000)
    moments = rng.integers(-6 * 10**16, 25 * 10**16, 5000).astype("M8[us]")
    for array in (doubles, edges, doubles.astype(np.float32), wholes, moments):
        assert hash_values(array).tolist() == hashed(*map(str, array))
    assert len(set(hash_values(wholes))) == len(wholes)


def test_different_texts_differ():
    rng = random.Random(0)
    texts = {"x" + "".join(rng.choices("ab-", k=rng.randrange(20))) for _ in range(50_000)}
    assert len(set(hashed(*texts))) == len(texts)


def table(n_rows):
    rng = np.random.default_rng(0)
    moments = (rng.integers(0, 2 * 10**12, n_rows)).astype("M8[ms]")
    columns = {
        "whole": rng.integers(-(10**9), 10**9, n_rows),
        "double": rng.normal(size=n_rows) * 100,
        "single": rng.random(n_rows).astype(np.float32),
        "flag": rng.random(n_rows) < 0.5,
        "day": moments.astype("M8[D]"),
        "moment": moments,
        "word": rng.choice(["Zoë", "a, b", "12", "40121B"], n_rows),
    }
    holed = {n: pa.array(c, mask=rng.random(n_rows) < 0.1) for n, c in columns.items()}
    return pl.DataFrame(pa.table({"n": np.arange(n_rows)} | holed))


@pytest.mark.parametrize("n_rows", [30, 700])
def test_a_table_hashes_alike_in_every_format(tmp_path, n_rows):
    frame = table(n_rows)
    zoned = frame.with_columns(
        pl.col("moment").dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Kolkata")
    )
    frame.write_parquet(tmp_path / "a")
    frame.write_csv(tmp_path / "b")
    zoned.write_csv(tmp_path / "c", separator=";", decimal_comma=True)
    frame.write_ndjson(tmp_path / "d")
    pd.read_csv(tmp_path / "b").to_csv(tmp_path / "e", index=False)
    sources = [
        *(tmp_path / name for name in "abcde"),
        *(zoned, frame.lazy(), frame.to_arrow(), zoned.to_pandas()),
        frame.with_columns(pl.col("word").cast(pl.Categorical)).to_pandas().convert_dtypes(),
        frame.to_pandas(use_pyarrow_extension_array=True),
        workbook(tmp_path, s=[frame.columns, *frame.rows()]),
        frame.rows(),
    ]
    expected = others(frame)
    np.testing.assert_array_equal(expected == 0, frame.select(pl.all().is_null()).to_numpy())
    for number, source in enumerate(sources):
        np.testing.assert_array_equal(others(source), expected, str(number))
    np.testing.assert_array_equal(others(frame[3:5]), expected[3:5])
    np.testing.assert_array_equal(hash_floats(frame["double"].to_numpy()), expected[:, 2])
    np.save(tmp_path / "f.npy", frame.select("whole", "double").to_numpy())
    np.testing.assert_array_equal(others(tmp_path / "f.npy"), expected[:, 1:3])


def test_a_database_table_hashes_as_its_file_does(database_url):
    frame = table(40).with_columns(
        price=pl.lit(Decimal("1.50")), blob=pl.lit(b"\xff\0"), vector=pl.lit([1.5, 2.0])
    )
    types = "n int, whole bigint, double float8, single real, flag boolean, day date, "
    types += "moment timestamptz, word char(9), price numeric, blob bytea, vector real[]"
    rows = frame.with_columns(
        pl.col("day", "price").cast(pl.String),
        pl.col("moment").dt.to_string() + "+00",
        vector=pl.lit("{1.5,2}"),
    ).rows()
    with table_source(database_url, types, rows) as source:
        np.testing.assert_array_equal(others(source), others(frame))
        for features in (("n",), ("n", "whole", "double", "single")):
            (batch,) = source.batches(Selection(features, ("n",), others=("word", "blob")))
            np.testing.assert_array_equal(batch.others, others(frame, ["word", "blob"]))


def test_sqlite_text_need_not_be_valid(tmp_path):
    path = str(tmp_path / "a.db")
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("CREATE TABLE t AS SELECT 1 AS n, CAST(x'61ff' AS TEXT) AS word")
    with table_source(path) as source:
        assert others(source).all()


def test_json_lists_and_long_numbers_hash_as_values(tmp_path, small_blocks):
    values = [1e23, 2**70 + 1, [1.5, 2], {"a": 'b"'}, "x"]
    for value in values:
        text = map(json.dumps, [{"v": "plain"}] * 40 + [{"v": value}])
        assert others(saved(tmp_path, "\n".join(text), "a.jsonl"))[-1].tolist() == hashed(value)


def test_a_batch_keeps_its_hashes_when_it_is_cut_and_joined():
    frame = table(20)
    (batch,) = open_source(frame).batches(Selection(("n",), others=("word",), categories=("word",)))
    joined = Batch.joined([batch[10:], batch[np.arange(20) < 10]])
    order = [*range(10, 20), *range(10)]
    np.testing.assert_array_equal(joined.others, batch.others[order])
    assert joined.categories[0].texts().tolist() == frame["word"][order].to_list()
