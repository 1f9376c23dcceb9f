"""Full disks, missing permissions, restarts, and databases that must not be touched."""

import os
import pwd
import resource
import shutil
import socket
import subprocess
import uuid
from pathlib import Path

import numpy as np
import pytest
from sqlalchemy import make_url

import birchdb
from tests.durability.processes import Child, command, require_refusal
from tests.durability.scenarios import SMALL, TREE, blobs, write_csv
from tests.durability.taps import tapped
from tests.durability.trials import require_totals
from tests.postgres_server import PostgresServer, find_binaries
from tests.sql import query, scalar

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.fixture
def small_disk(public_folder):
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m,mode=777", "tmpfs", public_folder]
    if os.geteuid() or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a small file system cannot be mounted here")
    yield public_folder
    subprocess.run(["umount", "-l", public_folder], check=True)


@pytest.fixture(scope="module")
def own_server():
    if not find_binaries():
        pytest.skip("this takes PostgreSQL's programs")
    with PostgresServer(durable=True) as server:
        yield server


def fill(folder, spare_bytes):
    filler, space = folder / "filler", os.statvfs(folder)
    filler.write_bytes(bytes(max(space.f_bavail * space.f_frsize - spare_bytes, 0)))
    return filler


def require_resumption(url, source, rows):
    with birchdb.connect(url) as db:
        tree = db.tree(TREE)
        assert tree.check() == []
        assert tree.n < len(rows) and tree.n % 500 == 0
        tree.ingest(source)
        require_totals(tree, rows)


def start_big_ingest(url, folder):
    rows = blobs(6000, 1)
    with birchdb.connect(url) as db:
        db.ingest(TREE, write_csv(folder / "rows.csv", rows[:500]), max_entries=0, batch_size=500)
    return write_csv(folder / "rows.csv", rows), rows


def test_a_file_that_cannot_grow(tmp_path):
    path = str(tmp_path / "a.db")
    source, rows = start_big_ingest(path, tmp_path)

    def job():
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(path),) * 2)
        return command("ingest", path, TREE, "--quiet")

    require_refusal(Child(job).result(), path, "free some space")
    require_resumption(path, source, rows)


@pytest.mark.parametrize("spare_bytes", [0, 600_000])
def test_a_full_disk_under_sqlite(small_disk, tmp_path, spare_bytes):
    path = str(small_disk / "a.db")
    source, rows = start_big_ingest(path, tmp_path)
    filler = fill(small_disk, spare_bytes)
    require_refusal(command("ingest", path, TREE, "--quiet"), path, "free some space")
    filler.unlink()
    with birchdb.connect(path) as db:
        assert db.tree(TREE).check() == []
    copy = tmp_path / "roomy.db"
    copy.write_bytes(Path(path).read_bytes())
    require_resumption(str(copy), source, rows)


def test_a_full_disk_under_postgres(own_server, small_disk, tmp_path):
    space = small_disk / "space"
    space.mkdir(0o700)
    os.chown(space, own_server.data.stat().st_uid, -1)
    query(own_server.url, f"CREATE TABLESPACE small LOCATION '{space}'", "CREATE SCHEMA cramped")
    url = f"{own_server.url}?options=-csearch_path%3Dcramped%20-cdefault_tablespace%3Dsmall"
    source, rows = start_big_ingest(url, tmp_path)
    filler = fill(small_disk, 300_000)
    require_refusal(command("ingest", url, TREE, "--quiet"), "could not", "free some space")
    filler.unlink()
    require_resumption(url, source, rows)
    query(own_server.url, "DROP SCHEMA cramped CASCADE", "DROP TABLESPACE small", "CHECKPOINT")


def test_a_postgres_restart_in_mid_job(own_server, tmp_path):
    rows, commits = blobs(300, 1), []
    source = write_csv(tmp_path / "rows.csv", rows)

    def crash_at_third_commit(statement):
        commits.extend([statement] * statement.is_commit)
        if statement.is_commit and len(commits) == 3:
            own_server.stop()
        return statement.send()

    with tapped(True) as tap, birchdb.connect(own_server.url) as db:
        tree = db.create_tree(TREE, **SMALL)
        with birchdb.connect(own_server.url) as bystander:
            idle_tree = bystander.tree(TREE)
            tap.listener = crash_at_third_commit
            result = command("run", own_server.url, TREE, source, "--batch-size", 50, "--quiet")
            tap.listener = None
            require_refusal(result, "may or may not")
            with pytest.raises(birchdb.StorageError, match="onnection"):
                tree.insert(rows)
            own_server.start()
            assert idle_tree.n == 100
        tree.run(k=3)
        require_totals(tree, rows)


