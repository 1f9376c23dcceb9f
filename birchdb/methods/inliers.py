"""The outliers that a method sets aside before it answers a request."""

from birchdb.arrays import Flags
from birchdb.methods.choose_k import require_distinct
from birchdb.methods.interface import Request, Summary
from birchdb.methods.outliers import find_outliers


def outliers_for(summary: Summary, request: Request) -> Flags:
    """Enough distinct entries remain for the least k that the request allows."""
    least = request.k_range[0] if request.k_range else request.k
    require_distinct(summary, least or 1)
    return find_outliers(summary, least)
