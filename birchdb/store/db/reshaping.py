"""Giving a tree's tables and views other columns, while what users have built on them lasts."""

import re
import sqlite3
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from sqlalchemy import Table
from sqlalchemy.schema import CreateColumn

from birchdb.errors import ConflictError
from birchdb.store.db import grants
from birchdb.store.db.dialects import Postgres, dialect, why_unreadable
from birchdb.store.db.transaction import Transaction, quote

Queries = Mapping[str, str | None]  # By the view's name. None drops it.

_DEPENDENTS = """SELECT c.oid::regclass::text, c.relkind = 'm', c.relowner::regrole::text,
        pg_has_role(c.relowner, 'USAGE'), array_agg(a.attname::text)
    FROM pg_depend d JOIN pg_rewrite r ON r.oid = d.objid JOIN pg_class c ON c.oid = r.ev_class
    LEFT JOIN pg_attribute a ON (a.attrelid, a.attnum) = (d.refobjid, d.refobjsubid)
    WHERE d.classid = 'pg_rewrite'::regclass AND d.refclassid = 'pg_class'::regclass
        AND d.refobjid = to_regclass(?) AND c.oid <> d.refobjid AND r.rulename = '_RETURN'
    GROUP BY 1, 2, 3, 4 ORDER BY 1"""
_GRANT = """format('GRANT %s %s ON %s TO %s %s', privilege_type, {column}, c.oid::regclass,
    CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
    CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)"""
# The statements that give a new relation what this one has, each with the column that it is for.
_ATTRIBUTES = f"""WITH c AS (SELECT * FROM pg_class WHERE oid = to_regclass(?)),
        a AS (SELECT a.* FROM pg_attribute a, c WHERE attrelid = c.oid)
    SELECT format('ALTER TABLE %s OWNER TO %s', oid::regclass, relowner::regrole), NULL FROM c
    UNION ALL SELECT format('ALTER TABLE %s SET (%s)', oid::regclass,
        array_to_string(reloptions, ', ')), NULL FROM c WHERE reloptions IS NOT NULL
    UNION ALL SELECT {_GRANT.format(column="''")}, NULL FROM c, aclexplode(relacl)
    UNION ALL SELECT {_GRANT.format(column="format('(%I)', attname)")}, attname::text
        FROM c, a, aclexplode(attacl)
    UNION ALL SELECT format('COMMENT ON %s VIEW %s IS %L',
        CASE relkind WHEN 'm' THEN 'MATERIALIZED' END, oid::regclass,
        obj_description(oid, 'pg_class')), NULL FROM c
    UNION ALL SELECT format('COMMENT ON COLUMN %s.%I IS %L', c.oid::regclass, attname,
        col_description(c.oid, attnum)), attname::text
        FROM c, a WHERE col_description(c.oid, attnum) IS NOT NULL
    UNION ALL SELECT pg_get_triggerdef(t.oid), NULL FROM pg_trigger t, c WHERE tgrelid = c.oid"""
# Those that must wait until the old relation is gone and every view is in place.
_LAST_STEPS = """WITH c AS (SELECT * FROM pg_class WHERE oid = to_regclass(?) AND relkind = 'm')
    SELECT pg_get_indexdef(indexrelid) FROM pg_index, c WHERE indrelid = c.oid
    UNION ALL SELECT 'REFRESH MATERIALIZED VIEW ' || oid::regclass FROM c WHERE relispopulated"""


def _needs(view: str, what: str) -> ConflictError:
    return ConflictError(
        f"nothing was changed, since view {view} needs {what}, which would go; "
        "change or drop that view first"
    )


