import bz2
import csv
import gzip
import io
import json
import lzma
import random
import zipfile

import numpy as np
import pandas as pd
import pytest

from birchdb.errors import InvalidValueError, SourceError
from birchdb.limits import MAX_LINE_BYTES
from birchdb.sources.interface import Selection
from birchdb.sources.open import ReadOptions, open_source
from tests.sources.reading import kinds, read, read_keys, read_text, saved

CLEAN = "name,größe,spend\nZoë,25,1200.5\nBob,61,-3.25\nAnn,33,\nDee,47,8\n"
ROWS = [[25, 1200.5], [61, -3.25], [33, None], [47, 8]]
BODY = CLEAN.partition("\n")[2]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


SAVED_AS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "cr cr lf": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1200", "1.200"),
    "thousands spaces": GERMAN.replace("1200", "1\N{NO-BREAK SPACE}200"),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"'),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "padded": CLEAN.replace(",", " , "),
    "spaced quotes": CLEAN.replace("Bob,61", ' "B, b", "61"'),
    "stray quote": CLEAN.replace("Bob", 'Bob 6"'),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "trailing delimiter in the header": CLEAN.replace("\n", ",\n", 1),
    "trailing delimiter in the rows": CLEAN.replace(BODY, BODY.replace("\n", ",\n")),
    "blank rows": "\n" + CLEAN.replace("Bob", "\n  \n,,\nBob") + ",,\n\n",
    "title": "Customers, by spend\n\n" + CLEAN,
    "padded notes": "Report,,\nVersion,2,\n,,\n" + CLEAN,
    "comments": "# made by hand, today, twice\n" + CLEAN,
    "sep line": "sep=;\n" + GERMAN,
    "group names": ",Values,\n" + CLEAN,
    **{f"missing as {w}": CLEAN.replace("33,", f"33,{w}") for w in ("NA", "n/a", "NULL", "?")},
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")},
    "doubled tab": CLEAN.replace(",", "\t").replace("Bob\t", "Bob\t\t"),
    "doubled tab in the header": CLEAN.replace(",", "\t").replace("name\t", "name\t\t"),
    "money": CLEAN.replace("1200.5", '"$1,200.50"')
    .replace("-3.25", "($3.25)")
    .replace(",8", ",$8"),
    "euros": GERMAN.replace("1200,5", "1.200,50 €")
    .replace("-3,25", "-3,25 €")
    .replace(";8", ";8 €"),
    "zip": zipped({"data/a.csv": CLEAN, "__MACOSX/data/._a.csv": "", "README.txt": "Hello"}),
    "zip of utf-16": zipped({"export.txt": CLEAN.encode("utf-16")}),
    "arff": "% By hand\n@RELATION r\n@attribute name string\n@ATTRIBUTE 'größe' REAL\n"
    + "@attribute spend numeric\n\n@data\n"
    + BODY.replace("33,", "33,?"),
    "R, with row names": "größe spend\n" + BODY.replace("33,", "33,NA").replace(",", " "),
    "R, with tabs": "größe\tspend\n" + BODY.replace(",", "\t").replace("33\t", "33\tNA"),
    "R, with spaces in row names": "größe spend\n"
    + BODY.replace("33,", "33,NA")
    .replace(",", " ")
    .replace("Bob", "Fiat 128")
    .replace("Dee", "D e e"),
    "PAR1": CLEAN.replace("name", "PAR1"),
    **{module.__name__: module.compress(CLEAN.encode()) for module in (gzip, bz2, lzma)},
}


@pytest.mark.parametrize("variant", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, variant):
    assert read(saved(tmp_path, SAVED_AS[variant], "no suffix [1]*")) == (["größe", "spend"], ROWS)


