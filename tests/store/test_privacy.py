"""On PostgreSQL, what birchdb keeps of a row is no easier to read than the row."""

import pytest

import birchdb
from birchdb.store.db.connection import Store
from tests.durability.processes import command
from tests.sql import query, scalar
from tests.store import released
from tests.store.released import READER, ROWS, TREES
from tests.store.trial_revision import trial_revision

SUMMARIES = ("_clusters", "_history", "_lineage", "_runs")


def open_to(url, role):
    """Every relation in the schema on which the role has any privilege, but the users' own."""
    found = query(
        url,
        f"""SELECT relname::text FROM pg_class
        WHERE relnamespace = current_schema()::regnamespace AND relkind NOT IN ('i', 'I', 'c')
            AND has_table_privilege('{role}', oid, 'SELECT, INSERT, UPDATE, DELETE')""",
    )
    return {name for (name,) in found} - {*released.TABLES, "customer_segments"}


def grant_by_default(url, role, what="SELECT ON TABLES"):
    schema = scalar(url, "SELECT current_schema()")
    query(url, f"ALTER DEFAULT PRIVILEGES IN SCHEMA {schema} GRANT {what} TO {role}")


def test_default_privileges_open_nothing_after_a_first_run(postgres_url, new_role, tmp_path):
    (_, owner_url), (stranger, stranger_url) = new_role(), new_role()
    grant_by_default(owner_url, stranger, "ALL ON TABLES")
    grant_by_default(owner_url, stranger, "ALL ON SEQUENCES")
    query(owner_url, "ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC")
    for table, columns in released.TABLES.items():
        query(owner_url, f"CREATE TABLE {table} ({columns})")
    released.grow(owner_url, tmp_path, 0, ROWS)
    query(owner_url, "ALTER TABLE customers ENABLE ROW LEVEL SECURITY")
    assert scalar(stranger_url, "SELECT count(*) FROM customers") == 0

    result = command("run", owner_url, "first", "--table", "customers", "-k", 3)
    assert result.code == 0 and result.err.count(stranger) == 1 and "row security" not in result.err
    assert "GRANT" in command("info", stranger_url).err
    result = command("rebuild", owner_url, "first", "--max-entries", 50, "--mode", "append")
    assert result.code == 0 and stranger not in result.err
    with birchdb.connect(owner_url) as db:
        for name in ("cursor", "categorical", "keyless"):
            file, options = TREES[name]
            db.run(name, file and tmp_path / file, k=3, **options)
        db.merge("copy", db.tree("first"))
        assert open_to(postgres_url, stranger) == set()

        query(owner_url, f"GRANT SELECT ON first_clusters TO {stranger}")
        db.run("later", table="customers", k=3)
        db.maintain()
    assert open_to(postgres_url, stranger) == {"first_clusters"}
    assert scalar(stranger_url, "SELECT sum(n) FROM first_clusters") == ROWS


@pytest.mark.parametrize("is_counting", ["on", "off"])
def test_any_relation_that_a_transaction_makes_is_private(postgres_url, new_role, is_counting):
    (_, owner_url), (stranger, _) = new_role(track_counts=is_counting), new_role()
    grant_by_default(owner_url, stranger)
    store = Store(owner_url)
    for number in range(3):
        with store.write() as tx:
            tx.sql(f"CREATE TABLE new_{number} AS SELECT 1 AS secret")
            query(owner_url, f"CREATE TABLE hosts_{number} (x int)")
    store.close()
    assert open_to(postgres_url, stranger) == {"hosts_0", "hosts_1", "hosts_2"}


def test_a_migration_closes_what_defaults_opened_and_keeps_the_rest(
    postgres_url, new_role, tmp_path
):
    (_, owner_url), (stranger, _), (analyst, _), (late, _) = (new_role() for _ in range(4))
    released.add_reader(postgres_url)
    grant_by_default(owner_url, f"{stranger}, {analyst}")
    released.load(owner_url, tmp_path)
    grant_by_default(owner_url, late)
    query(
        owner_url,
        "ALTER TABLE customers ENABLE ROW LEVEL SECURITY",
        f"REVOKE ALL ON events, readings, accounts FROM {stranger}",
        f"GRANT SELECT ON keyed_labels TO {late}",
    )
    assert {"keyed_labels", "birchdb_entries", "birchdb_rows_1"} < open_to(postgres_url, stranger)
    summaries = {
        name
        for name in open_to(postgres_url, stranger)
        if name.endswith(SUMMARIES) and not name.startswith("birchdb_")
    }

    with trial_revision(tmp_path):
        result = command("upgrade", owner_url)
    assert result.code == 0, result
    assert open_to(postgres_url, stranger) == summaries
    assert all(word in result.err for word in (stranger, analyst, "birchdb_rows_1", "keyed_labels"))
    assert f"let {late}" not in result.err and READER not in result.err
    assert open_to(postgres_url, late) == {"keyed_labels"}
    assert open_to(postgres_url, READER) == {"keyed_labels", "keyed_clusters"}
    # This one may read all of the table behind `cursor`, but row security hides `customers`.
    assert "cursor_labels" in (allowed := open_to(postgres_url, analyst))
    assert not {"keyed_labels", "keyless_labels", "birchdb_entries"} & allowed


def test_a_role_that_was_granted_everything_still_works_after_a_migration(
    postgres_url, new_role, tmp_path
):
    schema, (writer, writer_url) = scalar(postgres_url, "SELECT current_schema()"), new_role()
    released.load(postgres_url, tmp_path)
    for kind in ("TABLES", "SEQUENCES"):
        query(postgres_url, f"GRANT ALL ON ALL {kind} IN SCHEMA {schema} TO {writer}")
    assert command("upgrade", postgres_url).code == 0
    released.grow(postgres_url, tmp_path, ROWS, ROWS + 3)
    with birchdb.connect(writer_url) as db:
        assert [db.run(name).ingested.added for name in ("keyed", "keyless")] == [3, 3]


def test_a_role_that_ran_a_tree_still_can_once_it_keeps_its_rows(postgres_url, new_role):
    schema, (writer, writer_url) = scalar(postgres_url, "SELECT current_schema()"), new_role()
    query(
        postgres_url,
        "CREATE TABLE t (id int PRIMARY KEY, at int, a float8)",
        "INSERT INTO t SELECT i, i, sin(i) FROM generate_series(1, 50) i",
    )
    with birchdb.connect(postgres_url) as db:
        db.run("log", table="t", cursor="at", mode="append", k=2)
        for kind in ("TABLES", "SEQUENCES"):
            query(postgres_url, f"GRANT ALL ON ALL {kind} IN SCHEMA {schema} TO {writer}")
        db.run("log", mode="upsert")
    query(postgres_url, "UPDATE t SET a = 5, at = 99 WHERE id = 1")
    with birchdb.connect(writer_url) as db:
        assert db.run("log").ingested.updated == 1
