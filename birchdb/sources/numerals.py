"""Numbers written as text: what is one, what is missing, and which mark is the decimal one."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass

_MISSING_CATEGORY = frozenset(
    {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"}
)
_MISSING_CATEGORY |= {"?", "\\N"}
_MISSING_NUMBER = {word.lower() for word in _MISSING_CATEGORY} | {"none", "n.a.", "-nan", "."}
# Exports write a dash for zero as often as for a missing value.
DASHES = frozenset({"-", "--", "\N{EN DASH}", "\N{EM DASH}"})

_PLAIN_SIGNS = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"}
    | dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}", " ")
)
_OTHER_MARK = {".": ",", ",": "."}
_NUMERAL = {
    mark: re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}(?P<gap>[{other} '])\d{{3}}((?P=gap)\d{{3}})*)([{mark}]\d*)?"
        rf"|[{mark}]\d+)(e[+-]?\d+)?|[+-]?inf(inity)?",
        re.IGNORECASE,
    )
    for mark, other in _OTHER_MARK.items()
}
_SIMPLE = re.compile(r"-?\d+(\.\d+)?")  # Most numerals: tried first, for speed.
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_WHOLE = re.compile(r"[+-]?\d+([.,]0*)?")
_DRESSING = " $€£¥₹%()-"


def is_missing(text: str) -> bool:
    return text.strip().lower() in _MISSING_NUMBER


def is_missing_category(text: str) -> bool:
    """Stricter, since `none` and `na` can be real categories."""
    return text in _MISSING_CATEGORY


def is_meant_as_number(text: str) -> bool:
    """True also for $5, 12% and (3): their column is numeric, so they get an error."""
    if _SIMPLE.fullmatch(text):
        return True
    bare = _plain(text).strip(_DRESSING)
    return any(pattern.fullmatch(bare) for pattern in _NUMERAL.values())


def is_whole(text: str) -> bool:
    return _WHOLE.fullmatch(text.strip()) is not None


def clues_in(text: str) -> list[str]:
    """The decimal mark that this numeral proves, then the thousands mark if it proves one."""
    if text.isdecimal():
        return []
    text = _plain(text)
    marks = [mark for mark, pattern in _NUMERAL.items() if pattern.fullmatch(text)]
    if len(marks) != 1:
        return []
    return [marks[0], "thousands"] if _OTHER_MARK[marks[0]] in text else marks


@dataclass(frozen=True)
class NumberStyle:
    decimal: str
    # The marks for which 1,234 or 1.234 could be either a fraction or a thousand.
    doubtful: str

    @classmethod
    def settle(cls, given: str | None, clues: Counter[str], *, semicolons: bool) -> NumberStyle:
        if given:
            return cls(given, "")
        if not clues:
            # Semicolons are the habit of countries where 1.234 is a thousand.
            return cls(".", ".," if semicolons else ",")
        decimal = "," if clues[","] > clues["."] else "."
        return cls(decimal, "" if clues["thousands"] else _OTHER_MARK[decimal])

    @property
    def mistrusts_points(self) -> bool:
        """Whether a numeral with a point may mean something else than to a float parser."""
        return self.decimal == "," or "." in self.doubtful

    def parse(self, text: str) -> float:
        """NaN if missing. The ValueError for anything else completes "the value ..."."""
        if _SIMPLE.fullmatch(text) and not (self.mistrusts_points and "." in text):
            return float(text)
        if is_missing(text):
            return math.nan
        text = _plain(text)
        if (ambiguous := _AMBIGUOUS.fullmatch(text)) and ambiguous[1] in self.doubtful:
            raise ValueError(
                "could be a fraction or a number of thousands; "
                "give the decimal mark with --decimal . or --decimal ,"
            )
        if numeral := _NUMERAL[self.decimal].fullmatch(text):
            digits = text.replace(numeral["gap"], "") if numeral["gap"] else text
            return float(digits.replace(",", "."))
        other = _OTHER_MARK[self.decimal]
        if _NUMERAL[other].fullmatch(text):
            raise ValueError(
                f"is not a number with {self.decimal!r} as the decimal mark; "
                f"correct it, or pass --decimal {other} if the whole file is written so"
            )
        if text in DASHES:
            raise ValueError("could be zero or a missing value; write 0, or leave the field empty")
        if is_meant_as_number(text):
            raise ValueError(
                "is not a plain number; save the column without currency signs, percent signs "
                "or accounting negatives, or leave it out with --exclude"
            )
        raise ValueError("is not a number; correct it, or leave the column out with --exclude")


def _plain(text: str) -> str:
    if text.isascii():
        return text.strip()
    # Full-width forms only: NFKC as a whole would turn 10² into 102.
    narrow = (
        unicodedata.normalize("NFKC", char) if unicodedata.east_asian_width(char) == "F" else char
        for char in text.translate(_PLAIN_SIGNS)
    )
    return "".join(narrow).strip()
