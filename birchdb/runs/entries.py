"""Phase 3 on a numeric tree: from one snapshot of its leaf entries to a draft run."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from birchdb import clock
from birchdb.arrays import Flags, Floats, Ints
from birchdb.cf.features import Features
from birchdb.errors import InvalidValueError
from birchdb.handle.open_tree import Access, OpenTree
from birchdb.methods.interface import Clustering, Entries, Request
from birchdb.methods.shared.nearest import nearest
from birchdb.methods.shared.quality import measure
from birchdb.methods.shared.sums import sums_by_cluster
from birchdb.progress import track
from birchdb.runs.draft import Draft, Predecessor
from birchdb.runs.request import Asked
from birchdb.store.db import bulk
from birchdb.store.pages import page_reads
from birchdb.store.runs import RunRecord
from birchdb.store.schema import tables
from birchdb.tree.errors import damage


@dataclass(frozen=True)
class Leaves:
    """What a method clusters: the tree's entries, or a condensed copy of them."""

    features: Features
    entry_ids: Ints
    entry_weights: Floats
    leaf_of_entry: Ints
    tree_version: int
    origin: Floats
    factors: Floats

    def scaled(self, points: Floats) -> Floats:
        shifted = points - self.origin
        shifted *= self.factors
        return shifted

    def summary(self) -> Entries:
        features = self.features
        ssd = np.einsum("ij,j->i", features.ssd, self.factors**2)
        return Entries(features.n, self.scaled(features.mean), ssd)


def draft_clusters(tree: OpenTree, asked: Asked) -> Draft:
    method = asked.method
    _freeze_scale(tree, asked)
    with tree.reading() as access:
        before = Predecessor.read(access)
        most = method.max_entries(access.record.shape.width)
        leaves = _read_leaves(tree, access, method.name, most)
    if asked.clusterer is not None and (leaves.factors == 1).all():
        # Its metric may be one of angles, which a shift would change.
        leaves = replace(leaves, origin=np.zeros_like(leaves.origin))
    warm = None
    if before.run and not asked.options.get("fresh"):
        warm = leaves.scaled(before.field("center"))
    request = Request(**asked.size(before.run), seed=asked.options["seed"], warm_centers=warm)
    summary = leaves.summary()
    with track(f"Clustering {len(summary):,} entries by {method.name}"):
        partition = method.cluster(summary, request)
    return _draft(asked, before, leaves, summary, partition)


def draft_cut(tree: OpenTree, asked: Asked) -> Draft:
    """The published run's hierarchy, cut elsewhere. Rows added since play no part."""
    from birchdb.methods.hierarchy.cuts import cut

    with tree.reading() as access:
        linkage = read_linkage(access)
        before = Predecessor.read(access, forwarded=False)
        assert before.run
        leaves = _stored_leaves(access, before.run)
    summary = leaves.summary()
    partition = cut(before.run.method, summary, linkage, Request(**asked.size(before.run)))
    return _draft(asked, before, leaves, summary, partition)


def read_linkage(access: Access) -> Floats:
    run = access.published_run()
    if not access.runs.has_rows(tables.leaves, run.run_id):
        raise InvalidValueError(
            f"the last run used {run.method}, which builds no hierarchy; "
            "cluster with a linkage such as ward, or with diana"
        )
    names = ("left_id", "right_id", "height", "n_leaves")
    return np.array(access.runs.columns(tables.merges, run.run_id, names), np.float64).T.copy()


def _freeze_scale(tree: OpenTree, asked: Asked) -> None:
    with tree.reading() as access:
        n_entries = access.require_rows().n_entries
        settings = access.record.settings
        head = page_reads.read_head(access.tx, access.tree_id)
    # A first run that is bound to fail should leave the scale free.
    is_possible = (asked.size(None)["k"] or 1) <= n_entries
    if settings and settings.scale != "none" and not head.scale_frozen and is_possible:
        with tree.writing() as writer, writer.summary() as engine:
            engine.freeze_scale()


