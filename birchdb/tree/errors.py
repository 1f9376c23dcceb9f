"""Errors about what a tree is given. Importing this loads neither NumPy nor numba."""

from birchdb.errors import CorruptionError, InvalidValueError
from birchdb.limits import MAX_MAGNITUDE, MAX_WEIGHT


def damage(what: str) -> CorruptionError:
    return CorruptionError(f"the stored tree is damaged: {what}; run `birchdb check --repair`")


class BadValueAt(InvalidValueError):
    """`row` and `column` count from 0, and `column` is None for the row's weight."""

    def __init__(self, row: int, column: int | None, value: float) -> None:
        super().__init__(row, column, value)
        self.row, self.column, self.value = row, column, value

    def __str__(self) -> str:
        if self.column is None:
            return (
                f"row {self.row} has the weight {self.value:g}; "
                f"weights must be above 0 and at most {MAX_WEIGHT:g}"
            )
        return (
            f"row {self.row}, column {self.column} is {self.value:g}; "
            f"values must be finite and at most {MAX_MAGNITUDE:g} in size"
        )
