"""Money, units, times, booleans, categories and vectors, in files, frames and tables."""

import datetime as dt
import random
from contextlib import ExitStack

import numpy as np
import pandas as pd
import polars as pl
import pytest

from birchdb.errors import SourceError
from birchdb.sources.columns import choose_columns
from birchdb.sources.interface import Batch, Selection
from birchdb.sources.open import open_source
from birchdb.sources.read_options import ReadOptions
from tests.sources.reading import saved, table_source, workbook


@pytest.fixture(params=["csv", "jsonl", "xlsx", "pandas", "polars", "sqlite", "postgres"])
def texts(request, tmp_path):
    """Makes a source whose column v holds these texts, beside the numbers n."""
    url = str(tmp_path / "a.db")
    if request.param == "postgres":
        url = request.getfixturevalue("postgres_url")

    def make(values, **options):
        frame = pl.DataFrame({"n": [1.5] * len(values), "v": values})
        if request.param in ("sqlite", "postgres"):
            return stack.enter_context(table_source(url, "n real, v text", frame.rows(), **options))
        source = tmp_path / f"a.{request.param}"
        if request.param in ("csv", "jsonl"):
            (frame.write_csv if request.param == "csv" else frame.write_ndjson)(source)
        elif request.param == "xlsx":
            source = workbook(tmp_path, s=[frame.columns, *frame.rows()])
        else:
            source = frame if request.param == "polars" else frame.to_pandas()
        return open_source(source, ReadOptions(**options))

    with ExitStack() as stack:
        yield make


def csv_of(folder, values, name="v", **options):
    pl.DataFrame({"n": [1.5] * len(values), name: values}).write_csv(folder / "a.csv")
    return open_source(folder / "a.csv", ReadOptions(**options))


def whole(source, *features, **selection):
    return Batch.joined(list(source.batches(Selection(features, **selection))))


def numbers(source, **selection):
    return [None if x != x else x for x in whole(source, "v", **selection).values[:, 0].tolist()]


def seconds(source):
    return numbers(source, times=("v",))


def skipped(source):
    return choose_columns(source.columns()).skipped


def test_money_is_a_feature_in_every_source(texts):
    source = texts(["$20,000.00", "-$5.25", None, "$7"])
    assert (skipped(source), source.columns()[1].unit) == ({}, "$")
    assert numbers(source) == [20_000, -5.25, None, 7]


def test_mixed_currencies_are_an_error_in_every_source(texts):
    with pytest.raises(SourceError, match=r"row 3.*'€7' is not in \$.* one currency"):
        numbers(texts(["$5", "$6", "€7", "$8"]))


@pytest.mark.parametrize(
    ("written", "unit", "meant"),
    [
        (["€ 5,50", "€ 1.234,00"], "€", [5.5, 1234]),
        (["5,50\N{NO-BREAK SPACE}€", "1 234 €"], "€", [5.5, 1234]),
        (["$20,000", "$500"], "$", [20_000, 500]),
        (["($5.00)", "$ (6.50)", "$-7", "$ -", "8", "$9"], "$", [-5, -6.5, -7, 0, 8, 9]),
        (["R$ 1.234,56", "R$ 2,00"], "R$", [1234.56, 2]),
        (["USD 5.5", "6 USD"], "USD", [5.5, 6]),
        (["CHF 1'200.50", "CHF 3"], "CHF", [1200.5, 3]),
        (["₹1,23,456.50", "₹10"], "₹", [123_456.5, 10]),
        (["3.5%", "-12 %", "NA", "0"], "%", [3.5, -12, None, 0]),
        (["12 kg", "1.5kg", None], "kg", [12, 1.5, None]),
        (["1 month", "36 months"], "month", [1, 36]),
        (["85 m2", "90 m²"], "m²", [85, 90]),
        (["-3.5°C", "21 °C"], "°C", [-3.5, 21]),
        (["80 km/h", "5 km/h"], "km/h", [80, 5]),
    ],
)
def test_a_column_with_one_unit_is_numbers(tmp_path, written, unit, meant):
    source = csv_of(tmp_path, written)
    assert (source.columns()[1].unit, numbers(source)) == (unit, meant)
    assert numbers(open_source(pd.DataFrame({"v": written}))) == meant


