"""Database addresses: parsed from what users type, and shown without passwords."""

import os
import re

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from birchdb.errors import InvalidValueError

_SECRET_PARAMETERS = ("password", "sslpassword")
_LIBPQ_SETTING = re.compile(r"(^|\s)(host|dbname|password)\s*=")


def parse_address(target: str | os.PathLike[str] | URL) -> URL:
    """A SQLite URL with an absolute path, or a PostgreSQL URL for psycopg 3."""
    if not isinstance(target, str | os.PathLike | URL):
        raise InvalidValueError(f"a database is a path, URL or Engine, not {type(target).__name__}")
    url = target if isinstance(target, URL) else _as_url(os.fspath(target))
    backend = url.get_backend_name()
    if backend in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg")
    if backend != "sqlite":
        raise InvalidValueError(f"birchdb works with SQLite and PostgreSQL, not with {backend}")
    if url.query or url.host:
        raise InvalidValueError("a SQLite URL is sqlite:///PATH, with no host and no options")
    if url.database in (None, "", ":memory:"):
        return URL.create("sqlite")
    return URL.create("sqlite", database=os.path.realpath(os.path.expanduser(str(url.database))))


def _as_url(text: str) -> URL:
    # These messages never repeat the text: a mistyped URL still holds its password.
    if not text:
        raise InvalidValueError("the database is empty text; give a SQLite path or a URL")
    if "\0" in text:
        raise InvalidValueError("the database's address holds a NUL character")
    if "://" not in text:
        if _LIBPQ_SETTING.search(text) or re.match(r"postgres[\w+]*:", text):
            raise InvalidValueError("write a server's address as postgresql://USER@HOST/DATABASE")
        return URL.create("sqlite", database=text)
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        url = None
    # After a password with a bare @, the rest of it would pass for the host.
    if (
        url is None
        or "@" in (url.host or "")
        or (url.password and re.search(r"://[^:]*:[^@]*@[^=]*@", text))
    ):
        raise InvalidValueError(
            "the database URL is not of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE; "
            "in a password, write @ as %40 and / as %2F"
        )
    return url


def public_address(url: URL) -> str:
    """The address to print or store. libpq finds the password in PGPASSWORD or ~/.pgpass."""
    if url.get_backend_name() == "sqlite":
        return url.database or ":memory:"
    query = {name: value for name, value in url.query.items() if name not in _SECRET_PARAMETERS}
    return str(
        URL.create("postgresql", url.username, None, url.host, url.port, url.database, query)
    )
