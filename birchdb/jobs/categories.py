"""Phase 3 on a categorical tree: ROCK on its sample, which then labels every row."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import orjson

from birchdb import clock
from birchdb.arrays import Floats, Ints
from birchdb.errors import InvalidValueError
from birchdb.jobs.drafts import Draft, Predecessor
from birchdb.jobs.labellers import Labels
from birchdb.jobs.open_tree import OpenTree
from birchdb.jobs.requests import Asked
from birchdb.methods.rock import MAX_SAMPLE, Itemsets, assign, rock
from birchdb.progress import track
from birchdb.store import schema
from birchdb.store.runs import RunRecord
from birchdb.store.samples import read_sample

_TOP_ITEMS = 10


def _items(row: Sequence[Any]) -> Iterator[tuple[int, str]]:
    for column, cell in enumerate(row):
        if isinstance(cell, str):
            yield column, cell
        elif cell:
            yield from ((column, item) for item in cell)


def _encoded(rows: list[list[Any]], codes: dict[Any, int]) -> Itemsets:
    """Rows as sets of item numbers. An item that has no number yet is given one."""
    return Itemsets.of(
        [[codes.setdefault(item, len(codes)) for item in _items(row)] for row in rows]
    )


@dataclass(frozen=True)
class SampleVote:
    rows: list[list[Any]]
    weights: Floats
    cluster_ids: Ints
    options: dict[str, Any]

    @classmethod
    def stored(cls, run: RunRecord, cluster_ids: Any, vectors: Any) -> Self:
        weights, rows = zip(*map(orjson.loads, vectors), strict=True)
        return cls(list(rows), np.array(weights), np.array(cluster_ids), run.options)

    @cached_property
    def _sample(self) -> tuple[Itemsets, dict[Any, int]]:
        codes: dict[Any, int] = {}
        return _encoded(self.rows, codes), codes

    def label(self, values: Any) -> Labels:
        sample, codes = self._sample
        rows = _encoded(values.tolist(), dict(codes))
        rule = [self.options[name] for name in ("theta", "assign", "neighbors")]
        return Labels(*assign(rows, sample, self.weights, self.cluster_ids, *rule))

    def columns(self) -> dict[str, Any]:
        vectors = [
            orjson.dumps(pair) for pair in zip(self.weights.tolist(), self.rows, strict=True)
        ]
        limits = np.full(len(vectors), 1 - self.options["theta"])
        return {"cluster_id": self.cluster_ids, "outlier_distance": limits, "vector": vectors}


def draft_categories(tree: OpenTree, asked: Asked) -> Draft:
    with tree.reading() as access:
        size, layout = access.require_rows(), access.record.shape
        before = Predecessor.read(access)
        entry_ids, values, weights = read_sample(access.tx, access.tree_id, layout.width)
    entry_ids, values, weights = entry_ids[:MAX_SAMPLE], values[:MAX_SAMPLE], weights[:MAX_SAMPLE]
    if size.n_entries > MAX_SAMPLE:
        logging.getLogger("birchdb").info(
            f"rock takes up to {MAX_SAMPLE:,} rows, so it samples the sample"
        )
    theta = asked.options["theta"]
    with track(f"Clustering {len(values):,} rows by rock"):
        labels = rock(_encoded(values.tolist(), {}), weights, asked.size(before.run)["k"], theta)
    is_outlier = labels < 0
    if is_outlier.all():
        raise InvalidValueError(f"no two rows are as similar as theta={theta:g}; lower it")
    members = values[~is_outlier].tolist(), weights[~is_outlier]
    k = int(labels.max()) + 1
    labels[is_outlier] = SampleVote(*members, labels[~is_outlier], asked.options).label(
        values[is_outlier]
    )[0]
    scale = size.n / weights.sum()  # Each sampled row stands for this many.
    sizes = np.bincount(labels, weights * scale, k).astype(np.float64)
    ids, links = before.match(before.shared_weight(entry_ids, labels, weights, k) * scale, sizes)
    outlying = np.bincount(labels, weights * scale * is_outlier, k)
    profiles = _profiles(*members, labels[~is_outlier], k, layout.width, layout.kind == "baskets")
    clusters = [
        {
            "cluster_id": int(i),
            "n": float(n),
            "n_outliers": float(far),
            "center": center,
            "spread": spread,
        }
        for i, n, far, (center, spread) in zip(ids, sizes, outlying, profiles, strict=True)
    ]
    record = RunRecord(
        (before.run_id or 0) + 1,
        clock.now(),
        "rock",
        k,
        asked.options,
        size.version,
        size.n,
        len(values),
        None,
        None,
        None,
        [],
        [],
    )
    assignments = {
        "entry_id": entry_ids,
        "leaf": np.arange(len(values)),
        "is_outlier": is_outlier,
        "cluster_id": ids[labels],
        "n": weights,
    }
    labeller = SampleVote(*members, ids[labels[~is_outlier]], asked.options)
    return Draft(
        record, before.run_id, labeller, clusters, links, {}, {schema.assignments.name: assignments}
    )


def _profiles(
    rows: list[list[Any]], weights: Floats, labels: Ints, k: int, width: int, is_baskets: bool
) -> Iterator[tuple[list[str | None], list[float | None]]]:
    """Each cluster's most common value in each column, or its top items, and their shares."""
    tallies: dict[tuple[int, int], Counter[str]] = defaultdict(Counter)
    for row, weight, label in zip(rows, weights.tolist(), labels.tolist(), strict=True):
        for column, item in set(_items(row)):
            tallies[label, column][item] += weight
    for label, total in enumerate(np.bincount(labels, weights, k).tolist()):
        tops: list[Any] = []
        for column in range(width):
            ranked = sorted(tallies[label, column].items(), key=lambda pair: (-pair[1], pair[0]))
            tops += ranked[:_TOP_ITEMS] if is_baskets else ranked[:1] or [(None, None)]
        yield [item for item, _ in tops], [weight and weight / total for _, weight in tops]
