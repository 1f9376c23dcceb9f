"""Dates and times written as text, read as seconds since 1970. One without a zone is in UTC."""

import re
from datetime import UTC, datetime

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:n]: i for i, name in enumerate(_MONTHS.split(), 1) for n in (3, 4, 9)}
_CLOCK = r"""(?:(?:T|,?\ +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?
    \ ?(?P<half>[AP]M)?\ ?(?:Z|UTC|GMT)?(?:(?P<east>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?"""
_FORMS = [
    re.compile(day + _CLOCK, re.VERBOSE | re.IGNORECASE | re.ASCII)
    for day in (
        r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
        r"(?P<one>\d\d?)(?P<mark>[-/.])(?P<two>\d\d?)(?P=mark)(?P<year>\d{4})",
        r"(?P<one>\d\d?)(?P<mark>/)(?P<two>\d\d?)/(?P<year>\d\d)",
        r"(?P<one>\d\d)(?P<mark>[-.])(?P<two>\d\d)(?P=mark)(?P<year>\d\d)",
        r"(?:[a-z]+,\ )?(?P<day>\d\d?)[- ](?P<month>[a-z]+)[- ](?P<year>\d\d(?:\d\d)?)",
        r"(?:[a-z]+,\ )?(?P<month>[a-z]+)\.?\ (?P<day>\d\d?),?\ (?P<year>\d{4})",
    )
]
_LONGEST = 60


def looks_like_time(text: str) -> bool:
    """By its form alone, so that any digits may stand for the true ones."""
    return _parts(text) is not None


def is_time(text: str) -> bool:
    for order in ("dmy", "mdy"):
        try:
            seconds_in(text, order)
        except ValueError:
            continue
        return True
    return False


def order_shown(text: str) -> str | None:
    """ "dmy" or "mdy" if only that can be meant; "either"; or None if the order is no question."""
    parts = _parts(text.strip())
    if not parts or "one" not in parts:
        return None
    one, two = int(parts["one"]), int(parts["two"])
    if one > 12 >= two or two > 12 >= one:
        return "dmy" if one > 12 else "mdy"
    return "either"


def seconds_in(text: str, order: str | None) -> float:
    """The ValueError completes "the value ..."."""
    if not (parts := _parts(text.strip())):
        raise ValueError("is not a date or a time; correct it, or name it with --na")
    if "one" in parts:
        order = order or ("dmy" if parts["mark"] == "." else None)
        if order is None and int(parts["one"]) != int(parts["two"]):
            raise ValueError(
                "could have the day or the month first, and no date in the column shows which; "
                "pass --date-order dmy or --date-order mdy"
            )
        day, month = ("one", "two") if order == "dmy" else ("two", "one")
        parts |= {"day": parts[day], "month": parts[month]}
    try:
        return _seconds(parts)
    except (ValueError, KeyError):
        first = {"dmy": " with the day first", "mdy": " with the month first"}.get(order or "", "")
        raise ValueError(f"is not a real date{first if 'one' in parts else ''}") from None


def seconds_of_number(number: float) -> float:
    """For a date that was saved as a spreadsheet's serial number, as 20240131, or as Unix time."""
    if number < 100_000:
        return (number - 25_569) * 86_400
    if 10**7 <= number < 10**8:
        return seconds_in("{}{}{}{}-{}{}-{}{}".format(*str(int(number))), None)
    while 10**11 <= number < 10**20:  # Milliseconds, or finer.
        number /= 1000
    return number


def _parts(text: str) -> dict[str, str] | None:
    if len(text) <= _LONGEST:
        for form in _FORMS:
            if found := form.fullmatch(text):
                return found.groupdict("")
    return None


def _seconds(parts: dict[str, str]) -> float:
    year, month, hour = int(parts["year"]), parts["month"].lower(), int(parts["hour"] or 0)
    if len(parts["year"]) == 2:
        year += 1900 if year >= 69 else 2000  # As POSIX has it.
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"].upper() == "PM")
    number = int(month) if month.isdigit() else _MONTH_NUMBERS[month]
    minute = datetime(year, number, int(parts["day"]), hour, int(parts["minute"] or 0), tzinfo=UTC)
    offset = 3600 * int(parts["hours"] or 0) + 60 * int(parts["minutes"] or 0)
    second = float(parts["second"] or 0)
    return minute.timestamp() + second + (offset if parts["east"] == "-" else -offset)