def as_nobody(work, *arguments):
    """Root may write anything. Whatever `work` imports must have been imported already."""

    def demoted():
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.setgroups([])
            os.setgid(nobody.pw_gid)
            os.setuid(nobody.pw_uid)
        return work(*arguments)

    return Child(demoted)


def read_everything(url, source):
    assert [command(verb, url, TREE).code for verb in ("info", "check")] == [0, 0]
    with birchdb.connect(url) as db:
        assert len(db.tree(TREE).predict(source)) == 40


def require_read_only_use(url, source, reason):
    read_everything(url, source)
    for verb, *more in (("ingest", source, "--as-new"), ("cluster", "-k", 2), ("drop",)):
        require_refusal(command(verb, url, TREE, *more, "--quiet"), reason)


def clustered(url, folder):
    assert command("run", url, TREE, write_csv(folder / "a.csv", blobs(60, 1)), "-k", 3).code == 0
    return write_csv(folder / "b.csv", blobs(40, 2))


@pytest.mark.parametrize("journal", ["wal", "delete"])
@pytest.mark.parametrize("read_only", ["file", "folder"])
def test_a_read_only_sqlite_database(public_folder, tmp_path, read_only, journal):
    path = public_folder / "a.db"
    source = clustered(path, public_folder)
    query(str(path), f"PRAGMA journal_mode={journal}")
    Path(f"{path}-lock").unlink()
    rehearsal = shutil.copy(path, tmp_path)
    path.chmod(0o444 if read_only == "file" else 0o666)
    public_folder.chmod(0o777 if read_only == "file" else 0o555)
    before = {file: file.read_bytes() for file in public_folder.iterdir()}

    def rehearse_and_use():
        read_everything(rehearsal, source)
        as_nobody(require_read_only_use, path, source, f"{read_only} is read-only").result()

    Child(rehearse_and_use).result()
    assert {file: file.read_bytes() for file in public_folder.iterdir()} == before


@needs_root
def test_a_reader_without_write_access_beside_a_writer(public_folder):
    path = public_folder / "a.db"
    with birchdb.connect(path) as db:
        db.create_tree(TREE).insert(blobs(20, 1))
        assert as_nobody(lambda: db.tree(TREE).n).result() == 20
    (begun, begin), (written, wrote) = os.pipe(), os.pipe()

    def read_slowly():
        tree = birchdb.connect(path).tree(TREE)
        with pytest.raises(birchdb.ConflictError, match="run it again"), tree._tree.reading():
            os.write(begin, b".")
            os.read(written, 1)
        return tree.n

    reader = as_nobody(read_slowly)
    os.close(begin)
    os.read(begun, 1)
    with birchdb.connect(path) as db:
        db.tree(TREE).insert(blobs(200, 2))
    os.write(wrote, b".")
    assert reader.result() == 220


@needs_root
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_database_shared_between_users_before_or_after_its_first_lock(public_folder, when):
    path = public_folder / "a.db"
    path.touch(0o644)
    if when == "before":
        path.chmod(0o666)
        public_folder.chmod(0o1777)
    with birchdb.connect(path) as db:
        db.create_tree(TREE).insert(blobs(20, 1))
        db.tree(TREE).insert(blobs(5, 3))
        path.chmod(0o666)
        as_nobody(lambda: db.tree(TREE).insert(blobs(5, 2))).result()
        assert db.tree(TREE).n == 30


def test_a_role_with_only_select(postgres_url, tmp_path):
    source, role = clustered(postgres_url, tmp_path), f"reader_{uuid.uuid4().hex}"
    schema = scalar(postgres_url, "SELECT current_schema()")
    query(
        postgres_url,
        f"CREATE ROLE {role} LOGIN PASSWORD 'secret'",
        f"GRANT USAGE ON SCHEMA {schema} TO {role}",
        f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {role}",
    )
    try:
        url = make_url(postgres_url).set(username=role, password="secret").render_as_string(False)
        require_read_only_use(url, source, "permission denied")
        assert command("predict", url, TREE, source).out.count("\n") == 41
    finally:
        query(postgres_url, f"DROP OWNED BY {role}", f"DROP ROLE {role}")


