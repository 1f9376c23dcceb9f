"""Finding the table in the first rows of a CSV file or a sheet: its header, and where it starts."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from birchdb.errors import SourceError
from birchdb.sources.identifiers import is_identifier_name
from birchdb.sources.numerals import is_meant_as_number, is_missing, is_whole
from birchdb.sources.read_options import ReadOptions
from birchdb.sources.tabular import MAX_COLUMNS, too_many_columns

HEAD_ROWS = 200
_JUDGED_COLUMNS = 64

Row = Sequence[str]

logger = logging.getLogger("birchdb")


@dataclass(frozen=True)
class Header:
    names: list[str]
    is_named: bool
    start: int  # The rows above the data: titles, blank rows and the header.


def find_header(head: Sequence[Row], options: ReadOptions, name: str) -> Header:
    numbered = [(index, row) for index, row in enumerate(head) if "".join(row).strip()]
    if not numbered:
        raise SourceError(f"{name} is empty")
    rows = [row for _, row in numbered]
    if max(map(len, rows)) > MAX_COLUMNS:
        raise SourceError(too_many_columns(name))
    table = _Table(rows)
    top = 0 if options.skip_rows is not None else table.top(numbered)
    is_named = table.has_header(top, name) if options.header is None else options.header
    if top:
        logger.info("%s: skipped %d line(s) of text above the table", name, top)
    if not is_named:
        logger.info("%s has no header, so its columns are x0, x1, ...", name)
        names = [f"x{position}" for position in range(len(rows[top]))]
        return Header(names, False, numbered[top][0])
    names = [
        text or f"Unnamed: {position}" for position, text in enumerate(table.header_names(top))
    ]
    return Header(names, True, numbered[top][0] + 1)


class _Table:
    """Rows that are not blank. A header has words where the rows below have numbers."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.width = Counter(len(row) for row in reversed(rows)).most_common(1)[0][0]
        self.body = [row for row in rows[1:] if len(row) == self.width][-50:] or rows[-1:]
        self.numeric = [p for p in range(min(self.width, _JUDGED_COLUMNS)) if self._is_numeric(p)]

    def top(self, numbered: list[tuple[int, Row]]) -> int:
        """The header, or the first row of data: whatever is above it must be clearly less."""
        first_data = next((i for i, row in enumerate(self.rows) if self._is_data(row)), None)
        if first_data is None:
            most = max(map(_n_filled, self.rows))
            return next(i for i, row in enumerate(self.rows) if 2 * _n_filled(row) > most)
        above = self.rows[:first_data]
        headers = [i for i, row in enumerate(above) if self._could_be_header(row)]
        if headers:
            return max(headers, key=lambda i: _rank_as_header(above[i]))
        top = next((i for i, row in enumerate(above) if not self._is_title(row)), first_data)
        # One word right above two columns may head one column with decimal commas.
        is_adjacent = top > 0 and numbered[top][0] == numbered[top - 1][0] + 1
        if is_adjacent and self.width == 2 and not _is_comment(above[top - 1]):
            return top - 1
        return top

    def has_header(self, top: int, name: str) -> bool:
        row = self.rows[top]
        if not self.numeric:
            return not self._recurs(row)
        numbers, words = self._split(row)
        if len(row) < self.width and not numbers:
            return True
        if not numbers:
            return bool(words)
        if self._are_labels(numbers, top) or len(words) > len(numbers):
            return True
        if words or (numbers == [str(i) for i in range(len(numbers))] and len(numbers) > 4):
            raise SourceError(
                f"the first row of {name} could be a header or data; pass --header or --no-header"
            )
        return False

    def header_names(self, top: int) -> list[str]:
        fields = [field.strip() for field in self.rows[top]]
        # NumPy writes its header as a comment; a bare # in a full header is a column's name.
        if fields[0] == "#" and len(fields) > self.width:
            del fields[0]
        elif fields[0].startswith("# ") and not fields[0].startswith("# of "):
            fields[0] = fields[0][2:].strip()
        while len(fields) > self.width and not fields[-1]:
            fields.pop()
        if len(fields) == self.width - 1:
            if not any(row[-1].strip() for row in self.body):
                return [*fields, ""]
            labels = [row[0].strip() for row in self.body]
            if _are_row_names(labels, fields[0]):
                return ["", *fields]
        return fields

    def _recurs(self, row: Row) -> bool:
        """Whether most of the row's fields are among their columns' categories."""
        others = [other for other in self.body if other != row]
        fields = enumerate(row[: self.width])
        n_seen = sum(any(other[p] == field for other in others) for p, field in fields if field)
        return 2 * n_seen > len(row)

    def _is_numeric(self, position: int) -> bool:
        values = [row[position] for row in self.body if not is_missing(row[position])]
        return bool(values) and 2 * sum(map(is_meant_as_number, values)) >= len(values)

    def _split(self, row: Row) -> tuple[list[str], list[str]]:
        """The row's numbers and words in the numeric columns."""
        fields = [row[p].strip() for p in self.numeric if p < len(row) and not is_missing(row[p])]
        numbers = [field for field in fields if is_meant_as_number(field)]
        return numbers, [field for field in fields if not is_meant_as_number(field)]

    def _is_data(self, row: Row) -> bool:
        numbers, words = self._split(row)
        return (
            len(numbers) >= max(1, len(words)) and not _is_comment(row) and not self._is_note(row)
        )

    def _is_note(self, row: Row) -> bool:
        """A label and a value, such as "Version,2", above a wider table."""
        label = row[0].strip()
        return _n_used(row) == 2 < self.width and bool(label) and not is_meant_as_number(label)

    def _could_be_header(self, row: Row) -> bool:
        return bool(self._split(row)[1]) and not self._is_title(row)

    def _is_title(self, row: Row) -> bool:
        if _is_comment(row):
            return len(row) - (row[0].strip() == "#") != self.width
        return _n_used(row) == 1 < self.width and (len(row) == 1 or bool(self._split(row)[1]))

    def _are_labels(self, numbers: list[str], top: int) -> bool:
        """Years above other values, or pandas' 0, 1, 2 above fractions."""
        below = [field for row in self.rows[top + 1 : top + 6] for field in self._split(row)[0]]
        if not below or len(numbers) < 2 or not all(map(str.isdecimal, numbers)):
            return False
        if all(map(_is_year, numbers)) and numbers == sorted(set(numbers)):
            return not any(map(_is_year, below))
        is_unlike = not all(map(is_whole, below)) or not self.rows[top][0].strip()
        return numbers[0] == "0" and _step(numbers) == 1 and is_unlike


