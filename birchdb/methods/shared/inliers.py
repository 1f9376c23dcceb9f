"""The outliers that a method sets aside before it answers a request."""

from birchdb.arrays import Flags
from birchdb.methods.interface import Entries, Request
from birchdb.methods.shared.choose_k import require_distinct
from birchdb.methods.shared.outliers import find_outliers


def outliers_for(entries: Entries, request: Request) -> Flags:
    """Enough distinct entries remain for the least k that the request allows."""
    least = request.k_range[0] if request.k_range else request.k
    require_distinct(entries, least or 1)
    return find_outliers(entries, least, request.options.get("min_size"))
