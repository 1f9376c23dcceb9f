"""A kernel's first call is where a new install compiles it, so none may be in a transaction."""

import subprocess
import sys
from pathlib import Path

from tests.durability.scenarios import blobs, fill_table

SCRIPT = """
import sys, traceback
import numpy as np
import birchdb
from birchdb.compiled import jit
from birchdb.store.db import postgres_backend
from birchdb.tree import rehearsal
from tests.durability.processes import Child
from tests.sql import query

url, load, first_calls = sys.argv[1], jit._KernelCache.load_overload, []

def noted(self, *arguments):
    drivers = [tx.driver for tx in postgres_backend._connected if not tx.driver.closed]
    first_calls.append((self._py_func.__name__, any(d.pgconn.transaction_status for d in drivers)))
    return load(self, *arguments)

jit._KernelCache.load_overload, rehearsal.is_cached = noted, lambda *_: False
rows = np.random.default_rng(0).normal(size=(20_000, 3))

def first_calls_of(job):
    with birchdb.connect(url) as db:
        job(db)
    return first_calls

def sync(db):
    query(url, "DELETE FROM points WHERE id < 20", "UPDATE points SET a = a + 1 WHERE id < 99")
    db.run("keyed")

MIXED = "SELECT a, b::text || ' kg' AS b, a > 0 AS is_high, now()::text AS at FROM points"

jobs = {
    "table": lambda db: db.run("keyed", table="points", k=3, max_entries=50),
    "sync": sync,
    "cursor": lambda db: db.run("log", table="points", cursor="id", k=3, passes=1),
    "array": lambda db: db.run("big", rows),
    "insert": lambda db: db.tree("big").insert(rows.astype("f4"), np.ones(len(rows))),
    "forget": lambda db: db.tree("big").forget(rows[:5]),
    "upkeep": lambda db: [db.maintain(), db.tree("big").condense(99), db.check(repair=True)],
    "predict": lambda db: db.tree("keyed").predict(table="points"),
    "outliers": lambda db: db.tree("log").outliers(),
    "report": lambda db: db.tree("keyed").report(),
    "mixed": lambda db: db.run("mixed", query=MIXED, mixed=True, k=3, method="gmm"),
}
for name, job in jobs.items():
    calls = Child(first_calls_of, job).result()
    assert calls, name
    if inside := [kernel for kernel, is_open in calls if is_open]:
        print(name, inside)
"""


def test_no_transaction_is_open_while_a_kernel_compiles(postgres_url):
    fill_table(postgres_url, blobs(600, 1))
    command = [sys.executable, "-c", SCRIPT, postgres_url]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
