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
    def __init__(self, server_url, is_pooled, options):
        self.is_pooled = is_pooled
        self.server_url = server_url
        self.options = options
        self.random = random.Random(options.seed)
        self.totals = Counter()

    @contextmanager
    def site(self):
        with (
            tempfile.TemporaryDirectory() as folder,
            open_site(folder, self.server_url, pooled=self.is_pooled) as site,
        ):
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
        everywhere = [kind for kind in kinds if kind in self.options.kinds]
        plan = [
            *itertools.product(self.thinned(range(trials.count)), everywhere),
            *itertools.product(trials.commits, {"lost answer"} & set(self.options.kinds)),
        ]
        for position, fault in plan:
            self.attempt(trials.inject, position, fault)
        return Counter(fault for _, fault in plan)

    def locks(self, trials):
        outcomes = [self.attempt(trials.usurp, each) for each in self.thinned(trials.under_lock)]
        return {"lapsed locks": len(outcomes), "of which stopped the job": sum(outcomes)}

    def thinned(self, positions):
        return positions[self.random.randrange(self.options.every) :: self.options.every]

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
            elif part != "locks" or self.server_url:
                self.interrupt_every_job(getattr(self, part))
        return self.totals


def main():
    parser = argparse.ArgumentParser("scripts/torture", description=__doc__)

    def some_of(flag, *choices):
        parser.add_argument(flag, nargs="+", choices=choices, default=choices)

    some_of("--databases", "sqlite", "postgres", "pooler")
    some_of("--parts", "kills", "faults", "locks", "rivals")
    some_of("--scenarios", *SCENARIOS)
    some_of("--kinds", "error", "interrupt", "cut", "lost answer")
    parser.add_argument("--every", type=int, default=1, help="try only every Nth statement")
    parser.add_argument("--kills", type=int, default=500, help="on each database")
    parser.add_argument("--rounds", type=int, default=200, help="commits by the slowest rival")
    parser.add_argument("--races", type=int, default=10, help="races to create a database")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    failures = 0
    for database in options.databases:
        print(f"{database}, seed {options.seed}", flush=True)
        with ExitStack() as stack:
            server = database != "sqlite" and stack.enter_context(PostgresServer(durable=True))
            totals = Torture(
                server.url if server else None, database == "pooler", options
            ).perform()
        failures += totals["FAILURES"]
        print(f"{database}: {dict(totals)}, {totals['FAILURES']} failed", flush=True)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
