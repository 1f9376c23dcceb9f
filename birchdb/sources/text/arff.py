"""Weka's ARFF: declared columns, then rows of comma-separated or sparse values."""

from __future__ import annotations

import re
from collections.abc import Sequence

from birchdb.errors import SourceError
from birchdb.sources.header import Header
from birchdb.sources.interface import Column
from birchdb.sources.read_options import ReadOptions
from birchdb.sources.tabular import MAX_COLUMNS, too_many_columns
from birchdb.sources.tally import Tally
from birchdb.sources.text.delimited import DelimitedSource
from birchdb.sources.text.file import Lines, TextFile

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\S.*)", re.IGNORECASE)
# A comma or a brace ends a value, and a comment ends the line.
_VALUE = re.compile(rf"""\s*+((?:{_QUOTED}|[^,%}}])*+)(?:,|[%}}].*|$)""")
_NUMERIC = ("numeric", "real", "integer")


def looks_like_arff(head: str) -> bool:
    return re.match(r"(?:\s++|%.*+)*+@relation\s", head, re.IGNORECASE) is not None


class ArffSource(DelimitedSource):
    _odd_marks = (b"'", b'"', b"%", b"{")

    def __init__(self, text: TextFile, options: ReadOptions) -> None:
        self._types: list[str] = []
        super().__init__(text, options, ",")
        self._zeros = list(map(_zero, self._types))

    def _find_layout(self) -> Header:
        names: list[str] = []
        with self._text.open() as lines:
            for number, line in enumerate(iter(lines.line, b""), 1):
                if line.strip().lower().startswith(b"@data") and names:
                    return Header(names, True, number)
                if declared := _ATTRIBUTE.match(line.decode().strip()):
                    names.append(_unquoted(declared[1]))
                    self._types.append(declared[2])
                    if declared[2].lower().startswith("relational"):
                        raise SourceError(
                            f"{self.name} is not one table: {names[-1]!r} is relational"
                        )
                if len(names) > MAX_COLUMNS:
                    raise SourceError(too_many_columns(self.name))
        raise SourceError(f"{self.name} is not ARFF, which has @attribute lines and then @data")

    def _sampled(self, position: int, tally: Tally) -> Column:
        """A class of 0 and 1 is declared as no number."""
        column = super()._sampled(position, tally)
        is_code = column.kind in ("integer", "number") and not self._types[
            position
        ].lower().startswith(_NUMERIC)
        return Column(column.name, "text") if is_code else column

    def _records(
        self, text: str, line: int, more: Lines
    ) -> tuple[list[tuple[int, list[str]]], int]:
        every_line = text.removesuffix("\n").split("\n")
        numbered = enumerate(map(str.strip, every_line), line + 1)
        rows = [
            (number, self._row(each, number)) for number, each in numbered if each[:1] not in "%"
        ]
        return rows, line + len(every_line)

    def _row(self, line: str, number: int) -> list[str]:
        if not line.startswith("{"):
            return list(map(_unquoted, _values(line)))
        row = list(self._zeros)
        for pair in filter(None, _values(line[1:])):
            place, _, value = pair.replace("\t", " ").partition(" ")
            if not (place.isdecimal() and len(place) < 9 and int(place) < len(row)):
                raise SourceError(
                    f"{self.name}, line {number:,}: there is no attribute {place[:20]!r}"
                )
            row[int(place)] = _unquoted(value.strip())
        return row


def _values(line: str) -> Sequence[str]:
    """The pattern also matches the nothing at the line's end."""
    return [value.strip() for value in _VALUE.findall(line)[:-1]]


def _zero(declared: str) -> str:
    """What a sparse row means by leaving an attribute out."""
    if declared.startswith("{"):
        return _unquoted("".join(_values(declared[1:])[:1]))
    return "0" if declared.lower().startswith(_NUMERIC) else ""


def _unquoted(value: str) -> str:
    return re.sub(r"\\(.)", r"\1", value[1:-1]) if value.startswith(("'", '"')) else value