class _Postgres:
    """Tables are altered and never replaced, so their grants last, as do readers' snapshots."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._last_steps: list[str] = []

    @contextmanager
    def changing(self) -> Iterator[None]:
        yield
        for statement in self._last_steps:
            self._run(statement)

    def hold(self, view: str) -> None:
        """A reader locks a view before its tables, so whoever alters both must too."""
        Postgres(self._tx).hold_view(view)

    def empty_table(self, old: Table, new: Table) -> None:
        tx, alter = self._tx, f"ALTER TABLE {old.name}"
        tx.sql(f"DELETE FROM {old.name}")
        was, now = (
            {c.name: str(CreateColumn(c).compile(tx.connection)) for c in table.c}
            for table in (old, new)
        )
        keys = [[each[c.name] for c in t.primary_key] for each, t in ((was, old), (now, new))]
        if keys[0] != keys[1]:
            query = """SELECT conname FROM pg_constraint
                WHERE conrelid = to_regclass(?) AND contype = 'p'"""
            tx.sql(f"{alter} DROP CONSTRAINT {quote(tx.scalar(query, [old.name]))}")
        for name in (name for name in was if was[name] != now.get(name)):
            # The views still use it.
            tx.sql(f"{alter} RENAME {name} TO old_{name}")
            tx.sql(f"{alter} ALTER old_{name} DROP NOT NULL")
            self._last_steps.append(f"{alter} DROP old_{name}")
        for name in (name for name in now if now[name] != was.get(name)):
            tx.sql(f"{alter} ADD {now[name]}")
        if keys[0] != keys[1]:
            tx.sql(f"{alter} ADD PRIMARY KEY ({', '.join(c.name for c in new.primary_key)})")

    def add_table(self, table: Table) -> None:
        table.create(self._tx.connection)
        grants.hand_over(self._tx)

    def drop_table(self, table: Table) -> None:
        self._last_steps.append(f"DROP TABLE {table.name}")

    def define_views(self, queries: Queries, signature: str) -> None:
        sql = Postgres(self._tx)
        for name, query in queries.items():
            view = f"{quote(self._tx.schema or '')}.{quote(name)}"
            was = sql.columns_of(f"SELECT * FROM {view}") if sql.describe(name) else {}
            now = sql.columns_of(query) if query else {}
            gone = [column for column in was if was[column] != now.get(column)]
            for user, _, _, _, used in self._tx.sql(_DEPENDENTS, [view]).fetchall():
                if needed := [column for column in gone if column in used or not query]:
                    raise _needs(user, f"{name}.{needed[0]}" if query else name)
            if query is None:
                self._tx.sql(f"DROP VIEW IF EXISTS {view}")
            elif gone:
                self._replace(view, partial(sql.define_view, name, query, signature), gone)
            else:
                sql.define_view(name, query, signature)

    def _replace(self, name: str, create: Callable[[], None], gone: Collection[str] = ()) -> None:
        """A view cannot lose a column, so a new one takes its name, and then its dependents."""
        tx, renewals = self._tx, []
        for user, is_stored, owner, is_ours, _ in tx.sql(_DEPENDENTS, [name]).fetchall():
            if not is_ours:
                raise ConflictError(
                    f"nothing was changed, since view {user} would have to be defined again, and "
                    f"belongs to {owner}; run this as a member of that role, or drop the view first"
                )
            renewals.append(self._renewal(user, is_stored))
        attributes = tx.sql(_ATTRIBUTES, [name]).fetchall()
        self._last_steps += [row[0] for row in tx.sql(_LAST_STEPS, [name])]
        query = "SELECT oid, relkind = 'm', oid::regclass::text FROM pg_class WHERE oid = "
        ((oid, is_stored, name),) = tx.sql(f"{query} to_regclass(?)", [name]).fetchall()
        self._run(f"ALTER TABLE {name} RENAME TO birchdb_old_{oid}")
        create()
        grants.make_private(tx)
        tx.granted_on_purpose.add(name)
        for statement, column in attributes:
            if column not in gone:
                self._run(statement)
        for renew in renewals:
            renew()
        old = tx.scalar(f"SELECT {oid}::regclass::text")
        self._run(f"DROP {'MATERIALIZED' * is_stored} VIEW {old}")

    def _renewal(self, view: str, is_stored: bool) -> Callable[[], None]:
        """What makes it read the relations that will by then have today's names."""
        query = """SELECT rtrim(pg_get_viewdef(oid), ';'), array_to_string(reloptions, ', ')
            FROM pg_class WHERE oid = to_regclass(?)"""
        ((text, options),) = self._tx.sql(query, [view]).fetchall()
        if is_stored:
            create = partial(self._run, f"CREATE MATERIALIZED VIEW {view} AS {text} WITH NO DATA")
            return partial(self._replace, view, create)
        options = f"WITH ({options})" if options else ""
        return partial(self._run, f"CREATE OR REPLACE VIEW {view} {options} AS {text}")

    def _run(self, statement: str) -> None:
        """In a user's SQL, ? is an operator."""
        self._tx.with_deferred("SELECT 1")
        self._tx.new_cursor().execute(statement)


class _SQLite:
    """Views find everything by name, so they need only be tried afterwards."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._gone: set[tuple[str, str]] = set()

    @contextmanager
    def changing(self) -> Iterator[None]:
        listing = "SELECT name, lower(sql) FROM sqlite_master WHERE type = 'view'"
        self._before = {name: self._columns(name) for name, _ in self._tx.sql(listing).fetchall()}
        yield
        for view, text in self._tx.sql(listing).fetchall():
            if isinstance(self._before.get(view), list):
                if isinstance(error := self._columns(view), str):
                    raise _needs(view, error.partition(": ")[2] or f"a column ({error})")
                for name, column in sorted(self._gone):
                    # A quoted name that is no column's is taken for text, and so fails nothing.
                    if re.search(rf"\b{re.escape(name)}\b", text) and quote(column) in text:
                        raise _needs(view, f"{name}.{column}")

    def hold(self, view: str) -> None:
        """A writer is alone already."""

    def empty_table(self, old: Table, new: Table) -> None:
        self.drop_table(old)
        self.add_table(new)

    def add_table(self, table: Table) -> None:
        table.create(self._tx.connection)

    def drop_table(self, table: Table) -> None:
        table.drop(self._tx.connection)

    def define_views(self, queries: Queries, signature: str) -> None:
        for name, query in queries.items():
            if query is None:
                self._tx.sql(f"DROP VIEW IF EXISTS main.{quote(name)}")
            else:
                dialect(self._tx).define_view(name, query, signature)
                gone = {*self._before.get(name, ())} - {*self._columns(name)}
                self._gone |= {(name, column) for column in gone}

    def _columns(self, view: str) -> list[str] | str:
        """Or why it cannot be read."""
        try:
            cursor = self._tx.sql(f"SELECT * FROM {quote(view)} LIMIT 0")
        except sqlite3.OperationalError as error:
            return why_unreadable(error)
        return [column[0] for column in cursor.description]


Reshaper = _Postgres | _SQLite


@contextmanager
def reshaping(tx: Transaction) -> Iterator[Reshaper]:
    """Raises ConflictError if a user's view needs something that goes."""
    reshaper = _Postgres(tx) if tx.is_postgres else _SQLite(tx)
    with reshaper.changing():
        yield reshaper