def _read_leaves(tree: OpenTree, access: Access, method: str, most: int) -> Leaves:
    size = access.require_rows()
    metric = np.array(page_reads.read_head(access.tx, access.tree_id).metric)
    ids: list[Ints] = []
    weights: list[Floats] = []

    def chunks() -> Iterator[Features]:
        with track("Reading entries", size.n_entries) as advance:
            for chunk_ids, chunk in page_reads.leaf_chunks(access.tx, access.tree_id, len(metric)):
                ids.append(np.array(chunk_ids))
                weights.append(np.array(chunk.n))
                advance(len(chunk))
                yield chunk
        if sum(map(len, ids)) != size.n_entries:
            raise damage("its head miscounts its entries")

    if size.n_entries <= most:
        if cached := tree.cached_entries(size.version):
            features = cached[1]
            ids, weights = [cached[0]], [features.n]
        else:
            features = Features.concatenate(list(chunks()))
        leaf_of_entry = np.arange(len(features))
    else:
        from birchdb.tree.condensing import condensed

        features, leaf_of_entry = condensed(chunks(), metric, most)
        logging.getLogger("birchdb").info(
            f"{method} takes up to {most:,} entries, so it clusters a copy of the "
            f"{size.n_entries:,} condensed to {len(features):,}; the stored tree is unchanged"
        )
    # Unlike the mean, a median stays among the data whatever its outliers.
    spread_out = features.mean[:: -(-len(features) // 101)]
    origin = np.sort(spread_out, axis=0)[len(spread_out) // 2]
    entries = np.concatenate(ids), np.concatenate(weights), leaf_of_entry
    return Leaves(features, *entries, size.version, origin, np.sqrt(metric))


def _stored_leaves(access: Access, run: RunRecord) -> Leaves:
    width = len(run.origin)
    n, mean, ssd = access.runs.columns(tables.leaves, run.run_id, ("n", "mean", "ssd"))
    features = Features(np.array(n), bulk.decode_blobs(mean, width), bulk.decode_blobs(ssd, width))
    entries = access.runs.columns(tables.assignments, run.run_id, ("entry_id", "n", "leaf"))
    entry_ids, weights, leaf_of_entry = map(np.array, entries)
    scale = np.array(run.origin), np.array(run.factors)
    return Leaves(features, entry_ids, weights, leaf_of_entry, run.tree_version, *scale)


def _draft(
    asked: Asked, before: Predecessor, leaves: Leaves, summary: Entries, partition: Clustering
) -> Draft:
    features, labels = leaves.features, partition.labels
    k = int(labels.max()) + 1
    sizes = np.bincount(labels, features.n, k).astype(np.float64)
    cores = _cores(features, labels, partition.is_outlier, k)
    entry_labels = labels[leaves.leaf_of_entry]
    shared = before.shared_weight(leaves.entry_ids, entry_labels, leaves.entry_weights, k)
    _add_replaced_weight(shared, before, leaves, cores)
    ids, links = before.match(shared, sizes)
    record = RunRecord(
        (before.run_id or 0) + 1,
        clock.now(),
        asked.options["method"],
        k,
        asked.options,
        leaves.tree_version,
        float(sizes.sum()),
        len(leaves.entry_ids),
        *measure(summary, partition),
        leaves.origin.tolist(),
        leaves.factors.tolist(),
    )
    assignments = {
        "entry_id": leaves.entry_ids,
        "leaf": leaves.leaf_of_entry,
        "is_outlier": partition.is_outlier[leaves.leaf_of_entry],
        "cluster_id": ids[entry_labels],
        "n": leaves.entry_weights,
    }
    columns: dict[str, dict[str, Any]] = {tables.assignments.name: assignments}
    if partition.linkage is not None:
        columns |= _hierarchy_columns(features, partition.linkage)
    model = partition.model.as_model(ids, leaves.origin, leaves.factors)
    outlying = np.bincount(labels, features.n * partition.is_outlier, k).astype(np.float64)
    clusters = cluster_rows(ids, sizes, outlying, cores, leaves.factors**2)
    return Draft(record, before.run_id, model, clusters, links, partition.k_scores, columns)


def _cores(features: Features, labels: Ints, is_outlier: Flags, k: int) -> Features:
    """Each cluster's CF without its outliers, which would drag its centre."""
    members = np.where(is_outlier, -1, labels)
    between = sums_by_cluster(features.mean, features.n, members, k)
    within = sums_by_cluster(features.ssd, None, members, k).ls
    return replace(between, ssd=between.ssd + within)


def _add_replaced_weight(
    shared: Floats, before: Predecessor, leaves: Leaves, cores: Features
) -> None:
    """Replaced rows leave no entry to follow, so a cluster in the same place inherits them."""
    if not before.clusters:
        return
    heir, distance = nearest(leaves.scaled(before.field("center")), leaves.scaled(cores.mean))
    lost = before.field("n") - shared.sum(axis=1)
    gained = (cores.n - shared.sum(axis=0))[heir]
    is_near = distance <= np.maximum(before.field("radius"), cores.radius(leaves.factors**2)[heir])
    shared[np.arange(len(heir)), heir] += np.minimum(lost, gained).clip(0) * is_near


def cluster_rows(
    ids: Ints, sizes: Floats, outlying: Floats, cores: Features, metric: Floats
) -> list[dict[str, Any]]:
    columns = {
        "cluster_id": ids,
        "n": sizes,
        "n_outliers": outlying,
        "radius": cores.radius(metric),
        "diameter": cores.diameter(metric),
        "center": cores.mean,
        "spread": np.sqrt(cores.variance),
    }
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _hierarchy_columns(features: Features, linkage: Floats) -> dict[str, dict[str, Any]]:
    left, right, count = linkage[:, [0, 1, 3]].astype(np.int64).T
    return {
        tables.leaves.name: {
            "leaf": np.arange(len(features)),
            "n": features.n,
            "mean": bulk.encode_blobs(features.mean),
            "ssd": bulk.encode_blobs(features.ssd),
        },
        tables.merges.name: {
            "step": np.arange(len(linkage)),
            "left_id": left,
            "right_id": right,
            "height": linkage[:, 2],
            "n_leaves": count,
        },
    }
