"""How far a numeric tree has moved from its frozen scale, and from its published clusters."""

import numpy as np

from birchdb.handle.open_tree import Access
from birchdb.methods.models.prototypes import NearestPrototype
from birchdb.runs.models import load_model
from birchdb.store.pages import page_reads
from birchdb.store.schema import tables

_DRIFT = 2.0  # A column's deviation is reported once it has changed by this factor.
_ROUNDING = 1e-12


def scale_drift(access: Access) -> dict[str, float | None]:
    """Each drifted column's deviation over its frozen one; None if it was constant and is not."""
    layout = access.record.shape
    head = page_reads.read_head(access.tx, access.tree_id, layout.width)
    if head.scale_basis is None:
        return {}
    total = page_reads.read_total(access.tx, access.tree_id, layout.width)
    drift: dict[str, float | None] = {}
    columns = head.scale_basis, head.metric, total.mean[0], total.variance[0]
    for name, then, weight, mean, now in zip(layout.feature_names, *columns, strict=True):
        # The two differ where the scale left out a few freak values.
        ratios = [float(now / then) ** 0.5, float(now * weight) ** 0.5] if then else [1]
        if not any(1 / _DRIFT <= ratio <= _DRIFT for ratio in ratios):
            drift[name] = ratios[0]
        elif not then and now**0.5 > _ROUNDING * abs(mean):
            drift[name] = None
    return drift


def fit_drift(access: Access) -> float | None:
    """Today's squared error a row around the published centres, over the run's own."""
    run = access.published_run()
    model = load_model(access, run)
    assert isinstance(model, NearestPrototype)
    clusters = access.runs.rows(tables.clusters, run.run_id)
    ids = np.array([row["cluster_id"] for row in clusters])
    centers = np.array([row["center"] for row in clusters])
    # Outliers are left out of a run's error, so those that it knew are left out here.
    known_outliers = np.array(access.runs.outlier_entries(run.run_id), np.int64)
    error = weight = 0.0
    for entry_ids, chunk in page_reads.leaf_chunks(access.tx, access.tree_id, len(run.origin)):
        chunk = chunk[~np.isin(entry_ids, known_outliers)]
        gaps = chunk.mean - centers[np.searchsorted(ids, model.label(chunk.mean).cluster_ids)]
        error += float(((chunk.ssd + chunk.n[:, None] * gaps**2) * model.factors**2).sum())
        weight += float(chunk.n.sum())
    then = sum(row["n"] - row["n_outliers"] for row in clusters)
    return error / weight / (run.squared_error / then) if run.squared_error and weight else None
