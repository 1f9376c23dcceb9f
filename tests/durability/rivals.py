"""Many processes on one tree at once: writers, two jobs on one source, upkeep and readers."""

import itertools
import os
import time
from contextlib import closing

import numpy as np

import birchdb
from tests.durability.processes import PATIENCE_SECONDS, Child, wait_until
from tests.durability.scenarios import SMALL, TREE, blobs, write_csv
from tests.durability.trials import require_totals
from tests.sql import is_postgres, open_plain

WRITERS = 8
BATCH = 5

# Each is a row of numbers that must all be equal, whenever it is asked.
_AGREEMENTS = (
    f"""SELECT (SELECT sum(n) FROM {TREE}_entries), n, {BATCH} * round(n / {BATCH}),
        (SELECT sum(n) FROM birchdb_entries WHERE node_id = root_id) FROM birchdb_heads""",
    f"""SELECT count(*), (SELECT sum(n_labelled) FROM {TREE}_clusters) FROM {TREE}_labels""",
    f"""SELECT sum(n), (SELECT n FROM {TREE}_runs ORDER BY run_id DESC LIMIT 1)
        FROM {TREE}_clusters""",
    f"SELECT count(*) % 200, 0 FROM {TREE}_labels",
)


def compete(url, folder, rounds):
    """The writers go on until the slowest has made `rounds` commits. Returns what each role did."""
    first, shared = blobs(200, 100), blobs(200, 101)
    source = write_csv(folder / "shared.csv", shared)
    with birchdb.connect(url) as db:
        db.run(TREE, write_csv(folder / "first.csv", first), k=3, **SMALL)
    done = folder / "done"
    done.mkdir()

    def until_done():
        return itertools.takewhile(
            lambda turn: not turn or len(os.listdir(done)) < WRITERS, itertools.count()
        )

    def write(tree, number):
        try:
            for turn in until_done():
                tree.insert(blobs(BATCH, [number, turn]))
                if turn + 1 == rounds:
                    (done / str(number)).touch()
        finally:
            (done / str(number)).touch()
        return turn + 1

    def run(tree):
        return tree.run(source, batch_size=4 * BATCH).ingested.added

    def maintain(tree):
        for turn in until_done():  # noqa: B007
            assert tree.maintain(recluster_change=0).ok
        return turn + 1

    def check(tree):
        for turn in until_done():  # noqa: B007
            assert tree.check() == []
            assert len(tree.predict(first)) == len(first)
            time.sleep(0.05)
        return turn + 1

    def read(tree):
        with closing(open_plain(url)) as connection:
            if not is_postgres(url):
                connection.execute("PRAGMA busy_timeout = 0")  # A reader never has to wait.
            for turn in until_done():  # noqa: B007
                for agreement in _AGREEMENTS:
                    (row,) = connection.execute(agreement).fetchall()
                    assert len(set(row)) == 1, (agreement, row)
                time.sleep(0.005)
        return turn + 1

    def play(role, *arguments):
        with birchdb.connect(url) as db:
            return role(db.tree(TREE), *arguments)

    children = {
        "commits": [Child(play, write, number) for number in range(WRITERS)],
        "rows from the shared source": [Child(play, run) for _ in range(2)],
        "upkeeps": [Child(play, maintain)],
        "checks": [Child(play, check)],
        "reads": [Child(play, read)],
    }
    everyone = [child for group in children.values() for child in group]
    wait_until(lambda: all(child.has_ended() for child in everyone), PATIENCE_SECONDS + 3 * rounds)
    tally = {role: [child.result() for child in group] for role, group in children.items()}
    written = [
        blobs(BATCH, [number, turn])
        for number, commits in enumerate(tally["commits"])
        for turn in range(commits)
    ]
    with birchdb.connect(url) as db:
        require_totals(db.tree(TREE), np.vstack([first, shared, *written]))
    assert sum(tally["rows from the shared source"]) == len(shared)
    return tally


def create_together(url):
    """Eight processes make the same database and the same tree, and each adds its rows."""
    parts = [blobs(BATCH, number) for number in range(WRITERS)]
    waiting, go = os.pipe()

    def create(rows):
        os.read(waiting, 1)
        with birchdb.connect(url) as db:
            db.create_tree(TREE, exist_ok=True, **SMALL).insert(rows)

    children = [Child(create, rows) for rows in parts]
    os.write(go, bytes(WRITERS))
    for child in children:
        child.result()
    os.close(waiting)
    os.close(go)
    with birchdb.connect(url) as db:
        require_totals(db.tree(TREE), np.vstack(parts))
