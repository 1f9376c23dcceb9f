"""Numerals that are written with a currency, a percent sign or a unit."""

import re

_CODES = "USD EUR GBP JPY CNY INR CHF CAD AUD NZD BRL MXN SEK NOK DKK PLN CZK HUF RUB TRY ZAR KRW"
_SIGN = "[A-Z]{0,2}[$€£¥₹₩₽₺₪₫฿₴₦₱]"
_CURRENCY = re.compile(rf"{_SIGN}|{_CODES.replace(' ', '|')}|kr\.?|zł|Kč|Rs\.?|Rp|元|円")
# Any one word is a unit after a space. Without one, only these are, since 40121B is a code.
_TIGHT = re.compile(
    r"[%‰]|°[CF]?|[kmcnµμ]?m[²³]?|[kmµμ]?g|[mcd]l|[mnµ]?s|[kMG]?Hz|[kM]?Wh?|[kKMGT]i?B|[kM]bps"
    r"|lbs?|oz|ft|in|mi|mph|km/h|m/s|min|sec|h|hrs?|yrs?|kcal|px|cc|hp|mAh|ppm|sqft|k"
)
_DRESSED = re.compile(
    rf"""(?P<sign>[+-])?\ ?(?:(?P<before>{_CURRENCY.pattern})\ *)?
    (?P<numeral>[+-]?[.,]?\d(?:[\d.,' ]*\d)?\.?|-|\([\d.,' ]+\))
    (?P<gap>\ *)(?P<after>{_SIGN}|[%‰]|°?[^\W\d_][^\W\d_]*(?:/[^\W\d_]+)?\.?|°)?""",
    re.VERBOSE,
)
_LONGEST = 60


def is_currency(unit: str) -> bool:
    return _CURRENCY.fullmatch(unit) is not None


def writes_points(unit: str) -> bool:
    """Whether a currency's users write 1,000.5 and never 1.000,5."""
    return unit in ("$", "US$", "USD", "£", "GBP", "¥", "JPY", "₹", "INR", "₩")


def with_powers(text: str) -> str:
    return text.replace("m2", "m²").replace("m3", "m³")


def undressed(text: str) -> tuple[str, str] | None:
    """The signed numeral and the unit, if any. Accountants' (5) is -5, and their - is 0."""
    is_bracketed = text.startswith("(") and text.endswith(")")
    inner = with_powers(text[1:-1] if is_bracketed else text)
    found = _DRESSED.fullmatch(inner) if len(text) <= _LONGEST else None
    if not found or bool(found["before"]) == bool(found["after"]):
        return None
    numeral, unit = found["numeral"], found["before"] or found["after"]
    if not is_currency(unit):
        if numeral == "-" or not (found["gap"] or _TIGHT.fullmatch(unit)):
            return None
        unit = unit.removesuffix("s") if len(unit) > 2 and "/" not in unit else unit
    if numeral.startswith("("):
        numeral = f"-{numeral[1:-1]}"
    sign = ("-" if is_bracketed else "") + (found["sign"] or "")
    return "0" if numeral == "-" else sign + numeral, unit
