"""Files without a key: every row counts once, whatever happens to the file."""

import gzip
import io
import json
import shutil

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from birchdb.changes.digests import extended
from birchdb.changes.parsed import ParsedRows
from birchdb.errors import SourceError
from birchdb.sources.interface import Batch
from tests.changes.helpers import (
    append_text,
    assert_holds,
    before_write,
    changes,
    interrupted,
    lines,
    n_labels,
    points,
    write_csv,
)
from tests.sql import query

ROWS = points(300)


@pytest.fixture
def log(tmp_path):
    return write_csv(tmp_path / "log.csv", ROWS[:100])


@pytest.fixture
def parsed(monkeypatch):
    """The size of each batch that is parsed."""
    sizes, add = [], ParsedRows._add
    monkeypatch.setattr(ParsedRows, "_add", lambda *all: sizes.append(len(all[1])) or add(*all))
    return sizes


def test_the_same_rows_add_nothing_however_they_are_saved(db, url, log, tmp_path):
    assert db.run("t", log, k=3).ingested.added == 100
    frame = pd.DataFrame(ROWS[:100], columns=["a", "b"])
    frame[["b", "a"]].rename(columns=str.upper).to_csv(tmp_path / "x.csv", sep=";", decimal=",")
    frame.to_parquet(tmp_path / "x.parquet")
    (tmp_path / "x.gz").write_bytes(gzip.compress(log.read_bytes()))
    copies = [shutil.copy(log, tmp_path / "copy.csv"), *sorted(tmp_path.glob("x.*"))]
    frames = [frame, pl.from_pandas(frame), pa.Table.from_pandas(frame), ROWS[:100]]
    for source in [log, *copies, *frames, io.BytesIO(log.read_bytes())]:
        run = db.run("t", source)
        assert (run.ingested.added, run.is_new) == (0, False)
    assert n_labels(url) == 100


def test_a_grown_file_adds_and_labels_its_tail(db, url, log, tmp_path):
    db.run("t", log, k=3)
    append_text(log, lines(ROWS[100:200]))
    run = db.run("t")
    assert (run.ingested.added, run.labelled.labelled) == (100, 100)
    renamed = log.rename(tmp_path / "renamed.csv")
    append_text(renamed, lines(ROWS[200:]))
    assert db.run("t", renamed, relabel="all").labelled.labelled == 300
    for older in (write_csv(log, ROWS[:200]), ROWS[:100]):
        assert db.run("t", older).ingested.added == 0
    assert_holds(db.tree("t"), ROWS)
    labels = query(url, "SELECT source, row_number, cluster_id FROM t_labels ORDER BY 2")
    assert labels == [(str(renamed), *row) for row in enumerate(db.tree("t").predict(ROWS), 1)]


def _json_lines(rows):
    return "".join(json.dumps({"a": a, "b": b}) + "\n" for a, b in rows.tolist())


@pytest.mark.parametrize(
    ("head", "text", "encoding", "rows_parsed"),
    [
        ("a,b\n", lines, "utf-8", 50),
        (
            "\ufeffA title\r\n\r\na,b\r\n",
            lambda rows: lines(rows).replace("\n", "\r\n"),
            "utf-8",
            50,
        ),
        ("", lines, "utf-8", 50),
        ("", _json_lines, "utf-8", 50),
        ("\ufeffa,b\n", lines, "utf-16-be", 150),
    ],
)
def test_only_the_tail_is_parsed(lite, tmp_path, parsed, head, text, encoding, rows_parsed):
    file = tmp_path / "log"
    file.write_bytes((head + text(ROWS[:100])).encode(encoding))
    lite.run("t", file, k=3)
    file.write_bytes((head + text(ROWS[:150])).encode(encoding))
    parsed.clear()
    assert lite.run("t").ingested.added == 50
    assert not lite.run("t").is_new
    assert sum(parsed) == rows_parsed
    assert lite.ingest("t", ROWS[:150]).added == 0
    assert_holds(lite.tree("t"), ROWS[:150])


def test_a_fault_in_the_tail_has_its_true_line(lite, log):
    lite.ingest("t", log)
    append_text(log, "1,2\n3,oops\n")
    with pytest.raises(SourceError, match=r"row 102 \(line 103\), column 'b'"):
        lite.ingest("t")
    assert lite.tree("t").n == 100


def test_a_rewritten_file_is_refused_under_any_name(db, log, tmp_path):
    db.ingest("t", log)
    edited = ROWS.copy()
    edited[50] += 1
    for name, rows in [("log", edited), ("b", edited)]:
        with pytest.raises(SourceError, match=r"--as-new.*--key"):
            db.ingest("t", write_csv(tmp_path / f"{name}.csv", rows))
    for name in ("log", "c"):
        assert db.ingest("t", write_csv(tmp_path / f"{name}.csv", ROWS[:60])).added == 0
    assert_holds(db.tree("t"), ROWS[:100])


def test_a_rotated_log(db, url, log, tmp_path):
    db.run("t", log, k=3, as_new=True)
    append_text(log, lines(ROWS[100:120]))
    rotated = log.rename(tmp_path / "log.1.csv")
    write_csv(log, [])
    assert db.run("t", log, as_new=True).ingested.added == 0
    assert n_labels(url) == 100
    for start, stop in [(120, 122), (122, 200), (200, 200)]:
        append_text(log, lines(ROWS[start:stop]))
        db.run("t", rotated)
        assert db.run("t", log, as_new=True).ingested.added == stop - start
    assert_holds(db.tree("t"), ROWS[:200])
    assert n_labels(url) == 200