@pytest.mark.parametrize(
    ("content", "names", "rows"),
    [
        ("1,2\n3,4\n", ["x0", "x1"], [[1, 2], [3, 4]]),
        ("0,1\n2,3\n", ["x0", "x1"], [[0, 1], [2, 3]]),
        ("7\n", ["x0"], [[7]]),
        ("v\n1.5\n2\n", ["v"], [[1.5], [2]]),
        ("  1.5   2\n 30\t4e1 \n", ["x0", "x1"], [[1.5, 2], [30, 40]]),
        ("# a b\n1 2\n3 4\n", ["a", "b"], [[1, 2], [3, 4]]),
        ("# a,b\n1,2\n3,4\n", ["a", "b"], [[1, 2], [3, 4]]),
        ("1,5;2,5\n3,5;4\n", ["x0", "x1"], [[1.5, 2.5], [3.5, 4]]),
        ("My data\n1,2,3\n4,5,6\n", ["x0", "x1", "x2"], [[1, 2, 3], [4, 5, 6]]),
        ("p,,\nq,NA,\nr,1,2\ns,3,4\n", ["x1", "x2"], [[None] * 2, [None] * 2, [1, 2], [3, 4]]),
        ("p,1,\nr,1,2\ns,3,4\n", ["x1", "x2"], [[1, None], [1, 2], [3, 4]]),
        ("a,b\nNA,NA\n1,2\n", ["a", "b"], [[None, None], [1, 2]]),
        (",a,b\n0,1,2\n1,3,4\n", ["a", "b"], [[1, 2], [3, 4]]),
        (",0,1\n0,1,2\n1,3,4\n", ["0", "1"], [[1, 2], [3, 4]]),
        ("0,1\n1.5,2\n3,4\n", ["0", "1"], [[1.5, 2], [3, 4]]),
        ("land,2019,2020\nA,1,2\nB,3,4\n", ["2019", "2020"], [[1, 2], [3, 4]]),
        ('"a" "b"\n"1" 5 6\n"2" 7 8\n"3" 9 1\n', ["a", "b"], [[5, 6], [7, 8], [9, 1]]),
        ('"a\nb",c\n1,2\n', ["a\nb", "c"], [[1, 2]]),
        ("full name,age\nAnn Lee,3\nBo Li,4\n", ["age"], [[3], [4]]),
        ("t,v\nx^,1\n", ["v"], [[1]]),
        (
            "1\t\t2\n3\t4\n5\t6\n7\t\t8\n9\t1\n",
            ["x0", "x1"],
            [[1, 2], [3, 4], [5, 6], [7, 8], [9, 1]],
        ),
        ("a t u\np 1 x y\nq 2 x y\nr 3 x z\n", ["a"], [[1], [2], [3]]),
        ("mass\n12 kg\n13 kg\n14 kg\n", ["mass"], [[12], [13], [14]]),
        ("price\n€ 5,50\n€ 6,25\n€ 7,00\n", ["price"], [[5.5], [6.25], [7]]),
    ],
)
def test_the_header_is_told_from_the_data(tmp_path, content, names, rows):
    assert read(saved(tmp_path, content)) == (names, rows)


@pytest.mark.parametrize(
    ("content", "message", "option", "rows"),
    [
        ('a,b\n"1,234",5\n', "fraction or a number of th", {"decimal": "."}, [[1234, 5]]),
        ('a,b\n"1,234",5\n', "--decimal", {"decimal": ","}, [[1.234, 5]]),
        ("a;b\n1.234;5\n", "--decimal", {"decimal": ","}, [[1234, 5]]),
        ("a;b\n1.234;5,5\n", "--decimal", {"decimal": ","}, [[1234, 5.5]]),
        ("1,to\n2,3\n4,5\n", "--header", {"header": True}, [[2, 3], [4, 5]]),
        ("a,b\nkg,m\n1,2\n3,4\n", "row 1 .*--skip-rows", {"skip_rows": 2}, [[1, 2], [3, 4]]),
        ("v\n1,5\n2,5\n", "--delimiter", {"delimiter": "tab"}, [[1.5], [2.5]]),
    ],
)
def test_doubt_is_an_error_that_an_option_settles(tmp_path, content, message, option, rows):
    path = saved(tmp_path, content)
    with pytest.raises(SourceError, match=message):
        read(path)
    assert read(path, **option)[1] == rows


@pytest.mark.parametrize("row", [1, 2, 150, 300])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("p,1,oops", r"row {row} \(line {line}\), column 'b': 'oops' is not a number"),
        ("p,$5,2", r"row {row} .* column 'a': '\$5' is not a plain number"),
        ("p,10²,2", "row {row} .* is not a number"),
        ("p,-,2", "row {row} .* could be zero"),
        ('p,"1,234",2', "row {row} .* could be a fraction"),
        ('p,"1,5",2', "row {row} .* as the decimal mark"),
        ("p,1", "line {line} has 2 field"),
        ("p", "line {line} has 1 field"),
        ("p,1,2,3", "line {line} has 4 field"),
        ('"p,1,2', "line {line}"),
    ],
)
def test_a_bad_line_is_named_wherever_it_is(tmp_path, small_blocks, row, line, message):
    lines = ["t,a,b"] + ["p,1.5,2"] * 300
    lines[row] = line
    with pytest.raises(SourceError, match=message.format(row=row, line=row + 1)):
        read(saved(tmp_path, "\n".join(lines) + "\n"))


