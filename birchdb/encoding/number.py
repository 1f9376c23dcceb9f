"""Numbers. A row needs all of them."""

import numpy as np

from birchdb.arrays import Flags, Floats
from birchdb.limits import MAX_MAGNITUDE

DTYPE = float
EXPECTED = f"a number within ±{MAX_MAGNITUDE:g}"


def inspect(values: Floats) -> tuple[Floats, Flags | None, Flags | None]:
    if not len(values) or float(max(-values.min(), values.max())) <= MAX_MAGNITUDE:
        return values, None, None
    holes = np.isnan(values)
    return np.where(holes, np.nan, values), holes, np.abs(values) > np.float64(MAX_MAGNITUDE)


def has_enough(values: Floats) -> Flags:
    if len(values) and np.isnan(values.min()):
        return np.asarray(~np.isnan(values).any(axis=1))
    return np.ones(len(values), bool)