def test_a_newer_format_is_refused_untouched_even_by_a_live_handle(site):
    source = clustered(site.url, site.folder)
    with birchdb.connect(site.url) as db:
        tree = db.tree(TREE)
        query(site.url, "UPDATE birchdb_version SET version_num = '9999'")
        before = site.state(), query(site.url, "SELECT * FROM birchdb_jobs")
        calls = [tree.maintain, tree.cluster, tree.drop, db.upgrade, lambda: db.create_tree("new")]
        for call in [*calls, lambda: tree.insert(blobs(5, 1)), lambda: tree.predict(blobs(5, 1))]:
            with pytest.raises(birchdb.StorageError, match="newer birchdb"):
                call()
    for arguments in (["run", site.url, TREE, source], ["upgrade", site.url], ["info", site.url]):
        require_refusal(command(*arguments), "newer birchdb")
    assert (site.state(), query(site.url, "SELECT * FROM birchdb_jobs")) == before


def test_a_live_handle_does_not_write_into_a_deleted_file(tmp_path):
    with birchdb.connect(tmp_path / "a.db") as db:
        tree = db.create_tree(TREE)
        for file in tmp_path.iterdir():
            file.unlink()
        with pytest.raises(birchdb.NotFoundError, match="no database"):
            tree.insert(blobs(5, 1))
        db.create_tree(TREE)
        with pytest.raises(birchdb.NotFoundError, match="dropped"):
            tree.insert(blobs(5, 1))


@pytest.mark.parametrize("damage", ["layout = '{}'", "settings = '{\"x\": 1}'", "source = '[]'"])
def test_a_tree_with_a_damaged_record_is_reported_and_can_be_dropped(database_url, damage):
    with birchdb.connect(database_url) as db:
        db.create_tree(TREE).insert(blobs(5, 1))
    query(database_url, f"UPDATE birchdb_trees SET {damage}")
    require_refusal(command("info", database_url, TREE), "unreadable")
    assert command("drop", database_url, TREE).code == 0


def test_mistakes_give_one_message_and_change_nothing(site):
    clustered(site.url, site.folder)
    (site.folder / "narrow.csv").write_text("a\n1\n2\n")
    (site.folder / "bad.csv").write_text("a,b\n1,2\n3,1e200\n")
    before = site.state()
    for words, *arguments in (
        (["'b'"], "ingest", site.url, TREE, site.folder / "narrow.csv"),
        (["'b'", "row"], "ingest", site.url, TREE, site.folder / "bad.csv"),
        (["no file"], "run", site.url, TREE, site.folder / "absent.csv"),
        (["no file"], "run", site.url, "new", site.folder / "absent.csv"),
        (["no tree named 'other'", "'t'"], "cluster", site.url, "other"),
    ):
        require_refusal(command(*arguments, "--quiet"), *words)
    with birchdb.connect(site.url) as db:
        for batch, words in (([[1, 2], [3, np.nan]], "row 1.*'b'"), ([[1, 2, 3]], "3")):
            with pytest.raises(birchdb.InvalidValueError, match=words):
                db.tree(TREE).insert(np.array(batch))
    assert site.state() == before


def test_what_is_no_database_gives_one_message_and_nothing_is_created(tmp_path):
    source = write_csv(tmp_path / "rows.csv", blobs(60, 1))
    before, absent = Path(source).read_bytes(), tmp_path / "absent.db"
    for verb in ("check", "info", "maintain", "upgrade"):
        require_refusal(command(verb, absent), "no database")
    for verb in ("check", "cluster", "drop", "label", "condense", "predict", "report"):
        require_refusal(command(verb, absent, TREE), "no database")
    require_refusal(command("run", absent, TREE, tmp_path / "absent.csv"), "no file")
    require_refusal(command("run", source, TREE, source), "not a SQLite database")
    require_refusal(command("run", tmp_path, TREE, source), "folder")
    require_refusal(command("run", tmp_path / "no" / "a.db", TREE, source, "--quiet"), "no folder")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_an_unreachable_server():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # Ours, and not listening.
        port = closed.getsockname()[1]
        result = command("info", f"postgresql://user:hunter2@127.0.0.1:{port}/shop")
    require_refusal(result, f"user@127.0.0.1:{port}", "refused")
    assert "hunter2" not in result.err