def test_a_short_and_a_long_row_do_not_cancel_out(tmp_path):
    with pytest.raises(SourceError, match="line 4 has 2"):
        read(saved(tmp_path, "a,b,c\n1,2,3\n1,2,3\n1,2\n1,2,3,4\n"), include=["a"])


def test_a_missing_closing_quote_does_not_swallow_a_row(tmp_path):
    with pytest.raises(SourceError, match="line 3: a quoted field"):
        read(saved(tmp_path, 't,v\n"Ann",1\n"Bob,2\n"Cy",3\n"Di,4\n"Ed",5\n'))


def test_a_totals_row_is_refused_but_not_a_firm_named_total(tmp_path):
    with pytest.raises(SourceError, match=r"row 3 .* is a totals row"):
        read(saved(tmp_path, "firm,a\nShell,1\nEni,2\nTotal,3\n"))
    assert read(saved(tmp_path, "firm,a\nShell,1\nEni,2\nTotal,9\n"))[1] == [[1], [2], [9]]


def test_a_fraction_after_many_integers_is_kept(tmp_path):
    _, rows = read(saved(tmp_path, "v,w\n" + "1,2\n" * 100_000 + "1.5,2\n"))
    assert (len(rows), rows[-1]) == (100_001, [1.5, 2])


def test_a_column_that_starts_empty_is_judged_by_what_comes_later(tmp_path, small_blocks):
    path = saved(tmp_path, "a,late,never\n" + "1,,\n" * 500 + "2,7.5,\n")
    assert kinds(path) == {"a": "integer", "late": "number", "never": "empty"}
    assert read(path)[1][-1] == [2, 7.5]


def test_keys_stay_as_typed(tmp_path):
    keys = ["1.1", "1.10", "007", "12345678901234567890", "NA", ""]
    path = saved(tmp_path, "k,v\n" + "".join(f"{key},1\n" for key in keys))
    assert read_keys(path, "k").tolist() == [*keys[:-1], None]


def test_one_column_can_be_key_feature_and_weight(tmp_path):
    source = open_source(saved(tmp_path, "k,v\n07,1\n8,\n"))
    for _ in range(2):
        (batch,) = source.batches(Selection(("v", "k"), ("k",), "v"))
        np.testing.assert_array_equal(batch.values, [[1, 7], [np.nan, 8]])
        np.testing.assert_array_equal(batch.weights, [1, np.nan])
        assert batch.keys[0].tolist() == ["07", "8"]


def test_true_and_false_are_features_only_on_request(tmp_path):
    path = saved(tmp_path, "a,flag\n1,TRUE\ninf,false\n")
    assert read(path) == (["a"], [[1], [np.inf]])
    assert read(path, include=["flag"])[1] == [[1], [0]]