def test_short_files_that_agree_by_chance_both_count(lite, path, tmp_path):
    for day, name in enumerate(["a.csv", "b.csv", "b.csv"]):
        (tmp_path / name).write_text(f"day,a,b\nday{day},1,2\n")
        assert lite.run("t", tmp_path / name, k=1, as_new=day == 2).ingested.added == 1
    assert n_labels(path) == 3


def test_each_sheet_is_a_source(lite, tmp_path):
    book = tmp_path / "book.xlsx"
    with pd.ExcelWriter(book) as writer:
        for name, rows in {"Jan": ROWS[:50], "Feb": ROWS[50:80]}.items():
            pd.DataFrame(rows, columns=["a", "b"]).to_excel(writer, sheet_name=name, index=False)
    added = [lite.ingest("t", book, sheet=sheet).added for sheet in ("Jan", "Feb", "Jan", "Feb")]
    assert added == [50, 30, 0, 0]


def test_an_interrupted_load_resumes_though_the_file_has_grown(db, url, log):
    with interrupted(at_write=3):
        db.run("t", log, k=3, batch_size=30)
    assert db.tree("t").n == 60
    append_text(log, lines(ROWS[100:]))
    assert db.run("t", k=3).ingested.added == 240
    assert_holds(db.tree("t"), ROWS)
    assert n_labels(url) == 300
    jobs = query(url, "SELECT status, rows_added FROM birchdb_jobs ORDER BY job_id")
    assert jobs == [("interrupted", 60), ("ok", 240)]


@pytest.mark.parametrize("seed", range(3))
def test_a_file_may_be_caught_at_any_byte(lite, path, log, seed):
    lite.run("t", log, k=3)
    rest = lines(ROWS[100:])
    cuts = np.sort(np.random.default_rng(seed).choice(len(rest), 12))
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        append_text(log, rest[start:stop])
        lite.run("t")
    assert_holds(lite.tree("t"), ROWS)
    assert n_labels(path) == 300


def test_half_a_number_is_taken_back(db, tmp_path):
    file = tmp_path / "log.csv"
    file.write_text("a,b\n1,2\n3,4")
    db.ingest("t", file)
    append_text(file, "5\n6,7")
    assert changes(db.ingest("t", dry_run=True)) == changes(db.ingest("t")) == (2, 0, 1, 0)
    append_text(file, "\n8,9\n")
    assert changes(db.ingest("t")) == (1, 0, 0, 0)
    assert_holds(db.tree("t"), [[1, 2], [3, 45], [6, 7], [8, 9]])


def test_half_a_basket_is_taken_back(lite, path, tmp_path):
    file = tmp_path / "baskets.csv"
    file.write_text("milk,tea\ntea,jam\nmilk,bre")
    lite.ingest("t", file, baskets=True)
    append_text(file, "ad\n")
    lite.ingest("t")
    assert [json.loads(row[0]) for row in query(path, "SELECT items FROM t_entries")][1:] == [
        [["tea", "jam"]],
        [["milk", "bread"]],
    ]


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_a_file_changes_while_it_is_read(lite, log, monkeypatch, is_rewritten):
    read = ParsedRows.read

    def changing(*arguments):
        write_csv(log, ROWS[is_rewritten:])
        read(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ParsedRows, "read", changing)
        if is_rewritten:
            with pytest.raises(SourceError):
                lite.ingest("t", log)
        else:
            assert lite.ingest("t", log).added == 100
    lite.ingest("t", log)
    assert_holds(lite.tree("t"), ROWS[is_rewritten:])


@pytest.mark.parametrize("at_write", [1, 2, 3])
def test_a_slow_job_is_overtaken_on_a_growing_file(db, log, at_write):
    db.ingest("t", log)
    rest = lines(ROWS[100:])
    cut = rest.index("\n", 1000) - 2
    append_text(log, rest[:cut])

    def overtake():
        append_text(log, rest[cut:])
        with interrupted(at_write=2):
            db.ingest("t", batch_size=40)

    with before_write(at_write, overtake):
        db.ingest("t", as_new=True, batch_size=15)
    assert_holds(db.tree("t"), ROWS)


def test_standard_input_is_all_or_nothing(db, url, log, cli, monkeypatch):
    def pipe(data, *options):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        return cli("run", url, "t", "-", "-k", 3, "--batch-size", 10, *options)

    assert pipe(log.read_bytes()).code == 0
    more = ("a,b\n" + lines(ROWS[100:])).encode()
    refused = pipe(more + b"1,oops\n")
    assert refused.code == 1
    assert "standard input, row 201" in refused.err
    with before_write(2, lambda: pytest.fail("a second commit")):
        assert db.ingest("t", io.BytesIO(more)).added == 200
    assert "nothing new" in pipe(more).out
    assert_holds(db.tree("t"), ROWS)
    assert n_labels(url) == 300


def test_labelling_february_keeps_january(db, url, log, tmp_path):
    db.run("t", log, k=3)
    february = write_csv(tmp_path / "february.csv", ROWS[100:])
    for _ in range(2):
        db.tree("t").label(february, relabel="all")
    counts = query(url, "SELECT source, count(*) FROM t_labels GROUP BY 1 ORDER BY 2")
    assert counts == [(str(log), 100), (str(february), 200)]
    assert db.tree("t").n == 100


def test_stored_digests_keep_their_values_and_see_every_change():
    rows = np.arange(12.0).reshape(4, 3)
    digest = extended("", 0, Batch(rows))
    assert digest == "5cda991b22976d78"
    assert extended(extended("", 0, Batch(rows[:1])), 1, Batch(rows[1:])) == digest
    others = [rows[::-1], rows[:, ::-1], rows * [1, -1, -1], rows * 2, rows[:3]]
    assert len({digest, *(extended("", 0, Batch(each.copy())) for each in others)}) == 6
