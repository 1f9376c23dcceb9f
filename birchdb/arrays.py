"""Names for the array types used throughout, and the form in which kernels take them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


def kernel_input(values: NDArray[Any], dtype: type | None = None) -> NDArray[Any]:
    """A contiguous, read-only view, so that each kind of array needs no compilation of its own."""
    dtype = dtype or (np.float32 if values.dtype == np.float32 else np.float64)
    view: NDArray[Any] = np.ascontiguousarray(values, dtype).view()
    if not view.flags.aligned:
        view = view.copy()
    view.flags.writeable = False
    return view
