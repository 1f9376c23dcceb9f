"""The time, in one place, so that a test can play years in seconds."""

from datetime import UTC, datetime


def now() -> datetime:
    return datetime.now(UTC)
