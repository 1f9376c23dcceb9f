"""Categories, and baskets of them. A row needs any one."""

from typing import Any

import numpy as np

from birchdb.arrays import Flags

DTYPE = object
EXPECTED = "a category"


def inspect(values: Any) -> tuple[Any, Flags, None]:
    return values, np.equal(values, np.array(None)), None


def has_enough(values: Any) -> Flags:
    return np.asarray(values.astype(bool).any(axis=1))
