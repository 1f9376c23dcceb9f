"""Phase 3 on a categorical tree: ROCK on its sample, which then labels every row."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from birchdb import clock
from birchdb.arrays import Flags, Floats, Ints
from birchdb.errors import CorruptionError, InvalidValueError
from birchdb.handle.open_tree import Access, OpenTree, Writer
from birchdb.methods.models.interface import Labels, Model
from birchdb.methods.models.vote import SampleVote, are_baskets, as_itemsets
from birchdb.methods.registry import MAX_ROCK_ROWS
from birchdb.methods.rock.method import rock
from birchdb.progress import track
from birchdb.runs.draft import Draft, Predecessor
from birchdb.runs.models import load_model
from birchdb.runs.request import Asked
from birchdb.store.rows import NO_ENTRY
from birchdb.store.runs import RunRecord
from birchdb.store.samples import is_thin, read_sample
from birchdb.store.schema import tables

_TOP_ITEMS = 10


def draw_sample_again(writer: Writer) -> None:
    """Deleted rows thin a sample out, and a keyed tree has the rows to fill it."""
    held = (rows[rows.entry_ids != NO_ENTRY] for rows in writer.rows.stamped_after(0))
    with writer.summary() as sample:
        sample.draw_again((rows.entry_ids, rows.values, rows.weights) for rows in held)


def draft_categories(tree: OpenTree, asked: Asked) -> Draft:
    if tree.refresh().shape.tracks_rows and is_thin(tree.record.sample):
        with tree.writing() as writer:
            draw_sample_again(writer)
    with tree.reading() as access:
        size, layout = access.require_rows(), access.record.shape
        before, old_model = Predecessor.read(access), _last_model(access)
        entry_ids, values, weights = read_sample(access.tx, access.tree_id, layout.width)
    entry_ids, values, weights = (
        entry_ids[:MAX_ROCK_ROWS],
        values[:MAX_ROCK_ROWS],
        weights[:MAX_ROCK_ROWS],
    )
    if size.n_entries > MAX_ROCK_ROWS:
        logging.getLogger("birchdb").info(
            f"rock takes up to {MAX_ROCK_ROWS:,} rows, so it samples the sample"
        )
    labels, is_outlier = _clustered(values, weights, asked, asked.size(before.run)["k"])
    members, k = (values[~is_outlier].tolist(), weights[~is_outlier]), int(labels.max()) + 1
    scale = size.n / weights.sum()  # Each sampled row stands for this many.
    sizes = np.bincount(labels, weights * scale, k).astype(np.float64)
    shared = before.shared_weight(entry_ids, labels, weights, k) * scale
    if old_model:
        is_new = ~np.isin(entry_ids, before.entry_ids)
        votes = old_model.label(values[is_new])
        _add_replaced_weight(shared, before, votes, labels[is_new], weights[is_new] * scale)
    ids, links = before.match(shared, sizes)
    outlying = np.bincount(labels, weights * scale * is_outlier, k)
    clusters = [
        {"cluster_id": i, "n": n, "n_outliers": far, **profile}
        for i, n, far, profile in zip(
            ids.tolist(),
            sizes.tolist(),
            outlying.tolist(),
            _profiles(values, weights, labels),
            strict=True,
        )
    ]
    record = RunRecord(
        run_id=(before.run_id or 0) + 1,
        created_at=clock.now(),
        method="rock",
        k=k,
        options=asked.options,
        tree_version=size.version,
        n=size.n,
        n_entries=len(values),
        squared_error=None,
        weighted_diameter=None,
        silhouette=None,
        origin=[],
        factors=[],
    )
    assignments = {
        "entry_id": entry_ids,
        "leaf": np.arange(len(values)),
        "is_outlier": is_outlier,
        "cluster_id": ids[labels],
        "n": weights,
    }
    model = SampleVote(*members, ids[labels[~is_outlier]], asked.options)
    return Draft(
        record, before.run_id, model, clusters, links, {}, {tables.assignments.name: assignments}
    )


def _last_model(access: Access) -> Model | None:
    try:
        return load_model(access, access.published_run()) if access.record.run_id else None
    except CorruptionError:  # Clustering again is the cure for that.
        return None


def _clustered(values: Any, weights: Floats, asked: Asked, k: int | None) -> tuple[Ints, Flags]:
    """Each sampled row's cluster, and whether it is an outlier that was only given the nearest."""
    rows, theta = values.tolist(), asked.options["theta"]
    with track(f"Clustering {len(rows):,} rows by rock"):
        labels = rock(as_itemsets(rows, {}), weights, k, theta, by_degree=are_baskets(rows))
    is_outlier = labels < 0
    if is_outlier.all():
        raise InvalidValueError(f"no two rows are as similar as theta={theta:g}; lower it")
    members = values[~is_outlier].tolist(), weights[~is_outlier], labels[~is_outlier]
    labels[is_outlier] = SampleVote(*members, asked.options).label(values[is_outlier]).cluster_ids
    return labels, is_outlier


def _add_replaced_weight(
    shared: Floats, before: Predecessor, votes: Labels, labels: Ints, weights: Floats
) -> None:
    """What an old cluster has lost passes to the new rows that it would have taken."""
    old_ids = before.field("cluster_id")
    fits = ~votes.is_outlier & np.isin(votes.cluster_ids, old_ids)
    claims = np.zeros_like(shared)
    old = np.searchsorted(old_ids, votes.cluster_ids[fits])
    np.add.at(claims, (old, labels[fits]), weights[fits])
    lost, claimed = (before.field("n") - shared.sum(axis=1)).clip(0), claims.sum(axis=1)
    shared += claims * (np.minimum(lost, claimed) / np.where(claimed, claimed, 1))[:, None]


def _profiles(values: Any, weights: Floats, labels: Ints) -> Iterator[dict[str, list[Any]]]:
    """Each cluster's most common value in each column, or its top items, and their shares."""
    order = np.argsort(labels, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        tops: list[Any] = []
        shares = (weights[members] / weights[members].sum()).tolist()
        for column in values[members].T.tolist():
            tally: dict[str, float] = defaultdict(float)
            for cell, share in zip(column, shares, strict=True):
                for item in (cell,) if isinstance(cell, str) else set(cell or ()):
                    tally[item] += share
            ranked = sorted((-round(share, 12), item) for item, share in tally.items())
            is_basket = isinstance(column[0], tuple)
            tops += ranked[:_TOP_ITEMS] if is_basket else ranked[:1] or [(None, None)]
        yield {
            # PostgreSQL cannot show a NUL character.
            "center": [item and item.replace("\0", "\ufffd") for _, item in tops],
            "spread": [share and -share for share, _ in tops],
        }
