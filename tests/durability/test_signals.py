"""Ctrl-C and SIGTERM, sent to the real entry point."""

import os
import signal
import sys
import tempfile
import time
from contextlib import closing, suppress

import pytest

import birchdb
from birchdb.cli import main
from birchdb.handle.open_tree import Writer
from tests.durability.processes import Child, wait_until
from tests.durability.scenarios import SMALL, TREE, blobs, write_csv
from tests.durability.taps import tapped
from tests.durability.trials import require_totals
from tests.sql import is_postgres, open_plain, query


def enter_main(folder, *arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["birchdb", *map(str, arguments), "--quiet"]
    with open(folder / "messages", "w", buffering=1) as sys.stderr:
        try:
            main.main()
        except SystemExit as ending:
            os._exit(ending.code)


def stop(child, number, folder):
    wait_until(lambda: (folder / "ready").exists() or child.has_ended())
    child.send(number)
    assert child.wait() == 128 + number
    (message,) = (folder / "messages").read_text().splitlines()
    assert message.startswith("birchdb: stopped")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_mid_transaction_rolls_back_and_is_logged(database_url, tmp_path, number):
    rows = blobs(90, 1)
    source = write_csv(tmp_path / "rows.csv", rows)

    def job():
        summary, calls = Writer.summary, []

        def stall_the_second(self, *arguments, **options):
            if calls:
                (tmp_path / "ready").touch()
                time.sleep(1000)
            calls.append(self)
            return summary(self, *arguments, **options)

        Writer.summary, main._GRACE_SECONDS = stall_the_second, 1000
        enter_main(tmp_path, "ingest", database_url, TREE, source, "--batch-size", 30)

    stop(Child(job), number, tmp_path)
    assert query(database_url, "SELECT status, rows_added FROM birchdb_jobs") == [
        ("interrupted", 30)
    ]
    with birchdb.connect(database_url) as db:
        db.ingest(TREE)
        require_totals(db.tree(TREE), rows)


def test_a_signal_ends_the_wait_for_another_programs_lock(database_url, tmp_path):
    with birchdb.connect(database_url) as db:
        db.create_tree(TREE, **SMALL).insert(blobs(50, 1))

    def note_the_wait(statement):
        if statement.text == "BEGIN IMMEDIATE" or "FOR UPDATE" in statement.text:
            (tmp_path / "ready").touch()
        return statement.send()

    def job():
        wait_until((tmp_path / "locked").exists)
        main._GRACE_SECONDS = 1000  # It must unwind by itself.
        with tapped(is_postgres(database_url)) as tap:
            tap.listener = note_the_wait
            enter_main(tmp_path, "drop", database_url, TREE, "--lock-timeout", 1000)

    child = Child(job)
    with closing(open_plain(database_url)) as rival:
        rival.execute("BEGIN")
        rival.execute("UPDATE birchdb_trees SET revision = revision")
        (tmp_path / "locked").touch()
        stop(child, signal.SIGTERM, tmp_path)


@pytest.mark.parametrize("obstacle", ["deaf", "swallowed", "disguised"])
def test_a_signal_stops_code_that_does_not_pass_it_on(tmp_path, obstacle):
    def obstruct(*_, **__):
        if obstacle == "deaf":  # Like a kernel, this never returns to Python's handlers.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        with suppress(KeyboardInterrupt):
            (tmp_path / "ready").touch()
            time.sleep(1000)
        if obstacle == "disguised":
            raise RuntimeError("the compiler failed")
        time.sleep(1000)

    def job():
        birchdb.connect, main._GRACE_SECONDS = obstruct, 0.2
        enter_main(tmp_path, "info", tmp_path / "a.db")

    stop(Child(job), signal.SIGTERM, tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the copy needs a name")
def test_a_kill_leaves_no_copy_of_a_stream(tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()

    class Fatal:
        def read(self, size):
            os.kill(os.getpid(), signal.SIGKILL)

    def job():
        tempfile.tempdir = str(scratch)
        birchdb.connect(tmp_path / "a.db").ingest(TREE, Fatal())

    assert Child(job).wait() == -signal.SIGKILL
    assert list(scratch.iterdir()) == []
