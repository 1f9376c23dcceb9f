"""Delimited text split into fields by the standard library: slow, exact, and with line numbers."""

from __future__ import annotations

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from birchdb.errors import SourceError
from birchdb.limits import MAX_LINE_BYTES
from birchdb.sources.header import HEAD_ROWS
from birchdb.sources.numerals import is_meant_as_number, is_missing, plain
from birchdb.sources.text.file import Lines
from birchdb.sources.units import undressed

_DELIMITERS = "\t;|, "


class Records:
    """The records that start in a block. One that is quoted across its end is read to its own."""

    def __init__(
        self, block: str, delimiter: str, *, name: str, lines_before: int, more: Lines | None
    ) -> None:
        self._lines_before = lines_before
        self._position = 0
        self._block = io.StringIO(block, newline="").readlines()
        self._n_lines = len(self._block)
        self._delimiter = delimiter
        self._name = name
        self._more = more

    @property
    def line(self) -> int:
        """The number of the last line read."""
        return self._lines_before + self._position

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Each record, with its first line."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
        reader = self._reader(self._lines(), strict=False)
        while self._position < self._n_lines:
            start, self._first = self._position, self.line + 1
            try:
                record = next(reader)
                # Stray marks within a line are harmless. Across lines they would swallow rows.
                if self._position > start + 1 and self._more is not None:
                    next(self._reader(self._block[start : self._position], strict=True))
            except csv.Error as error:
                raise self._unclosed(str(error)) from None
            yield self._first, record

    def _reader(self, lines: Iterable[str], *, strict: bool) -> Iterator[list[str]]:
        if self._delimiter == " ":
            lines = (" ".join(line.split()) + "\n" for line in lines)
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=strict)

    def _lines(self) -> Iterator[str]:
        for line in self._block:
            self._position += 1
            yield line
        if self._more is None:
            return
        allowance = MAX_LINE_BYTES
        while more := self._more.line():
            if (allowance := allowance - len(more)) < 0:
                raise self._unclosed(f"none in {MAX_LINE_BYTES // 2**20} MiB")
            self._block.append(more.decode())
            self._position += 1
            yield self._block[-1]
        raise self._unclosed("the file ends first")

    def _unclosed(self, detail: str) -> SourceError:
        return SourceError(
            f"{self._name}, line {self._first:,}: a quoted field has no proper closing "
            f"quotation mark ({detail})"
        )


def head_records(head: str, delimiter: str, name: str) -> tuple[list[list[str]], list[int]]:
    """The first records, and the last line of each."""
    records = Records(head, delimiter, name=name, lines_before=0, more=None)
    found = [(row, records.line) for _, row in islice(records, HEAD_ROWS)]
    return [row for row, _ in found], [line for _, line in found]


def find_delimiter(head: str, name: str) -> str:
    """The one that gives most rows the same number of fields, and then the most numbers."""
    best, best_score = "\t", (0, 0.0)
    if _is_one_column_with_a_unit(head):
        return best
    for delimiter in _DELIMITERS:
        if delimiter not in head:
            continue
        rows = [row for row in head_records(head, delimiter, name)[0] if "".join(row).strip()]
        if not rows:
            continue
        widths = Counter(len(row) for row in rows if len(row) > 1)
        n_alike = max(widths.values(), default=0)
        sample = [field for row in rows[-10:] for field in row[:50] if field.strip()]
        share = sum(map(is_meant_as_number, sample)) / max(1, len(sample))
        has_row_names = widths[len(rows[0]) + 1] == len(rows) - 1 > 2 and len(rows[0]) > 1
        is_plausible = 2 * widths.total() >= len(rows)
        is_plausible &= delimiter != " " or share >= 0.4 or (has_row_names and share > 0)
        # Spaces part the thousands in 1 234,5 but also the fields in "1, 2": they lose ties.
        score = (n_alike, 0.0 if delimiter == " " else share)
        if is_plausible and score > best_score:
            best, best_score = delimiter, score
    return best


def _is_one_column_with_a_unit(head: str) -> bool:
    """Such values as 12 kg or € 5,50 hold what could pass for a delimiter."""
    first, *lines = map(plain, head.strip().splitlines()[:HEAD_ROWS])
    if not lines or (set(first) & set(_DELIMITERS.strip(" ")) and not undressed(first)):
        return False
    return all(undressed(line) or is_missing(line) for line in lines)


def usual_width(rows: list[list[str]]) -> int:
    """The commonest; of those that tie the least, since a doubled tab only adds to it."""
    widths = Counter(len(row) for row in rows if "".join(row).strip())
    return max(widths, key=lambda width: (widths[width], -width), default=0)


def width_beside_row_names(rows: list[list[str]]) -> int:
    """R writes unquoted row names, such as Mazda RX4, and no name for their column. 0 if not so."""
    header, *body = [row for row in rows if row] or [[]]
    width = len(header)

    def are_numbers(fields: list[str]) -> bool:
        return all(is_meant_as_number(field) or is_missing(field) for field in fields)

    if not body or any(map(is_meant_as_number, header)) or header[0].startswith("#"):
        return 0
    is_ragged = len(set(map(len, body))) > 1
    fits = all(
        len(row) > width and are_numbers(row[-width:]) and not are_numbers(row[:1]) for row in body
    )
    return width + 1 if is_ragged and fits else 0


def find_basket_delimiter(head: str) -> str:
    commonest = max(",;\t|", key=head.count)
    if commonest not in head and all(item.isdecimal() for item in head.split()):
        return " "
    return commonest