@pytest.mark.parametrize("seed", range(40))
def test_what_the_csv_module_writes_comes_back(tmp_path, small_blocks, seed):
    rng = random.Random(seed)
    pieces = rng.sample(["a", "é", " ", ",", ";", '"', "\n", "\t", "#", "\r\n", "'"], 3)
    rows = [
        [
            f"k{''.join(rng.choices(pieces, k=rng.randrange(4)))}z",
            rng.choice([rng.gauss(0, 1e3), rng.randrange(9), 1e-300, None]),
            rng.random(),
        ]
        for _ in range(120)
    ]
    order = rng.sample(range(3), 3)
    text = io.StringIO()
    writer = csv.writer(
        text,
        delimiter=rng.choice(",;\t"),
        quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    )
    writer.writerows([row[i] for i in order] for row in [["t", "a", "b"], *rows])
    path = saved(tmp_path, text.getvalue())
    assert read(path, include=["a", "b"])[1] == [row[1:] for row in rows]
    assert read_keys(path, "t").tolist() == [row[0] for row in rows]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\n \n", "is empty"),
        (b"a,b\n", "no rows"),
        (b"a,b\nx,y\n", "no numeric column"),
        (gzip.compress(b"a,b\n" + b"1,2\n" * 200_000)[:-20], "cut short"),
        (b"a,b\n" + b"1,x\n" * 100_000 + b"1,\xe9\n", "--encoding"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "image/png"),
        (b"PK\x03\x04 no more", "workbook"),
        (zipped({"a.csv": CLEAN, "b.csv": CLEAN}), "zip archive of 'a.csv', 'b.csv'"),
        (zipped({"a.csv": CLEAN * 9}).replace(b"a.csv", b"b.csv", 1), "cannot read"),
        (b"@relation r\n@attribute a real\n", "@data"),
        (b"@relation r\n@attribute a real\n@data\n{1 5}\n", "line 4: there is no attribute"),
        (b"a\tb\tc\n1\t2\t3\n1\t\t\t3\n4\t5\t6\n", "line 3 has 4 field"),
        (b"name,age\nAnn,3,50\nBob,4,60\nCy,5,70\n", "line 2 has 3 field"),
        (b"PAR1 no more", "Parquet"),
        (b"\x93NUMPY no more", "NumPy"),
        (b"1," * 70_000, "columns"),
        (gzip.compress(b"a,b\n1,2\n" + b"1" * (MAX_LINE_BYTES + 1), 1), "line past the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_its_cause(tmp_path, content, message):
    with pytest.raises(SourceError, match=message):
        read(saved(tmp_path, content))


def test_a_path_is_local_and_literal(tmp_path):
    saved(tmp_path, CLEAN)
    with pytest.raises(SourceError, match="there is no file"):
        open_source(tmp_path / "*.csv")
    with pytest.raises(SourceError, match="not a URL") as caught:
        open_source("nothing://user:secret@invalid/data.csv")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("delimiter", "^~:!\x01")
def test_any_delimiter_can_be_given(tmp_path, delimiter):
    path = saved(tmp_path, "x,y\n1,2\n3,4\n".replace(",", delimiter))
    assert read(path, delimiter=delimiter) == (["x", "y"], [[1, 2], [3, 4]])


def test_arff_has_quotes_comments_classes_and_sparse_rows(tmp_path, small_blocks):
    head = "@relation r\n@attribute a numeric\n@attribute 'the name' string\n"
    head += "@attribute class{0,1}\n@attribute b integer\n@data\n" + "1,x,1,2\n" * 60
    rows = "% 1,2\n1.5, 'O\\'Neil, 5%', 0, 3 % why\n\n{1 'a b', 3 4}\n?,?,1,5\n%\n"
    path = saved(tmp_path, head + rows)
    assert read(path) == (["a", "b"], [[1, 2]] * 60 + [[1.5, 3], [0, 4], [None, 5]])
    found = read_text(path, ["the name", "class"])[1][-3:]
    assert found == [["O'Neil, 5%", "0"], ["a b", "0"], [None, "1"]]


def test_an_encoding_can_be_given(tmp_path):
    assert read(saved(tmp_path, "вес\n1\n".encode("cp1251")), encoding="cp1251")[0] == ["вес"]


@pytest.mark.parametrize(
    "option",
    [
        {"format": "doc"},
        {"delimiter": ";;"},
        {"decimal": "x"},
        {"encoding": "hex"},
        {"skip_rows": -1},
    ],
)
def test_bad_options_are_refused(option):
    with pytest.raises(InvalidValueError):
        ReadOptions(**option)


def test_categories_are_text(tmp_path):
    path = saved(tmp_path, "odor,legs\nnone,04\n?, 2\n")
    assert read_text(path) == (["odor", "legs"], [["none", "04"], [None, "2"]])
    assert read_text(saved(tmp_path, "x,s\nx,y\nb,s\n"))[0] == ["x0", "x1"]


@pytest.mark.parametrize(
    ("content", "baskets"),
    [
        ('milk, rye bread,\n\n"a, b"\n', [("milk", "rye bread"), ("a, b",)]),
        ("1 2 3 \n4\n", [("1", "2", "3"), ("4",)]),
        ("whole milk\n", [("whole milk",)]),
    ],
)
def test_baskets_are_ragged_lines(tmp_path, content, baskets):
    assert read_text(saved(tmp_path, content), baskets=True) == (["items"], [[b] for b in baskets])


def test_the_real_tables_read_as_pandas_reads_them(shared_data):
    for path in (shared_data / "tables").iterdir():
        # To pandas, one blank field makes a whole column text.
        frame = pd.read_csv(path, sep=";" if "wine" in path.name else ",", na_values=" ")
        expected = frame.select_dtypes("number").drop(columns="Sample Number", errors="ignore")
        source = open_source(path)
        names = read(path)[0] if len(frame) < 10_000 else list(expected)
        assert names == list(expected)
        values = np.concatenate([b.values for b in source.batches(Selection(tuple(names)))])
        np.testing.assert_allclose(values, expected.to_numpy(float), rtol=1e-12)


def test_csv_spectrum(shared_data):
    paths = list((shared_data / "csv_spectrum").glob("*.csv"))
    assert paths
    for path in paths:
        names, rows = read_text(path)
        records = [{n: text or "" for n, text in zip(names, row, strict=True)} for row in rows]
        assert records == json.loads(path.with_suffix(".json").read_bytes()), path.name