def test_each_currency_may_bring_its_own_marks(tmp_path):
    path = saved(tmp_path, 'a,b,c,d\n"$20,000.00","€ 5,50",3.5%,1.25\n$5.00,"€ 1.000,00",4%,2\n')
    found = whole(open_source(path), *"abcd").values.tolist()
    assert found == [[20_000, 5.5, 3.5, 1.25], [5, 1000, 4, 2]]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (["€1.234", "€5"], "--decimal"),
        (["5 EUR", "6 USD"], "one currency"),
        (["3%", "4%", "0.05"], "row 3.* is not in %"),
        (["$3", "$4", "free"], "row 3.* is not a number"),
        (["12 kg"] * 5001 + ["500 g"] + ["12 kg"] * 5000, "row 5,002.* is not in kg"),
        (["40121", "40122", "oops"], "row 3.* is not a number"),
        (["40121", "4O122", "40123"], "row 2.* is not a number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_unlike_its_column_is_an_error(tmp_path, written, message):
    source = csv_of(tmp_path, written)
    assert skipped(source) == {}
    with pytest.raises(SourceError, match=message):
        numbers(source)


@pytest.mark.parametrize(
    "written",
    [
        ["12 kg", "500 g"],
        ["2 years", "3 years", "under a year"],
        ["40121B", "40122B"],
        ["1st", "1st"],
        ["40121", "40121B", "40122", "40123", "40125B"],
        [f"C{n}" if n in (7001, 7003) else str(n) for n in range(20_000)],
        ["113803", "A/5 21171", "373450", "PC 17599", "17463"],
    ],
    ids=lambda value: value[1],
)
def test_codes_and_mixed_units_are_text(tmp_path, written):
    assert skipped(csv_of(tmp_path, written)) == {"v": "text"}


COUNT = list(range(1, 31))
SCATTERED = random.Random(0).sample(range(20_000, 70_000), 30)
NAMED = "named like an identifier"


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        *((name, COUNT, "counts the rows") for name in ("#", "X", "...1", "Obs", "V1", "Sr.")),
        *((name, SCATTERED, NAMED) for name in ("CLIENTNUM", "acct_num", "CustomerCode", "phone")),
        *((name, SCATTERED, None) for name in ("X", "income", "sales_to_date", "lines_of_code")),
        *((name, COUNT, None) for name in ("week", "day", "education-num", "phone_calls")),
        *((name, SCATTERED, "dates saved as numbers") for name in ("order_date", "CreatedAt")),
        ("region_code", SCATTERED, "named like a code"),
        ("CUST_ID", ["C1", "C2"], NAMED),
        ("Date", [45_000.25, 45_001.5], "dates saved as numbers"),
        ("days_since_order_date", SCATTERED, None),
        ("card_id", ["1.23457E+11", "9.8E+12"], NAMED),
        ("iccid", ["1.23457E+15", "4.5E+15"], "identifiers saved in exponent form"),
        ("assets", ["1.23457E+11", "9.8E+12"], None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_numbers_that_measure_nothing_are_skipped(tmp_path, name, values, reason):
    assert skipped(csv_of(tmp_path, values, name)).get(name) == reason
    if not isinstance(values[0], str):
        assert skipped(open_source(pd.DataFrame({"n": 1.5, name: values}))).get(name) == reason


def test_a_code_is_a_category(tmp_path):
    source = open_source(pd.DataFrame({"region_code": [1, 2], "country_code": ["de", "fr"]}))
    assert choose_columns(source.columns(), categorical=True).skipped == {}


def test_a_counter_is_skipped_without_a_header_but_not_in_an_array(tmp_path):
    rows = np.column_stack([COUNT, SCATTERED])
    np.savetxt(tmp_path / "a.csv", rows, "%d", ",")
    assert skipped(open_source(tmp_path / "a.csv")) == {"x0": "counts the rows"}
    assert skipped(open_source(rows)) == {}


def test_a_table_has_counters_and_serial_dates_too(database_url):
    rows = list(zip(COUNT, SCATTERED, SCATTERED, strict=True))
    with table_source(database_url, '"X" int, order_date int, income int', rows) as source:
        assert skipped(source) == {"X": "counts the rows", "order_date": "dates saved as numbers"}


DAY = dt.datetime(2024, 1, 31, tzinfo=dt.UTC).timestamp()


def test_times_are_seconds_in_every_source(texts):
    source = texts(["01/02/2024", None, "01/31/2024", "2024-01-31T02:58:41.500Z"])
    assert skipped(source) == {"v": "dates or times"}
    assert seconds(source) == [DAY - 29 * 86_400, None, DAY, DAY + 10_721.5]
    with pytest.raises(SourceError, match=r"row 1.* is not a number"):
        numbers(source)


@pytest.mark.parametrize(
    ("text", "after"),
    [
        *((t, 0) for t in ("2024-01-31", "2024/1/31", "31.01.2024", "31/01/24", "31-01-2024")),
        *((t, 0) for t in ("31 Jan 2024", "31-JAN-24", "January 31, 2024", "1/31/2024 12:00 AM")),
        ("1/31/2024 1:05:09 pm", 47_109),
        ("2024-01-31 03:00:00+02", 3600),
        ("Wed, 31 Jan 2024 03:00:00 -0130", 16_200),
        ("01.02.2024", 86_400),
    ],
)
def test_spellings_of_a_time(tmp_path, text, after):
    source = csv_of(tmp_path, [text])
    assert (source.columns()[1].kind, seconds(source)) == ("time", [DAY + after])


def test_the_order_of_day_and_month_is_shown_or_given(tmp_path, small_blocks):
    unclear = ["01/02/2024"] * 200
    with pytest.raises(SourceError, match=r"row 1 .*'01/02/2024' could .* --date-order dmy"):
        seconds(csv_of(tmp_path, unclear))
    assert seconds(csv_of(tmp_path, unclear, date_order="dmy"))[0] == DAY + 86_400
    assert seconds(csv_of(tmp_path, [*unclear, "13/02/2024"]))[0] == DAY + 86_400
    with pytest.raises(SourceError, match=r"row 2 .* not a real date with the day first"):
        seconds(csv_of(tmp_path, ["13/02/2024", "02/13/2024"]))
    with pytest.raises(SourceError, match=r"row 2 .* not a real date"):
        seconds(csv_of(tmp_path, ["2024-02-28", "2024-02-30", "2024-03-01"]))


@pytest.mark.parametrize("number", [45_322, 20_240_131, DAY, DAY * 1000])
def test_dates_saved_as_numbers_can_be_times(tmp_path, number):
    source = csv_of(tmp_path, [number], "date")
    assert whole(source, "date", times=("date",)).values.tolist() == [[DAY]]


def test_the_earthquakes_have_their_dates(shared_data):
    path = shared_data / "tables" / "earthquakes.csv.gz"
    expected = pd.to_datetime(pd.read_csv(path)["Date"], format="mixed", utc=True)
    found = whole(open_source(path), "Date", times=("Date",)).values[:, 0]
    np.testing.assert_allclose(found, [each.timestamp() for each in expected], atol=1e-3)


TYPED = {
    "day": [dt.date(2024, 1, 31), None],
    "moment": [dt.datetime(2024, 1, 31, 0, 0, 5), None],
    "flag": [True, False],
    "code": [1.0, None],
}


def check_typed(source):
    assert [column.kind for column in source.columns()][:3] == ["time", "time", "boolean"]
    batch = whole(source, *TYPED, times=("day", "moment"), categories=tuple(TYPED))
    np.testing.assert_array_equal(batch.values, [[DAY, DAY + 5, 1, 1], [np.nan, np.nan, 0, np.nan]])
    first = [column.texts()[0] for column in batch.categories]
    assert first == ["2024-01-31", "2024-01-31 00:00:05", "true", "1"]
    assert batch.categories[3].codes[1] == -1


def test_typed_columns_read_as_their_text_does(tmp_path):
    frame = pl.DataFrame(TYPED)
    frame.write_csv(tmp_path / "a.csv")
    frame.write_ndjson(tmp_path / "a.jsonl")
    frame.to_pandas().to_csv(tmp_path / "b.csv", index=False)
    book = workbook(tmp_path, s=[frame.columns, *frame.rows()])
    for source in (frame, frame.to_pandas(), book, *tmp_path.glob("?.*")):
        check_typed(open_source(source))


def test_typed_columns_of_a_table(database_url):
    rows = pl.DataFrame(TYPED).with_columns(pl.col("day", "moment").cast(pl.String)).rows()
    with table_source(
        database_url, "day date, moment timestamp, flag boolean, code real", rows
    ) as t:
        check_typed(t)


def test_many_categories_come_as_codes_beside_numbers(texts):
    values = random.Random(0).choices(["a", " a", "b", "7.0", "7", "NA", "-", None], k=600)
    meant = {" a": "a", "7.0": "7", "NA": None, "-": None}
    batch = whole(texts(values, na=["-"]), "n", categories=("v",))
    assert batch.categories[0].texts().tolist() == [meant.get(each, each) for each in values]
    assert (sorted(batch.categories[0].values), batch.values.shape) == (["7", "a", "b"], (600, 1))


def test_a_vector_may_be_json_text(texts):
    source = texts(["[1, 2.5]", None, "[3,4]"])
    assert (source.columns()[1].width, skipped(source)) == (2, {"v": "a vector as text or bytes"})
    np.testing.assert_array_equal(whole(source, "v").values, [[1, 2.5], [np.nan] * 2, [3, 4]])


def test_a_vector_may_be_a_blob_of_float32(database_url):
    vectors = np.array([[1, 2.5, 3], [4, 5, 6]], "<f4")
    frame = pl.DataFrame({"v": [row.tobytes() for row in vectors]})
    for source in (open_source(frame), open_source(frame.to_pandas())):
        np.testing.assert_array_equal(whole(source, "v").values, vectors)
    declared = "v bytea" if "://" in database_url else "v blob"
    with table_source(database_url, declared, frame.rows()) as source:
        np.testing.assert_array_equal(whole(source, "v").values, vectors)


def test_more_spellings_of_a_missing_value(texts):
    source = texts(["Unknown"] * 5 + ["$5", "-", "-999", "$-999.00"], na=["unknown", "-", "-999"])
    assert numbers(source) == [None] * 5 + [5] + [None] * 3


def test_a_missing_number_is_known_in_any_type(database_url):
    options = {"na": ["-999", "-99.9"]}
    frame = pl.DataFrame({"v": [-999, -99.9, 1]}, {"v": pl.Float32})
    assert numbers(open_source(frame, ReadOptions(**options))) == [None, None, 1]
    array = open_source(frame.to_numpy(), ReadOptions(**options))
    assert np.isnan(whole(array, "x0").values).sum() == 2
    rows = [(-999, -99.9, 1, 2), (1, 2, 3, -999)]
    with table_source(database_url, "a int, b real, c int, d float8", rows, **options) as source:
        assert np.isnan(whole(source, *"abcd").values).sum() == 3
        assert np.isnan(whole(source, *"ab").values).sum() == 2


def test_with_no_missing_words_na_is_a_category(tmp_path):
    batch = whole(csv_of(tmp_path, ["NA", "ZA", None], na=[]), categories=("v",))
    assert batch.categories[0].texts().tolist() == ["NA", "ZA", None]
