"""Plain SQL on either database, as a user would send it, with no birchdb in between."""

import sqlite3
from contextlib import closing


def is_postgres(url):
    return "://" in url


def open_plain(url):
    """A connection that commits each statement, unless it is sent BEGIN."""
    if is_postgres(url):
        import psycopg

        return psycopg.connect(url, autocommit=True, prepare_threshold=None)
    return sqlite3.connect(url, isolation_level=None)


def query(url, *statements):
    """Run the statements, and return the last one's rows."""
    with closing(open_plain(url)) as connection:
        for statement in statements:
            cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


def scalar(url, statement):
    return query(url, statement)[0][0]


def execute_many(url, statement, rows):
    """One transaction, with ? placeholders."""
    with closing(open_plain(url)) as connection:
        connection.execute("BEGIN")
        statement = statement.replace("?", "%s") if is_postgres(url) else statement
        connection.cursor().executemany(statement, rows)
        connection.execute("COMMIT")
