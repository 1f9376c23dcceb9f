"""A throwaway PgBouncer in transaction mode, on loopback."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import make_url

from tests.durability.processes import wait_until
from tests.postgres_server import free_port


def find_pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


@contextmanager
def pooler(server_url, connect_query="SELECT 1", **settings):
    """Gives its URL. Each transaction gets the session that has been idle for longest."""
    server, port = make_url(server_url), free_port()
    login = f"user={server.username}" + f" password={server.password}" * bool(server.password)
    settings = {
        "listen_addr": "127.0.0.1",
        "listen_port": port,
        "unix_socket_dir": "",
        "auth_type": "any",
        "pool_mode": "transaction",
        "default_pool_size": 4,
        "server_round_robin": 1,
        **settings,
    }
    lines = [
        "[databases]",
        f"pooled = host={server.host} port={server.port or 5432} dbname={server.database} {login} "
        + "connect_query='{}'".format(connect_query.replace("'", "''")),
        "[pgbouncer]",
        *(f"{name} = {value}" for name, value in settings.items()),
    ]
    with tempfile.TemporaryDirectory(prefix="birchdb-pooler-") as scratch:
        folder, user = Path(scratch), "nobody" if os.geteuid() == 0 else None
        if user:  # PgBouncer refuses to run as root.
            shutil.chown(folder, user)
        (folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        with open(folder / "log", "wb") as log:
            command = [find_pgbouncer(), "pgbouncer.ini"]
            process = subprocess.Popen(command, cwd=folder, user=user, stderr=log)
        try:
            said = (folder / "log").read_text
            wait_until(lambda: "process up" in said() or process.poll() is not None)
            assert process.poll() is None, said()
            yield f"postgresql://{server.username}@127.0.0.1:{port}/pooled"
        finally:
            process.kill()
            process.wait()
