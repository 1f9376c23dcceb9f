"""Refusing a last row that is labelled as a total and holds the sums of the others."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from birchdb.arrays import Floats
from birchdb.errors import SourceError

_LABEL = re.compile(r"\W*((grand|sub) ?)?(totals?|totale|totaal|sum|summe|gesamt)\W*", re.I)


def is_labelled_total(row: Sequence[Any]) -> bool:
    return any(isinstance(value, str) and _LABEL.fullmatch(value) for value in row)


@dataclass
class TotalsGuard:
    read_numbers: Callable[[], Iterable[Floats]]  # The whole source again, which few need.

    def check(self, row_number: int, place: str) -> None:
        """Of a row with such a label."""
        if row_number == self._totals_row:
            raise SourceError(
                f"{place} is a totals row, which would be clustered as if it were data; delete it"
            )

    @cached_property
    def _totals_row(self) -> int | None:
        n_rows, sums = 0, 0.0
        for numbers in self.read_numbers():
            n_rows, sums, last = n_rows + len(numbers), sums + np.nansum(numbers, 0), numbers[-1]
        is_sum = np.isclose(2 * last, sums, rtol=1e-4, atol=0) & (last != 0)
        return n_rows if is_sum.any() else None
