import datetime
import gzip
import io
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from birchdb.errors import SourceError
from birchdb.sources.interface import Column
from birchdb.sources.open import as_matrix, open_source
from tests.sources.reading import kinds, read, read_keys, read_text, saved, workbook


def records(data):
    return [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]


def as_parquet(data, folder):
    pl.DataFrame(data).write_parquet(folder / "no suffix")
    return folder / "no suffix"


def as_json_lines(data, folder):
    return saved(folder, "".join(json.dumps(r) + "\n" for r in records(data)), "no suffix")


WITH_LISTS = {
    "pandas": lambda data, _: pd.DataFrame(data),
    "pandas nullable": lambda data, _: pd.DataFrame(data).convert_dtypes(),
    "pandas arrow": lambda data, _: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda data, _: pl.DataFrame(data),
    "polars lazy": lambda data, _: pl.LazyFrame(data),
    "arrow": lambda data, _: pa.table(data),
    "parquet": as_parquet,
    "jsonl": as_json_lines,
}
FORMATS = WITH_LISTS | {
    "xlsx": lambda data, folder: workbook(folder, s=[list(data), *zip(*data.values(), strict=True)])
}
every_format = pytest.mark.parametrize("make", FORMATS.values(), ids=FORMATS)
formats_with_lists = pytest.mark.parametrize("make", WITH_LISTS.values(), ids=WITH_LISTS)

DATA = {
    "customer_id": [7, None, 9],
    "^name.*$": ["007", "Bob", "Ann"],
    "age": [25, 61, 33],
    "spend": [1.5, None, -2.0],
    "active": [True, False, True],
}


@every_format
def test_every_format_gives_the_same_table(tmp_path, make):
    source = make(DATA, tmp_path)
    assert read(source) == (["age", "spend"], [[25, 1.5], [61, None], [33, -2]])
    assert read(source, include=["ACTIVE", "age"])[1] == [[1, 25], [0, 61], [1, 33]]
    assert read_keys(source, "customer_id").tolist() == ["7", None, "9"]
    assert read_keys(source, "^name.*$").tolist() == ["007", "Bob", "Ann"]
    assert read_text(source)[1][1] == [None, "Bob", "61", None, "False"]


@every_format
def test_a_stray_word_among_numbers_as_text_is_an_error(tmp_path, make):
    with pytest.raises(SourceError, match=r"row 3.*column 'v': 'oops' is not a number"):
        read(make({"u": [1, 2, 3], "v": ["1", "2.5", "oops"]}, tmp_path))


@formats_with_lists
def test_a_list_column_is_a_vector(tmp_path, make):
    for second in ([3.0, None], None):
        source = make({"v": [[1.0, 2.0], second], "a": [5, 6]}, tmp_path)
        assert open_source(source).columns()[0] == Column("v", "vector", 2)
        assert read(source)[1] == [[1, 2, 5], [second and 3, None, 6]]
    with pytest.raises(SourceError, match=r"row 3.* has 1 values, where other rows have 2"):
        read(make({"v": [[1, 2], [3, 4], [5]]}, tmp_path))


@formats_with_lists
def test_a_list_of_text_is_a_basket(tmp_path, make):
    source = make({"n": [1, 2, 3], "bought": [["a", "b"], ["c"], None]}, tmp_path)
    assert read_text(source, baskets=True) == (["items"], [[("a", "b")], [("c",)], [()]])


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_typed_columns(make):
    frame = make(
        {
            "k": [2**62 + 1, 5],
            "huge": np.array([2**64 - 1, 1], np.uint64),
            "price": [Decimal("1.10"), Decimal("2.50")],
            "day": [datetime.date(2024, 1, 2)] * 2,
        }
    )
    keys = read_keys(frame, "k")
    assert (keys.dtype, keys.tolist()) == (np.int64, [2**62 + 1, 5])
    assert read_keys(frame, "huge").tolist() == [str(2**64 - 1), "1"]
    assert read_keys(frame, "day").tolist() == ["2024-01-02"] * 2
    assert read(frame, include=["price"])[1] == [[1.1], [2.5]]
    with pytest.raises(SourceError, match="2024-01-02 is not a number"):
        read(frame, include=["day"])


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_long_frames_keep_their_order(make):
    values = np.arange(150_000)
    np.testing.assert_array_equal(read_keys(make({"k": values}), "k"), values)


def test_pandas_labels_and_index():
    unnamed = pd.DataFrame([[1.0, 2.0]])
    assert (open_source(unnamed).is_named, read(unnamed)[0]) == (False, ["x0", "x1"])
    assert read(pd.DataFrame([[1, 2]], columns=[2020, ("a", "sum")]))[0] == ["2020", "a_sum"]
    indexed = pd.DataFrame({"k": [8, 9], "v": [1, 2]}).set_index("k")
    assert (read(indexed)[0], read_keys(indexed, "k").tolist()) == (["v"], [8, 9])
    with pytest.raises(SourceError, match="2 columns named 'a'"):
        read(pd.DataFrame([[1, 2]], columns=["a", "a"]))


def test_a_frame_is_left_as_it_was():
    frame = pd.DataFrame({"t": pd.Series(["a", np.nan], dtype=object), "v": [1.0, np.nan]})
    before = repr(frame)
    assert read_text(frame)[1] == [["a", "1"], [None, None]]
    assert repr(frame) == before


