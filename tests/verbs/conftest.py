from datetime import UTC, datetime, timedelta

import pytest

from birchdb import clock


class Calendar:
    """A clock that moves only when it is told to."""

    def __init__(self):
        self.moment = datetime(2030, 1, 1, tzinfo=UTC)

    def wait(self, **span):
        self.moment += timedelta(**span)


@pytest.fixture
def calendar(monkeypatch):
    calendar = Calendar()
    monkeypatch.setattr(clock, "now", lambda: calendar.moment)
    return calendar
