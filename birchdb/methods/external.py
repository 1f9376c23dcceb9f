"""A scikit-learn clusterer as a method. Only plain prototypes are kept, never the estimator."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.errors import InvalidValueError, import_extra
from birchdb.methods.interface import Clustering, Entries, Request
from birchdb.methods.registry import count_parameter
from birchdb.methods.shared.choose_k import choose_k, require_distinct
from birchdb.methods.shared.nearest import nearest
from birchdb.methods.shared.outliers import build_clustering
from birchdb.methods.shared.shapes import clustering_by_entries


def cluster(clusterer: Any, entries: Entries, request: Request) -> Clustering:
    """Without a k or a distance in the request, the clusterer's own parameters hold."""
    scores: dict[int, float] = {}
    if request.k_range is not None:
        k, scores = choose_k(
            entries, lambda k: _fit(clusterer, entries, replace(request, k=k))[0], request.k_range
        )
        request = replace(request, k=k)
    labels, centres = _fit(clusterer, entries, request)
    if not _takes_weights(clusterer) and np.ptp(entries.n) > 0:
        logging.getLogger("birchdb").info(
            "%s takes no weights, so each leaf entry counts as one point", type(clusterer).__name__
        )
    noise = labels < 0
    if (
        centres is not None
        and len(centres) == labels.max() + 1
        and np.array_equal(nearest(entries.mean, centres)[0], labels)
    ):
        clustering = build_clustering(entries, noise, labels, centres, np.arange(len(centres)))
    else:
        labels[noise] = labels[~noise][nearest(entries.mean[noise], entries.mean[~noise])[0]]
        spacing = nearest(entries.mean, entries.mean, skip=np.arange(len(entries)))[1]
        clustering = clustering_by_entries(entries, labels, np.nan_to_num(spacing), noise)
    return replace(clustering, k_scores=scores)


def _takes_weights(clusterer: Any) -> bool:
    validation = import_extra("sklearn.utils.validation", "sklearn")
    return bool(validation.has_fit_parameter(clusterer, "sample_weight"))


def _configured(clusterer: Any, request: Request) -> Any:
    estimator = import_extra("sklearn.base", "sklearn").clone(clusterer)
    parameters = estimator.get_params()
    changes: dict[Any, Any] = {
        name: request.seed % 2**32
        for name, value in parameters.items()
        if name.endswith("random_state") and value is None
    }
    if request.k is not None or request.distance_threshold is not None:
        changes[count_parameter(estimator)] = request.k
        changes["distance_threshold"] = request.distance_threshold
    return estimator.set_params(**{name: changes[name] for name in changes if name in parameters})


def _fit(clusterer: Any, entries: Entries, request: Request) -> tuple[Ints, Floats | None]:
    """Labels numbered from 0, with -1 for noise, and the centres if it has any."""
    name = type(clusterer).__name__
    require_distinct(entries, request.k or 1)
    estimator = _configured(clusterer, request)
    weights = {"sample_weight": entries.n.copy()} if _takes_weights(estimator) else {}
    try:
        found = np.asarray(estimator.fit_predict(entries.mean.copy(), **weights))
    except (ValueError, TypeError) as error:
        raise InvalidValueError(
            f"{name} could not cluster the {len(entries):,} leaf entries: {error}"
        ) from error
    if found.shape != (len(entries),):
        raise InvalidValueError(f"{name} did not give one label for each leaf entry")
    members = found >= 0
    if not members.any():
        raise InvalidValueError(
            f"{name} found only noise among the {len(entries):,} leaf entries; "
            "its distances are in the tree's scaled units"
        )
    labels = np.full(len(found), -1)
    labels[members] = np.unique(found[members], return_inverse=True)[1]
    centres = getattr(estimator, "cluster_centers_", None)
    usable = np.shape(centres)[1:] == entries.mean.shape[1:]  # type: ignore[arg-type]
    return labels, np.array(centres, np.float64) if usable else None
