"""The scikit-learn estimator. Only a program that asks for it imports this package."""

from birchdb.errors import import_extra

import_extra("sklearn", "sklearn")

from birchdb.estimator.birch import Birch  # noqa: E402

__all__ = ["Birch"]
