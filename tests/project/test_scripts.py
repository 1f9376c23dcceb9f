import os
import shutil
import stat
import subprocess
import sys
import uuid
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import make_url

import birchdb
from tests.postgres_server import find_binaries
from tests.sql import open_plain, query, scalar
from tests.verbs.samples import add_events, frame

CHECKOUT = Path(__file__).resolve().parents[2]
SCRIPTS = CHECKOUT / "scripts"
SECRET = "s3cret-w0rd"


def call(*command, **variables):
    folders = [Path(sys.executable).parent, find_binaries(), os.environ["PATH"]]
    path = os.pathsep.join(str(folder) for folder in folders if folder)
    environment = {**os.environ, "PATH": path, **variables}
    return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)


def shop(url):
    add_events(url, 0, 90)
    with birchdb.connect(url) as db:
        db.run("segments", table="events", k=3)


def assert_restored(url):
    with birchdb.connect(url) as db:
        assert db.check() == {"segments": []}
        assert not db.run("segments").is_new
    assert scalar(url, "SELECT count(*) FROM segments_labels") == 90


def localised(name, folder):
    return (
        (SCRIPTS / name)
        .read_text()
        .replace("/opt/birchdb/.venv/bin", str(Path(sys.executable).parent))
        .replace("/opt/birchdb", str(CHECKOUT))
        .replace("/var/lib/birchdb", str(folder))
    )


def test_the_crontab_line_updates_maintains_and_backs_up(tmp_path):
    url = str(tmp_path / "shop.db")
    shop(url)
    add_events(url, 90, 30)
    *settings, job = localised("crontab.example", tmp_path).splitlines()[2:]
    outcome = call("sh", "-c", job.split(maxsplit=5)[5], **dict(s.split("=") for s in settings))
    assert (outcome.returncode, outcome.stdout, outcome.stderr) == (0, "", "")
    assert "30 added" in (tmp_path / "nightly.log").read_text()
    (backup,) = (tmp_path / "backups").iterdir()
    assert scalar(str(backup), "SELECT count(*) FROM segments_labels") == 120
    verbs = query(str(backup), "SELECT verb FROM birchdb_jobs ORDER BY job_id")
    assert verbs == [("run",), ("run",), ("maintain",)]


def test_the_systemd_units_are_valid_and_do_what_the_crontab_does(tmp_path):
    service = localised("birchdb-nightly.service", tmp_path)
    for line in service.splitlines():
        if line.startswith(("Environment=", "ExecStart=")):
            assert line.partition("=")[2] in localised("crontab.example", tmp_path)
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    units = [tmp_path / f"birchdb-nightly.{kind}" for kind in ("service", "timer")]
    for unit in units:
        unit.write_text(localised(unit.name, tmp_path))
    outcome = call("systemd-analyze", "verify", *units)
    assert outcome.returncode == 0
    assert "birchdb" not in outcome.stderr


def test_a_night_carries_on_past_a_failure_and_makes_no_backup(postgres_url, tmp_path):
    shop(postgres_url)
    url = make_url(postgres_url)
    typed = url.set(password=url.password or SECRET)
    command = SCRIPTS / "nightly", typed.render_as_string(False), "missing", "segments"
    outcome = call(*command, BACKUP_DIR=str(tmp_path))
    assert outcome.returncode == 1
    assert "missing" in outcome.stderr
    assert "segments: nothing to do" in outcome.stdout
    assert SECRET not in outcome.stdout + outcome.stderr
    assert not list(tmp_path.iterdir())


def test_a_sqlite_backup_holds_what_was_committed_and_restores(tmp_path):
    url, folder = str(tmp_path / "it's a shop?.db"), tmp_path / "backups"
    with birchdb.connect(url) as db:
        db.ingest("first", frame(3))
        db.drop("first")
        shop(url)
        with closing(open_plain(url)) as writer:
            writer.execute("BEGIN")
            writer.execute("DELETE FROM birchdb_entries")
            made = [call(SCRIPTS / "backup", url, folder, BACKUP_KEEP="2") for _ in range(3)]
    backups = [Path(outcome.stdout.strip()) for outcome in made]
    assert sorted(folder.iterdir()) == backups[1:]
    assert stat.S_IMODE(backups[2].stat().st_mode) == 0o600
    restored = str(shutil.copy(backups[2], tmp_path / "restored.db"))
    assert scalar(restored, "PRAGMA journal_mode") == "wal"
    assert_restored(restored)


def test_a_postgres_backup_restores(postgres_server_url, tmp_path):
    names = [f"test_{uuid.uuid4().hex}" for _ in range(2)]
    server = make_url(postgres_server_url)
    original, restored = (server.set(database=name).render_as_string(False) for name in names)
    query(postgres_server_url, *(f"CREATE DATABASE {name}" for name in names))
    try:
        shop(original)
        typed = original.replace("postgresql:", "postgresql+psycopg:")
        backup = call(SCRIPTS / "backup", typed, tmp_path).stdout.strip()
        assert call("pg_restore", "--exit-on-error", "-d", restored, backup).returncode == 0
        assert_restored(restored)
    finally:
        query(postgres_server_url, *(f"DROP DATABASE {name} WITH (FORCE)" for name in names))


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://user:{0}@{1}/absent",
        "postgresql://user@{1}/absent?password={0}",
        "postgresql://user:oops@{0}@{1}/absent",
        "postgres:/user:{0}@{1}/absent",
        "host={1} password={0}",
    ],
)
def test_a_failed_backup_leaves_nothing_and_shows_no_password(tmp_path, address):
    """A stand-in for pg_dump prints its arguments, as the list of processes would."""
    (tmp_path / "pg_dump").write_text('#!/bin/sh\necho "$@" ${#PGPASSWORD} >&2\nexit 1\n')
    (tmp_path / "pg_dump").chmod(0o755)
    command = sys.executable, SCRIPTS / "backup", address.format(SECRET, "db.invalid")
    outcome = call(*command, tmp_path / "backups", PATH=str(tmp_path))
    assert outcome.returncode == 1
    assert SECRET not in outcome.stdout + outcome.stderr
    assert "give a SQLite path" in outcome.stderr or f" {len(SECRET)}\n" in outcome.stderr
    assert not list(tmp_path.glob("backups/*"))
