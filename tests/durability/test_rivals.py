"""Processes, threads and forks that share a database."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import birchdb
from birchdb.store.db import sqlite_backend
from birchdb.store.db.lock_file import Turn
from tests.durability import rivals
from tests.durability.processes import Child, wait_until
from tests.durability.scenarios import SMALL, TREE, blobs, fill_table, write_csv
from tests.durability.trials import require_totals
from tests.sql import is_postgres, open_plain, query


def test_eight_writers_two_runs_and_upkeep_with_readers_throughout(database_url, tmp_path):
    tally = rivals.compete(database_url, tmp_path, rounds=3)
    assert min(tally["commits"]) >= 3


def test_eight_processes_create_one_database_at_once(database_url):
    rivals.create_together(database_url)


def test_a_holder_cannot_cut_back_in_before_one_who_waits(tmp_path):
    path, order = str(tmp_path / "a.db"), tmp_path / "order"

    def take_turn(name):
        turn = Turn(path)
        assert turn.acquire(100)
        with order.open("a") as file:
            file.write(name)
        return turn

    def is_waited_for():
        gate = Turn(path)
        is_free = gate.acquire(0) or gate._take(gate._gate, 0, 0)
        gate.release()
        return not is_free

    first = take_turn("a")
    child = Child(lambda: take_turn("b").release())
    wait_until(is_waited_for)
    first.release()
    take_turn("a").release()
    child.result()
    assert order.read_text() == "aba"


def test_a_writer_gives_up_with_a_message_after_the_lock_timeout(db, database_url):
    tree = db.create_tree(TREE)
    with birchdb.connect(database_url, lock_timeout=0.05) as other:
        with tree._tree.writing(), pytest.raises(birchdb.LockTimeoutError, match="--lock-timeout"):
            other.tree(TREE).insert(blobs(5, 1))
        with closing(open_plain(database_url)) as program:
            program.execute("BEGIN")
            program.execute("UPDATE birchdb_trees SET revision = revision")
            with pytest.raises(birchdb.LockTimeoutError):
                other.tree(TREE).insert(blobs(5, 1))
        other.tree(TREE).insert(blobs(5, 1))
    assert tree.n == 5


def test_on_postgres_writers_of_different_trees_do_not_wait(postgres_url):
    with birchdb.connect(postgres_url, lock_timeout=0.05) as db:
        busy = db.create_tree("busy")
        with busy._tree.writing() as writer, db._tree_or_new("being made")._tree.writing():
            writer.amend(policy={"keep_runs": 3})
            assert db.run(TREE, blobs(60, 1), k=3).k == 3
            assert db.tree(TREE).maintain().ok
            db.drop(TREE)


def test_a_commit_waits_for_a_reader_of_a_file_without_a_log(tmp_path):
    path = str(tmp_path / "host.db")
    query(path, "CREATE TABLE host (x)")
    with birchdb.connect(path, lock_timeout=0.05) as db, closing(open_plain(path)) as reader:
        tree = db.create_tree(TREE)
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM host").fetchall()
        with pytest.raises(birchdb.LockTimeoutError):
            tree.insert(blobs(5, 1))
        reader.execute("COMMIT")
        tree.insert(blobs(7, 1))
        require_totals(tree, blobs(7, 1))


def test_a_half_read_query_does_not_outlive_its_transaction(db, database_url):
    tree = db.create_tree(TREE)
    tree.insert(blobs(50, 1))
    with db._store.read() as tx:
        abandoned = tx.stream("SELECT entry_id FROM birchdb_entries", rows=2)
        next(abandoned)
    query(database_url, "UPDATE birchdb_trees SET revision = revision + 1")
    with tree._tree.writing():
        abandoned.close()
    tree.insert(blobs(5, 2))
    assert tree.n == 55


def test_threads_share_a_handle(db):
    tree, first = db.create_tree(TREE, **SMALL), blobs(60, 100)
    tree.insert(first)
    tree.cluster(3)

    def work(number):
        for turn in range(4):
            tree.insert(blobs(5, [number, turn]))
            assert len(set(tree.predict(first))) == 3
            assert tree.entries().n.sum() % 5 == 0
        assert tree.cluster(3).k == 3

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    parts = [blobs(5, [number, turn]) for number in range(6) for turn in range(4)]
    require_totals(tree, np.vstack([first, *parts]))


def test_a_handle_works_on_both_sides_of_a_fork(db, tmp_path):
    parts = [blobs(40, seed) for seed in range(5)]
    files = [write_csv(tmp_path / f"{number}.csv", rows) for number, rows in enumerate(parts)]
    tree = db.create_tree(TREE, **SMALL)
    tree.ingest(files[0])  # Polars has threads now.

    def work(file):
        tree.ingest(file)
        db.close()

    children = [Child(work, file) for file in files[1:4]]
    tree.ingest(files[4])
    for child in children:
        child.result()
    require_totals(tree, np.vstack(parts))


def test_a_child_leaves_its_parents_temporary_database_alone():
    with birchdb.connect(":memory:") as db:
        tree = db.create_tree(TREE)
        Child(db.close).result()
        tree.insert(blobs(5, 1))
        assert tree.n == 5


@pytest.mark.parametrize("is_brief", [True, False])
def test_a_fork_while_another_thread_writes(db, database_url, monkeypatch, is_brief):
    monkeypatch.setattr(sqlite_backend, "_FORK_WAIT_SECONDS", 100 if is_brief else 0.01)
    parts = [blobs(20, seed) for seed in range(3)]
    tree = db.create_tree(TREE, **SMALL)
    tree.insert(parts[0])
    inside, forked = threading.Event(), threading.Event()

    def write():
        with tree._tree.writing() as writer, writer.summary() as summary:
            summary.insert(parts[1])
            inside.set()
            forked.wait(0.05 if is_brief else 100)

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        inside.wait()
        child = Child(tree.insert, parts[2])
        forked.set()
        writing.result()
    if is_brief or is_postgres(database_url):
        child.result()
    else:
        with pytest.raises(AssertionError, match=r"StorageError.*'spawn'"):
            child.result()
        parts.pop()
    require_totals(tree, np.vstack(parts))


def test_a_killed_writers_child_does_not_keep_its_lock(database_url, monkeypatch):
    monkeypatch.setattr(sqlite_backend, "_FORK_WAIT_SECONDS", 0)
    waiting, finished = os.pipe()

    def outlive():
        os.close(finished)
        os.read(waiting, 1)

    def die_in_mid_write():
        with birchdb.connect(database_url).create_tree(TREE)._tree.writing():
            Child(outlive)
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        assert Child(die_in_mid_write).wait() == -signal.SIGKILL
        with birchdb.connect(database_url, lock_timeout=20) as db:
            db.tree(TREE).insert(blobs(5, 1))
    finally:
        os.close(finished)
        os.close(waiting)


@pytest.mark.parametrize("options", [{}, {"cursor": "id"}], ids=["keyed", "cursor"])
def test_runs_on_one_table_at_once_count_each_row_once(database_url, options):
    def run():
        with birchdb.connect(database_url) as db:
            return db.run(TREE, table="points", k=3, batch_size=20, **SMALL, **options).n

    rows = blobs(200, 1)
    for start in (0, 100):  # The first time, they also race to create the tree.
        fill_table(database_url, rows[start : start + 100], start + 1)
        children = [Child(run) for _ in range(3)]
        assert [child.result() for child in children] == [start + 100] * 3
    with birchdb.connect(database_url) as db:
        require_totals(db.tree(TREE), rows)
    assert query(database_url, f"SELECT count(*) FROM {TREE}_labels") == [(200,)]
