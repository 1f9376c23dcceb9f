"""Database addresses: parsed from what users type, and shown without passwords."""

import os
import re
from urllib.parse import unquote, unquote_plus

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from birchdb.errors import InvalidValueError

_SECRET_PARAMETERS = ("password", "sslpassword")
_LIBPQ_SETTING = re.compile(r"(^|\s)(host|dbname|password)\s*=")
# libpq's grammar. A password may also hold a bare /, and a user a bare @.
_SERVER_URL = re.compile(
    r"postgres(?:ql)?(?:\+\w+)?://(?:(?P<user>[^:/?]*)(?::(?P<password>[^@?]*|[^@/]*))?@)?"
    r"(?P<hosts>[^/?@]*)(?:/(?P<database>[^?@]*))?(?:\?(?P<query>(?:[\w%]+=[^&]*(?:&|$))*))?"
)
_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:\[\]]*))(?::(\d*))?")
_LONGEST_NAME_BYTES = 63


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
        return _server_url(text) if text.startswith("postgres") else make_url(text)
    except (ArgumentError, ValueError):
        raise InvalidValueError(
            "the database URL is not of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE; "
            "in a password, write @ as %40 and / as %2F"
        ) from None


def _server_url(text: str) -> URL:
    """Several hosts, or a socket's folder, become the parameters that mean the same."""
    parts = _SERVER_URL.fullmatch(text)
    found = [_HOST.fullmatch(each) for each in parts["hosts"].split(",")] if parts else []
    if not (parts and all(found)):
        raise ValueError
    hosts = ",".join(unquote(each[1] or each[2]) for each in found if each)
    ports = ",".join(each[3] or "" for each in found if each)
    query = {}
    if re.search("[,/@]", hosts):
        query, hosts, ports = {"host": hosts, "port": ports}, "", ""
    for name, _, value in (pair.partition("=") for pair in (parts["query"] or "").split("&")):
        # SQLAlchemy writes a space as +, which libpq takes as it stands.
        is_credential = unquote(name) in ("user", "dbname", *_SECRET_PARAMETERS)
        query[unquote(name)] = unquote(value) if is_credential else unquote_plus(value)
    user, password, database = (
        unquote(parts[name] or "") or None for name in ("user", "password", "database")
    )
    query = {name: value for name, value in query.items() if value}
    port = int(ports) if ports else None
    return URL.create("postgresql", user, password, hosts or None, port, database, query)


def with_schema(url: URL, schema: str | None) -> URL:
    if schema is not None and url.get_backend_name() != "postgresql":
        raise InvalidValueError("a schema is for PostgreSQL; SQLite has none")
    name = url.query.get("schema") if schema is None else schema
    if name is None:
        return url
    if not (
        isinstance(name, str)
        and 0 < len(name.encode(errors="replace")) <= _LONGEST_NAME_BYTES
        and name.isprintable()
    ):
        raise InvalidValueError(f"a schema's name is text of 1 to {_LONGEST_NAME_BYTES} bytes")
    return url.update_query_dict({"schema": name})


def libpq_parameters(url: URL) -> dict[str, str]:
    given = url.translate_connect_args(username="user", database="dbname")
    given |= {name: ",".join(values) for name, values in url.normalized_query.items()}
    given.pop("schema", None)
    if given.get("ssl") == "true":  # libpq takes this in a URL alone.
        del given["ssl"]
        given["sslmode"] = "require"
    return given


def public_address(url: URL) -> str:
    """The address to print or store. libpq finds the password in PGPASSWORD or ~/.pgpass."""
    if url.get_backend_name() == "sqlite":
        return url.database or ":memory:"
    query = {name: value for name, value in url.query.items() if name not in _SECRET_PARAMETERS}
    return str(
        URL.create("postgresql", url.username, None, url.host, url.port, url.database, query)
    )
