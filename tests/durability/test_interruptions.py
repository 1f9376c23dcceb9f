"""Kills and faults in every job: a seeded sample of what scripts/torture does in full."""

import random
from contextlib import contextmanager

import pytest

import birchdb
from birchdb.handle.open_tree import Writer
from birchdb.store.db import job_locks
from birchdb.store.pages.source import StoredPages
from birchdb.store.records import RecordStore
from tests.durability.scenarios import SCENARIOS, SMALL, TREE, blobs
from tests.durability.sites import open_site
from tests.durability.taps import tapped
from tests.durability.trials import Trials, require_totals


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_job_survives_kills_and_faults(site, name):
    trials = Trials(site, SCENARIOS[name])
    draw = random.Random(f"{name} {site.is_postgres}")
    if draw.random() < 0.5:
        assert trials.kill(draw.randrange(trials.count))
        trials.inject(draw.choice(trials.commits), "lost answer")
    else:
        trials.kill(draw.choice(trials.commits), delay=0)
        trials.inject(draw.randrange(trials.count), draw.choice(["error", "cut", "interrupt"]))


@pytest.fixture(params=["direct", "pooled"])
def server_site(request, postgres_server_url, tmp_path):
    if pooled := request.param == "pooled":
        request.getfixturevalue("pgbouncer")
    with open_site(tmp_path, postgres_server_url, pooled=pooled) as opened:
        yield opened


@pytest.mark.parametrize("name", ["sync", "cursor"])
def test_a_job_that_has_lost_its_lock_overwrites_nothing(server_site, name):
    trials = Trials(server_site, SCENARIOS[name])
    assert trials.usurp(trials.writes[0] - 1)
    trials.usurp(random.Random(name).choice(trials.under_lock))
    assert trials.kill(trials.commits[0])


def test_a_commit_without_its_fence_is_caught(postgres_server_url, tmp_path, monkeypatch):
    with open_site(tmp_path, postgres_server_url) as site:
        monkeypatch.setattr(job_locks, "fence", lambda backend, tx: None)
        trials = Trials(site, SCENARIOS["sync"])
        with pytest.raises(AssertionError):
            trials.usurp(trials.writes[0] - 1)


def test_a_dropped_dirty_flag_is_caught(tmp_path, monkeypatch):
    write = StoredPages.write

    def forget_one(self, changes):
        names = ("members", "owners", "slots")
        write(self, changes._replace(**{name: getattr(changes, name)[1:] for name in names}))

    with open_site(tmp_path) as site:
        trials = Trials(site, SCENARIOS["sync"])
        monkeypatch.setattr(StoredPages, "write", forget_one)
        with pytest.raises((AssertionError, birchdb.CorruptionError)):
            trials.kill(trials.commits[0])


def test_a_mark_committed_apart_from_its_pages_is_caught(tmp_path, monkeypatch):
    summary, add_pieces, has_pages = Writer.summary, RecordStore.add_pieces, []

    @contextmanager
    def noted_summary(self, *arguments, **options):
        with summary(self, *arguments, **options) as engine:
            yield engine
        has_pages.append(True)

    def add_pieces_apart(store, *arguments):
        if has_pages:
            store._tx.sql("COMMIT")
            store._tx.sql("BEGIN IMMEDIATE")
        add_pieces(store, *arguments)

    monkeypatch.setattr(Writer, "summary", noted_summary)
    monkeypatch.setattr(RecordStore, "add_pieces", add_pieces_apart)
    with open_site(tmp_path) as site:
        trials = Trials(site, SCENARIOS["overflow"])  # Undisturbed, the fault does no harm.
        with pytest.raises(AssertionError):
            for commit in trials.commits:
                trials.kill(commit)


@pytest.mark.parametrize("arrives", [True, False])
def test_an_insert_says_what_became_of_a_commit_without_an_answer(site, arrives):
    rows = blobs(30, 1)

    def lose(statement):
        if not statement.is_commit:
            return statement.send()
        if arrives:
            statement.send()
        return statement.cut()

    with tapped(site.is_postgres) as tap, birchdb.connect(site.url) as db:
        tree = db.create_tree(TREE, **SMALL)
        tree.insert(rows[:10])
        tap.listener = lose
        if site.is_postgres and arrives:
            tree.insert(rows[10:20])
        else:
            verdict = "did not take effect" if site.is_postgres else "may or may not|I/O error$"
            with pytest.raises(birchdb.StorageError, match=verdict):
                tree.insert(rows[10:20])
        tap.listener = None
        tree.insert(rows[20:])
        require_totals(tree, rows if arrives else rows[[*range(10), *range(20, 30)]])


def test_a_forget_that_committed_does_not_fail_for_want_of_its_log(site, caplog):
    rows, commits = blobs(30, 1), []

    def fail_after_a_commit(statement):
        if commits:
            statement.fail()
        commits.extend([statement] * statement.is_commit)
        return statement.send()

    with tapped(site.is_postgres) as tap, birchdb.connect(site.url) as db:
        tree = db.create_tree(TREE)
        tree.insert(rows)
        tap.listener = fail_after_a_commit
        assert tree.forget(rows[:10]) == 10
        tap.listener = None
        require_totals(tree, rows[10:])
    assert "birchdb_jobs could not be told" in caplog.text
