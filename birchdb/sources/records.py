"""Delimited text split into fields by the standard library: slow, exact, and with line numbers."""

from __future__ import annotations

import csv
import io
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from birchdb.errors import SourceError
from birchdb.limits import MAX_LINE_BYTES
from birchdb.sources.layout import HEAD_ROWS
from birchdb.sources.numerals import is_meant_as_number
from birchdb.sources.text import Lines

_DELIMITERS = "\t;|, "


class Records:
    """The records that start in a block. One that is quoted across its end is read to its own."""

    def __init__(
        self, block: str, delimiter: str, *, name: str, lines_before: int, more: Lines | None
    ) -> None:
        self.line = lines_before  # The last line read.
        self._block = io.StringIO(block, newline="").readlines()
        self._end = lines_before + len(self._block)
        self._delimiter = delimiter
        self._name = name
        self._more = more

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Each record, with its first line."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
        lines = self._lines()
        if self._delimiter == " ":
            lines = (" ".join(line.split()) + "\n" for line in lines)
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        while self.line < self._end:
            self._first = self.line + 1
            try:
                yield self._first, next(reader)
            except csv.Error as error:
                raise SourceError(f"{self._name}, line {self._first:,}: {error}") from None

    def _lines(self) -> Iterator[str]:
        for line in self._block:
            self.line += 1
            yield line
        if self._more is None:
            return
        allowance = MAX_LINE_BYTES
        while allowance > 0 and (more := self._more.line()):
            allowance -= len(more)
            self.line += 1
            yield more.decode()
        raise SourceError(
            f"{self._name}, line {self._first:,}: a quotation mark opens a field, and none closes "
            f"it within {MAX_LINE_BYTES // 2**20} MiB or before the file ends"
        )


def head_records(head: str, delimiter: str, name: str) -> list[tuple[int, list[str]]]:
    records = Records(head, delimiter, name=name, lines_before=0, more=None)
    return list(islice(records, HEAD_ROWS))


def find_delimiter(head: str, name: str) -> str:
    """The one that gives most rows the same number of fields, and then the most numbers."""
    best, best_score = "\t", (0, 0.0)
    for delimiter in _DELIMITERS:
        if delimiter not in head:
            continue
        rows = [row for _, row in head_records(head, delimiter, name) if "".join(row).strip()]
        if not rows:
            continue
        widths = Counter(len(row) for row in rows if len(row) > 1)
        n_alike = max(widths.values(), default=0)
        sample = [cell for row in rows[-10:] for cell in row[:50] if cell.strip()]
        share = sum(map(is_meant_as_number, sample)) / max(1, len(sample))
        is_plausible = 2 * widths.total() >= len(rows) and (delimiter != " " or share >= 0.4)
        # Spaces part the thousands in 1 234,5 but also the fields in "1, 2": they lose ties.
        score = (n_alike, 0.0 if delimiter == " " else share)
        if is_plausible and score > best_score:
            best, best_score = delimiter, score
    return best


def find_basket_delimiter(head: str) -> str:
    commonest = max(",;\t|", key=head.count)
    if commonest not in head and all(item.isdecimal() for item in head.split()):
        return " "
    return commonest