@pytest.mark.parametrize(
    ("month", "number"), [("9", 9), ("09", 9), ("__HIVE_DEFAULT_PARTITION__", None)]
)
def test_the_folders_above_a_parquet_file_are_columns(tmp_path, month, number):
    part = tmp_path / "town=S%C3%A3o" / f"month={month}" / "0.parquet"
    part.parent.mkdir(parents=True)
    pl.DataFrame({"v": [1.5]}).write_parquet(part)
    roles = {column.name: column.role for column in open_source(part).columns()}
    assert roles == {"v": None, "town": "partition column", "month": "partition column"}
    assert (read(part)[0], read(part, include=["month"])[1]) == (["v"], [[number]])
    assert read_text(part, ["town"])[1] == [["São"]]


def test_json_keys_stay_as_typed(tmp_path):
    keys = ["1.1", "1.10", "5", "99999999999999999999"]
    path = saved(tmp_path, "".join(f'{{"k": {key}}}\n' for key in keys), "data.jsonl")
    assert read_keys(path, "k").tolist() == keys


def test_json_fields_may_appear_late(tmp_path, small_blocks):
    text = '{"a": 1}\n\n' * 300 + '{"b": 2, "a": NaN}\n'
    names, rows = read(saved(tmp_path, gzip.compress(text.encode("utf-16")), "data.jsonl.gz"))
    assert (names, rows[0], rows[-1], len(rows)) == (["a", "b"], [1, None], [None, 2], 301)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 1', "line 4 is not valid JSON"),
        ('[{"a": 1}]', "line 4 is one JSON array"),
        ('{"a": true}', "row 4 .* True is not a number"),
        ('{"a": [1]}', "row 4 .* is not a number"),
        ('{"a": 1' + "0" * 400 + "}", "row 4 .* too large"),
        ("[" * 100_000, "line 4 is not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_json_line_is_named(tmp_path, line, message):
    with pytest.raises(SourceError, match=message):
        read(saved(tmp_path, '{"a": 1}\n' * 3 + line, "data.jsonl"))


@pytest.mark.parametrize("name", ["b", "a.", "ax(", "é", 'a": 1, "a', ""])
def test_a_field_is_noticed_among_many_like_lines(tmp_path, small_blocks, name):
    known = '{"a": 1, "a.(": 2.5e3, "t": "\\"b\\": 3"}\n' * 100
    path = saved(tmp_path, known + json.dumps({name: 7}) + "\n" + known, "data.jsonl")
    assert list(kinds(path)) == ["a", "a.(", "t", name]


@pytest.mark.parametrize(
    "line", ['{"a": 01}', '{"a": 1,}', '{"a": 1}{"a": 2}', '{"t": "\\x"}', "7"]
)
def test_a_bad_json_line_is_named_among_many_like_lines(tmp_path, small_blocks, line):
    known = '{"a": 1, "t": "x"}\n' * 200
    with pytest.raises(SourceError, match="line 201 is"):
        read(saved(tmp_path, f"{known}{line}\n{known}", "data.jsonl"))


def test_the_table_is_found_in_a_workbook(tmp_path):
    table = [[], [None, "Sales"], [], [None, "a", "b"], [None, 1, "2,5"], [], [None, 3, "#N/A"]]
    path = workbook(tmp_path, blank=[], notes=[["Read me"]], data=table, more=[["c"], [9]])
    assert read(path) == (["a", "b"], [[1, 2.5], [3, None]])
    assert read(path, sheet="MORE") == read(path, sheet=4) == (["c"], [[9]])
    with pytest.raises(SourceError, match="no sheet 'x'; it has 'blank'"):
        read(path, sheet="x")


def test_a_formula_error_is_not_a_missing_value(tmp_path):
    path = workbook(tmp_path, s=[["a"], [1], [], [2], ["#DIV/0!"]])
    with pytest.raises(SourceError, match=r"row 3 \(sheet row 5\), column 'a': '#DIV/0!'"):
        read(path)


@pytest.mark.parametrize("dtype", ["f8", ">f4", "i2"])
@pytest.mark.parametrize("order", "CF")
def test_arrays_and_npy_files(tmp_path, dtype, order):
    array = np.array([[1, 2], [3, 4]], dtype=dtype, order=order)
    np.save(tmp_path / "a.npy", array)
    for source in (array, array.tolist(), tmp_path / "a.npy"):
        assert not open_source(source).is_named
        assert read(source) == (["x0", "x1"], [[1, 2], [3, 4]])
        assert read(source, include=["x1"])[1] == [[2], [4]]


def test_nested_lists_may_hold_text():
    assert kinds([["a", 1.5], ["b", None]]) == {"x0": "text", "x1": "number"}
    assert read_text(np.array([["a", "b"]]))[1] == [["a", "b"]]
    assert read_text([["a"], {"c", "b"}], baskets=True)[1] == [[("a",)], [("b", "c")]]


def test_an_npy_file_is_never_unpickled(tmp_path):
    content = io.BytesIO()
    np.save(content, np.array([[1, None]], dtype=object))
    with pytest.raises(SourceError, match="Python objects"):
        read(saved(tmp_path, content.getvalue()))


def test_as_matrix_copies_only_when_it_must():
    for dtype in (np.float32, np.float64):
        array = np.ones((3, 2), dtype)
        assert as_matrix(array) is array
        assert as_matrix(array.T).flags.c_contiguous
    assert as_matrix([[1, 2]]).dtype == np.float64
    assert np.isnan(as_matrix([[1, None]])[0, 1])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        ([1, 2], "reshape"),
        (np.ones((2, 2, 2)), "must be 2-D"),
        (np.ones((2, 0)), "no columns"),
        ([[1, 2], [3]], "differ in length"),
        ([[1j]], "complex"),
        ([["1"]], "text"),
        ([["1", None]], "text"),
        (np.ma.masked_equal([[1, 2]], 2), "masked"),
        ({"a": [1]}, "'dict'"),
    ],
)
def test_as_matrix_names_what_is_wrong(array, message):
    with pytest.raises(SourceError, match=message):
        as_matrix(array)
