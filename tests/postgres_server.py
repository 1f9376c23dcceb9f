"""A throwaway PostgreSQL server on loopback."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path


def find_binaries():
    """The folder that holds initdb, or None."""
    found = [
        shutil.which("initdb"),
        *sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"), reverse=True),
    ]
    return next((Path(path).resolve().parent for path in found if path), None)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class PostgresServer:
    def __init__(self, durable=False, password=None):
        self._password = password
        self._binaries = find_binaries()
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        self.folder = Path(tempfile.mkdtemp(prefix="birchdb-postgres-"))
        if self._user:
            shutil.chown(self.folder, self._user)
        self.port = free_port()
        login = f"postgres:{password}" if password else "postgres"
        self.url = f"postgresql://{login}@127.0.0.1:{self.port}/postgres"
        self.data = self.folder / "data"
        self._settings = (
            f"-p {self.port} -c listen_addresses=127.0.0.1 -k {self.folder} "
            f"-c fsync={'on' if durable else 'off'}"
        )

    def _run(self, program, *arguments):
        command = [self._binaries / program, "-D", self.data, *arguments]
        subprocess.run(
            command, user=self._user, cwd=self.folder, check=True, stdout=subprocess.DEVNULL
        )

    def start(self):
        self._run("pg_ctl", "-w", "-l", self.folder / "log", "-o", self._settings, "start")

    def stop(self):
        self._run("pg_ctl", "-w", "-m", "immediate", "stop")

    def __enter__(self):
        access = ["-A", "trust"]
        if self._password:
            (self.folder / "password").write_text(self._password)
            access = ["-A", "scram-sha-256", "--pwfile", self.folder / "password"]
        self._run("initdb", "-U", "postgres", *access, "-E", "UTF8", "--no-locale", "-N")
        self.start()
        return self

    def __exit__(self, *_):
        if (self.data / "postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.folder)
