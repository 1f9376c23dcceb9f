"""Sources that format 0001 counted, of which it kept only digests of the first rows."""

import os

import pandas as pd
import pytest

import birchdb
from birchdb.changes.digests import Opening, extended
from birchdb.errors import SourceError
from birchdb.sources.interface import Batch
from birchdb.store import marks
from birchdb.store.marks import Content, Mark
from tests.changes.helpers import assert_holds, n_labels, points
from tests.store import released

ROWS = pd.DataFrame(points(400), columns=["a", "b"])


def visits(start, stop):
    return pd.DataFrame(
        [released.point("visits.csv", i + 1) for i in range(start, stop)], columns=["a", "b"]
    )


def test_an_old_file_that_is_still_there_is_known_in_any_export(url, tmp_path):
    released.load(url, tmp_path)
    visits(30, 150)[::-1].to_csv(tmp_path / "export.csv", index=False)
    with birchdb.connect(url) as db:
        assert db.run("keyless", tmp_path / "export.csv").ingested.added == 30
        assert_holds(db.tree("keyless"), visits(0, 150))
        assert n_labels(url, "keyless") == 150


@pytest.mark.parametrize("are_new", [False, True])
def test_an_old_file_that_was_overwritten_is_refused(url, tmp_path, are_new):
    released.load(url, tmp_path)
    file = tmp_path / "visits.csv"
    counted = file.rename(tmp_path / "kept.csv")
    visits(120 if are_new else 30, 150).to_csv(file, index=False)
    with birchdb.connect(url) as db:
        with pytest.raises(SourceError, match=r"once more as they were.*--as-new"):
            db.ingest("keyless")
        if not are_new:
            assert db.ingest("keyless", counted).added == 0
        assert db.ingest("keyless", file, as_new=are_new).added == 30
        assert_holds(db.tree("keyless"), visits(0, 150))


def test_a_folder_that_was_one_source_goes_on_by_its_files(db, tmp_path):
    folder, counted = tmp_path / "sales", Batch(ROWS[:300].to_numpy().copy())
    for number, month in enumerate([7, 8, 9, 10]):
        (part := folder / f"month={month}" / "0.parquet").parent.mkdir(parents=True)
        ROWS[100 * number : 100 * (number + 1)].to_parquet(part, index=False)
        os.utime(part, (number, number))
    tree, opening = db.create_tree("t"), Opening()
    tree.insert(ROWS[:300])
    opening.update(counted)
    with tree._tree.writing() as writer:
        place = writer.tx, writer.tree_id
        marks.save_mark(*place, Mark(str(folder), str(folder), 300, opening=opening.digest))
        marks.save_content(*place, Content(str(folder), 1, 300, extended("", 0, counted), True))
    assert [tree.ingest(folder).added for _ in range(2)] == [100, 0]
    assert_holds(tree, ROWS)
