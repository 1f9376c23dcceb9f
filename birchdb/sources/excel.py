"""One sheet of a workbook. Calamine holds the sheet in memory; the format caps its size."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError
from python_calamine import SheetTypeEnum as SheetType
from python_calamine import SheetVisibleEnum as Visibility

from birchdb.errors import SourceError
from birchdb.sources.columns import listing
from birchdb.sources.header import HEAD_ROWS, Header, find_header
from birchdb.sources.numerals import is_meant_as_number
from birchdb.sources.raw import Raw
from birchdb.sources.read_options import ReadOptions
from birchdb.sources.tabular import BASKET_COLUMN, Chunk, TabularSource, Wanted, rows_per_chunk

logger = logging.getLogger("birchdb")


def open_workbook(path: Path, options: ReadOptions, name: str) -> TabularSource:
    try:
        # From the open file, because Calamine would take the format from a path's suffix.
        with (
            path.open("rb") as file,
            CalamineWorkbook.from_filelike(file) as workbook,
        ):
            sheet = _choose_sheet(workbook, options.sheet, name)
    except (CalamineError, OSError) as error:
        raise SourceError(
            f"cannot read {name} as a workbook ({error}); save it again, or save the table as CSV"
        ) from error
    if sheet.start is None:
        raise SourceError(f"sheet {sheet.name!r} of {name} is empty")
    return SheetSource(sheet, options, name)


def _choose_sheet(workbook: CalamineWorkbook, wanted: str | int | None, name: str) -> CalamineSheet:
    """The one asked for; else the first visible one that looks like a table of numbers."""
    load = partial(workbook.get_sheet_by_name, load_merged_cells=False)
    names = workbook.sheet_names
    if wanted is not None:
        choices = {str(number): sheet for number, sheet in enumerate(names, 1)}
        choices |= {sheet.casefold(): sheet for sheet in names}
        if str(wanted).casefold() not in choices:
            raise SourceError(f"{name} has no sheet {wanted!r}; it has {listing(names)}")
        return load(choices[str(wanted).casefold()])
    visible = [
        sheet.name
        for sheet in workbook.sheets_metadata
        if sheet.typ == SheetType.WorkSheet and sheet.visible == Visibility.Visible
    ]
    if not visible:
        raise SourceError(f"{name} has no visible sheet; choose one with --sheet")
    tables = filter(_has_numbers, map(load, visible))
    sheet = next(tables, None) or load(visible[0])
    if len(visible) > 1:
        logger.info("%s: reading sheet %r; --sheet chooses another", name, sheet.name)
    return sheet


def _has_numbers(sheet: CalamineSheet) -> bool:
    head = islice(_rows(sheet), HEAD_ROWS)
    return sum(any(is_meant_as_number(_text(value)) for value in row) for row in head) >= 2


def _rows(sheet: CalamineSheet) -> Iterator[list[Any]]:
    """From the sheet's first row. A formula's error stays visible, as its text."""
    if sheet.start is None:
        return
    for row in sheet.iter_rows(preserve_errors=True):
        if CellError in map(type, row):
            yield [item.value if isinstance(item, CellError) else item for item in row]
        else:
            yield row


def _text(value: Any) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


class SheetSource(TabularSource):
    _line_word = "sheet row"

    def __init__(self, sheet: CalamineSheet, options: ReadOptions, name: str) -> None:
        super().__init__(options, name)
        self._sheet = sheet
        skipped = options.skip_rows or 0
        if options.baskets:
            self._layout = Header([BASKET_COLUMN], True, int(bool(options.header)))
        else:
            head = islice(_rows(sheet), skipped, skipped + HEAD_ROWS)
            self._layout = find_header([list(map(_text, row)) for row in head], options, name)
        self._start = skipped + self._layout.start
        self.is_named = self._layout.is_named
        self._lacks_header = not self.is_named

    @property
    def _names(self) -> Sequence[str]:
        return self._layout.names

    def _chunks(self, request: Wanted) -> Iterator[Chunk]:
        numbered = islice(enumerate(_rows(self._sheet), 1), self._start, None)
        filled = (item for item in numbered if any(str(value).strip() for value in item[1]))
        size = rows_per_chunk(4 * self._sheet.width)
        while part := list(islice(filled, size)):
            numbers, rows = zip(*part, strict=True)
            if self._options.baskets:
                yield Chunk(len(rows), {0: Raw.of(rows)}, numbers)
                continue
            columns = {p: Raw.of([_tidy(row[p]) for row in rows]) for p in request.positions}
            yield Chunk(len(rows), columns, numbers, rows[-1])


def _tidy(value: Any) -> Any:
    return (value.strip() or None) if isinstance(value, str) else value
