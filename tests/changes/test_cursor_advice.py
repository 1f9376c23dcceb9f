"""The ways forward that a cursor's rarer refusals name."""

import numpy as np
import pytest

from birchdb.errors import SourceError
from tests.changes.helpers import add_rows, make_table, points
from tests.sql import query

ROWS = points(20)


def test_a_doubtful_table_goes_on_under_its_old_name(db, url):
    dice = np.random.default_rng(0).integers(0, 2, (100, 2))
    make_table(url, "e", dice)
    db.ingest("t", table="e", cursor="id")
    query(url, "ALTER TABLE e RENAME TO f", "UPDATE f SET a = 1 - a WHERE id = 99")
    add_rows(url, "f", [101], dice[:1])
    with pytest.raises(SourceError, match="under its old name"):
        db.ingest("t", table="f", cursor="id")
    query(url, "CREATE VIEW e AS SELECT * FROM f")
    assert (db.ingest("t").added, db.tree("t").n) == (1, 101)


def test_a_mark_that_the_first_release_misread_is_refused(lite, path):
    query(path, "CREATE TABLE e (at blob, a real, b real)")
    add_rows(path, "e", [bytes([i]) for i in range(20)], ROWS[:20])
    lite.ingest("t", table="e", cursor="at")
    misread = "json_remove(json_set(cursor, '$.top', 'b''x'''), '$.exact_keys')"
    query(path, f"UPDATE birchdb_marks SET cursor = {misread}")
    with pytest.raises(SourceError, match="into a new tree"):
        lite.ingest("t")
    assert [lite.ingest("u", table="e", cursor="at").added for _ in range(2)] == [20, 0]
