"""The long run of the trials whose short, seeded version is in the test suite."""

import argparse
import itertools
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager

from tests.durability import rivals
from tests.durability.scenarios import SCENARIOS
from tests.durability.sites import open_site
from tests.durability.trials import Trials
from tests.postgres_server import PostgresServer


class Torture:
    def __init__(self, server_url, options):
        self.server_url = server_url
        self.options = options
        self.random = random.Random(options.seed)
        self.totals = Counter()

    @contextmanager
    def site(self):
        with tempfile.TemporaryDirectory() as folder, open_site(folder, self.server_url) as site:
            yield site

    def attempt(self, trial, *arguments):
        try:
            return trial(*arguments)
        except Exception:
            self.totals["FAILURES"] += 1
            print(f"FAILED {trial.__name__}{arguments}\n{traceback.format_exc()}", flush=True)
            return True

    def kills(self, trials):
        wanted = -(-self.options.kills // len(self.options.scenarios))
        landed = 0
        while landed < wanted:
            # Commits take few statements and matter most, so a third of the kills aim at them.
            near = trials.commits if self.random.random() < 1 / 3 else range(trials.count)
            delay = self.random.choice([None, 0, *[10 ** self.random.uniform(-4, -2)] * 2])
            landed += self.attempt(trials.kill, self.random.choice(near), delay)
        return {"kills": landed}

    def faults(self, trials):
        kinds = ["error", "interrupt"] + ["cut"] * trials.site.is_postgres
        plan = [
            *itertools.product(range(trials.count), [k for k in kinds if k in self.options.kinds]),
            *itertools.product(trials.commits, ["lost answer"]),
        ]
        for position, fault in plan:
            self.attempt(trials.inject, position, fault)
        return Counter(fault for _, fault in plan)

    def interrupt_every_job(self, part):
        for name in self.options.scenarios:
            started = time.monotonic()
            with self.site() as site:
                counts = part(Trials(site, SCENARIOS[name]))
            self.totals.update(counts)
            print(f"  {name}: {dict(counts)} in {time.monotonic() - started:.0f} s", flush=True)

    def rivals(self):
        for _ in range(self.options.races):
            with self.site() as site:
                self.attempt(rivals.create_together, site.url)
            self.totals["races to create"] += 1
        with self.site() as site:
            tally = self.attempt(rivals.compete, site.url, site.folder, self.options.rounds)
        print(f"  rivals: {tally}", flush=True)

    def perform(self):
        for part in self.options.parts:
            if part == "rivals":
                self.rivals()
            else:
                self.interrupt_every_job(getattr(self, part))
        return self.totals


def main():
    parser = argparse.ArgumentParser("scripts/torture", description=__doc__)

    def some_of(flag, *choices):
        parser.add_argument(flag, nargs="+", choices=choices, default=choices)

    some_of("--databases", "sqlite", "postgres")
    some_of("--parts", "kills", "faults", "rivals")
    some_of("--scenarios", *SCENARIOS)
    some_of("--kinds", "error", "interrupt", "cut")
    parser.add_argument("--kills", type=int, default=500, help="on each database")
    parser.add_argument("--rounds", type=int, default=200, help="commits by the slowest rival")
    parser.add_argument("--races", type=int, default=10, help="races to create a database")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    failures = 0
    for database in options.databases:
        print(f"{database}, seed {options.seed}", flush=True)
        with ExitStack() as stack:
            server = database == "postgres" and stack.enter_context(PostgresServer(durable=True))
            totals = Torture(server.url if server else None, options).perform()
        failures += totals["FAILURES"]
        print(f"{database}: {dict(totals)}, {totals['FAILURES']} failed", flush=True)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
