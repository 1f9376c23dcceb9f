"""URLs mean what they mean to libpq, which is the judge here."""

from urllib.parse import quote

import pytest
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import make_url

import birchdb
from birchdb.store.db.addresses import libpq_parameters, parse_address, public_address
from tests.durability.processes import command, require_refusal
from tests.postgres_server import free_port
from tests.sql import scalar


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://",
        "postgres://db.example",
        "postgresql://:5433",
        "postgresql://me@/shop",
        "postgresql://me:hunter%402+:?@db.example:5433/my%20shop?sslmode=require",
        "postgresql://one.example:1,two.example:2/shop?target_session_attrs=read-write",
        "postgresql://one.example,two.example:2/shop",
        "postgresql://[2001:db8::1]:5433/shop",
        "postgresql://[::1]:1,[::2]:2/shop",
        "postgresql://%2Fvar%2Frun%2Fpostgresql/shop",
        "postgresql://me@%2Fvar%2Frun%2Fpostgresql:5433/shop",
        "postgresql:///shop?host=/var/run/postgresql&port=5433",
        "postgresql:///?host=one.example,two.example&port=5433&dbname=shop",
        "postgresql://db.example:5432/shop?user=me@server&password=hunter2+/",
        "postgresql://db.example/shop?host=other.example&options=-c%20jit%3Doff",
        "postgresql://db.example/shop?ssl=true",
    ],
)
def test_a_url_is_read_as_libpq_reads_it_and_can_be_stored(url):
    wanted = {name: value for name, value in conninfo_to_dict(url).items() if value}
    parsed = parse_address(url)
    assert {name: str(value) for name, value in libpq_parameters(parsed).items()} == wanted
    stored = public_address(parsed)
    wanted.pop("password", None)
    again = libpq_parameters(parse_address(stored))
    assert {name: str(value) for name, value in again.items()} == wanted
    assert "hunter" not in stored and public_address(parse_address(stored)) == stored


def test_several_hosts_and_a_socket_reach_the_server(postgres_url):
    server = make_url(postgres_url)
    folder = scalar(postgres_url, "SHOW unix_socket_directories").split(",")[0]
    hosts = [f"127.0.0.1:{free_port()},{server.host}:{server.port}"]
    if "birchdb-postgres-" in folder:
        hosts.append(f"{quote(folder, safe='')}:{server.port}")
    for number, host in enumerate(hosts):
        with birchdb.connect(postgres_url.replace(f"{server.host}:{server.port}", host)) as db:
            db.create_tree(f"tree {number}")
    assert scalar(postgres_url, "SELECT count(*) FROM birchdb_trees") == len(hosts)
    require_refusal(command("info", f"{postgres_url}&colour=red"), "colour")