def _are_row_names(labels: list[str], first_name: str) -> bool:
    """R gives them no heading. They all differ, and are words or the rows' numbers."""
    if len(labels) < 3 or len(set(labels)) < len(labels):
        return False
    if all(map(str.isdecimal, labels)):
        return _step(labels) == 1
    is_heading = is_identifier_name(first_name) or first_name.lower().endswith("name")
    return not (is_heading or all(map(is_meant_as_number, labels)))


def _rank_as_header(row: Row) -> tuple[bool, int]:
    """The fullest row wins. The first field does not count, since an index column has no name."""
    return not _is_comment(row), _n_filled(row[1:])


def _step(numerals: list[str]) -> int | None:
    steps = {int(b[:18]) - int(a[:18]) for a, b in pairwise(numerals)}
    return steps.pop() if len(steps) == 1 else None


def _is_year(text: str) -> bool:
    return len(text) == 4 and "1800" <= text <= "2100" and text.isdecimal()


def _is_comment(row: Row) -> bool:
    return row[0] == "#" or row[0].startswith("# ")


def _n_filled(row: Row) -> int:
    return sum(map(bool, map(str.strip, row)))


def _n_used(row: Row) -> int:
    """The row's length without the empty fields at its end."""
    return next((p + 1 for p in reversed(range(len(row))) if row[p].strip()), 0)
