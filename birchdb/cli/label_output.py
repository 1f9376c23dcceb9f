"""Labels, or the oddest rows, on standard output."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from birchdb.cli.terminal import escaped
from birchdb.forks import require_polars

_FORMULA = r"^[=+\-@\t\r]"
_NUMBER = r"^[+\-][\d.]*$"


def print_labels(parts: Iterable[dict[str, Any]], *, as_json: bool) -> None:
    require_polars("print labels")
    for position, part in enumerate(parts):
        frame = _frame(part)
        if as_json:
            sys.stdout.write(frame.write_ndjson())
            continue
        for name in (name for name, kind in frame.schema.items() if kind == pl.String):
            text = pl.col(name)
            # A spreadsheet would run such a cell, unless an apostrophe marks it as text.
            is_formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
            frame = frame.with_columns(
                pl.when(is_formula).then("'" + text).otherwise(text).alias(name)
            )
            if sys.stdout.isatty():
                frame = frame.with_columns(text.map_elements(escaped, return_dtype=pl.String))
        frame = frame.cast({pl.Boolean: pl.Int8})
        sys.stdout.write(frame.write_csv(include_header=position == 0))


def _frame(part: dict[str, Any]) -> pl.DataFrame:
    count = len(part["cluster_id"])
    columns = {}
    for name, values in part.items():
        if not isinstance(values, np.ndarray):
            values = pl.repeat(values, count, eager=True)
        elif values.dtype == object:
            values = pl.Series(values.tolist(), dtype=pl.String)
        columns[name] = values
    is_labelled = pl.col("cluster_id") >= 0
    answers = [name for name in ("cluster_id", "distance", "is_outlier") if name in part]
    return pl.DataFrame(columns, nan_to_null=True).with_columns(
        pl.when(is_labelled).then(pl.col(name)) for name in answers
    )
