"""Dates and times, compared as seconds since 1970."""

from datetime import datetime, timedelta
from typing import Any

from birchdb.arrays import Floats
from birchdb.encoding.kind import Facet
from birchdb.encoding.number import Number

DAY = 86_400
_EPOCH = datetime(1970, 1, 1)
_FIRST, _LAST = ((end - _EPOCH).days * DAY for end in (datetime.min, datetime.max))


class Time(Number):
    def facets(self) -> list[Facet]:
        return [Facet(self.names[0], "time")]

    def described(self, mean: Floats, variance: Floats) -> tuple[list[Any], list[Any]]:
        """A moment in UTC, and a deviation in days."""
        (seconds,), spread = super().described(mean, variance / DAY**2)
        return [None if seconds is None else moment(seconds)], spread


def moment(seconds: float) -> str:
    return (_EPOCH + timedelta(seconds=round(min(max(seconds, _FIRST), _LAST)))).isoformat(" ")
