"""A dashboard's query, sent at the worst moment of a job on PostgreSQL."""

import threading
from contextlib import contextmanager

from tests.durability.processes import wait_until
from tests.durability.taps import tapped
from tests.sql import scalar

_WAITERS = "SELECT count(*) FROM pg_locks WHERE NOT granted AND locktype = 'relation'"


@contextmanager
def reader_arriving(url, after, reading):
    """It comes once a statement with that text has run. Gives the list that gets its answer."""
    answers = []
    reader = threading.Thread(target=lambda: answers.append(scalar(url, reading)))

    def listen(statement):
        result = statement.send()
        if after in str(statement.text) and not reader.ident:
            reader.start()
            wait_until(lambda: answers or scalar(url, _WAITERS))
        return result

    with tapped(True) as tap:
        tap.listener = listen
        yield answers
    reader.join()
