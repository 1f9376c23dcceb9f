"""A table or view as a source: the store's rows, turned into batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

import numpy as np
import orjson

from birchdb.errors import SourceError
from birchdb.sources.interface import Batch, Column, Selection
from birchdb.sources.numerals import NumberStyle
from birchdb.sources.values import (
    BadValueError,
    objects,
    to_baskets,
    to_categories,
    to_numbers,
    to_vectors,
)
from birchdb.store.db import packing
from birchdb.store.db.transaction import Transaction
from birchdb.store.source_tables import SourceTable

Rows = list[tuple[Any, ...]]
_FEWEST_TO_PACK = 4


class TableSource:
    is_named = True

    def __init__(self, tx: Transaction, name: str, address: str, *, baskets: bool) -> None:
        self.table = SourceTable(tx, name, address)
        self.name = f"table {self.table.name}"
        self._baskets = baskets

    def columns(self) -> list[Column]:
        return [Column(c.name, c.kind, c.width, c.role) for c in self.table.columns.values()]

    def batches(self, selection: Selection) -> Iterator[Batch]:
        position = 0
        if self._can_pack(selection):
            with suppress(packing.NotNumberError):  # The slow way reads text, or names the value.
                for batch in self._packed_batches(selection):
                    yield batch
                    position += len(batch)
                return
        for rows in self.table.read(self.fields(selection), self.rows_at_once(selection), position):
            yield self.batch(rows, selection, position)
            position += len(rows)

    def _can_pack(self, selection: Selection) -> bool:
        table, names = self.table, _numbers_of(selection)
        return (
            not (selection.categorical or self._baskets)
            and _FEWEST_TO_PACK <= len(names) <= packing.MOST_NUMBERS
            and all(table.columns[name].kind in ("integer", "number") for name in names)
            and table.can_pack()
        )

    def _packed_batches(self, selection: Selection) -> Iterator[Batch]:
        table, names, width = self.table, _numbers_of(selection), len(selection.features)
        numbers = packing.packed(table.tx, list(map(table.number, names)))
        fields = [*map(table.key, selection.keys), numbers]
        with packing.only_numbers():
            for rows in table.read(fields, self.rows_at_once(selection)):
                *keys, blobs = (list(map(itemgetter(i), rows)) for i in range(len(fields)))
                values = packing.unpacked(table.tx, blobs, len(names))
                yield Batch(
                    np.ascontiguousarray(values[:, :width]),
                    [self._keys("", key) for key in keys],
                    values[:, width].copy() if selection.weight else None,
                )

    def rows_at_once(self, selection: Selection) -> int:
        width = sum(self.table.columns[name].width for name in selection.features)
        return max(min(50_000 // width, 10_000), 10)

    def fields(self, selection: Selection) -> list[str]:
        """The SQL for the keys, then the features, then the weight."""
        table = self.table
        feature = (
            table.items if self._baskets else table.text if selection.categorical else table.number
        )
        weight = [table.number(selection.weight)] if selection.weight else []
        return [*map(table.key, selection.keys), *map(feature, selection.features), *weight]

    def batch(self, rows: Rows, selection: Selection, position: int) -> Batch:
        kinds = {self.table.columns[name].kind for name in selection.features}
        if not (selection.categorical or "vector" in kinds):
            with suppress(TypeError, ValueError):
                return self._plain_batch(rows, selection)
        columns = iter(zip(*rows, strict=True))

        def take(name: str, convert: Callable[[str, Sequence[Any]], Any]) -> Any:
            try:
                return convert(name, next(columns))
            except BadValueError as error:
                row = f"row {position + error.position + 1:,}"
                if selection.keys:
                    row = "the row with key " + ", ".join(
                        map(repr, rows[error.position][: len(selection.keys)])
                    )
                raise SourceError(f"{self.name}, {row}, column {name!r}: {error}") from None

        keys = [take(name, self._keys) for name in selection.keys]
        convert = self._categories if selection.categorical else self._numbers
        values = np.column_stack([take(name, convert) for name in selection.features])
        weights = take(selection.weight, self._numbers) if selection.weight else None
        return Batch(values, keys, weights)

    def _plain_batch(self, rows: Rows, selection: Selection) -> Batch:
        """In one pass, if every value is a number or a null."""
        keys, features = len(selection.keys), len(selection.features)
        stop = keys + features + bool(selection.weight)
        fields = [("", float if keys <= i < stop else object) for i in range(len(rows[0]))]
        records = np.fromiter(rows, np.dtype(fields), len(rows))
        arrays = [records[f"f{position}"] for position in range(stop)]
        return Batch(
            np.column_stack(arrays[keys : keys + features]),
            [self._keys("", array.tolist()) for array in arrays[:keys]],
            arrays[-1].copy() if selection.weight else None,
        )

    def _keys(self, name: str, values: Sequence[Any]) -> Any:
        if (types := set(map(type, values))) == {int}:
            return np.array(values, np.int64)
        if types == {str}:
            return objects(values)
        return objects([None if value is None else str(value) for value in values])

    def _numbers(self, name: str, values: Sequence[Any]) -> Any:
        column = self.table.columns[name]
        if column.kind == "vector":
            return to_vectors(objects(values), column.width)
        return to_numbers(objects(values), NumberStyle(".", ","), flags=False)

    def _categories(self, name: str, values: Sequence[Any]) -> Any:
        if not self._baskets:
            return to_categories(objects(values))
        return to_baskets(objects([_items(value) for value in values]))


def _numbers_of(selection: Selection) -> list[str]:
    return [*selection.features, *([selection.weight] if selection.weight else [])]


def _items(value: Any) -> Any:
    """SQLite has no arrays, so a basket there is a JSON array in text."""
    try:
        return orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError:
        return value
