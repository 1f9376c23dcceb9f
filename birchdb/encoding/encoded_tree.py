"""A CF-tree that takes rows, and fits its encoding to them before they go in."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.cf.cells import ERROR, MEAN, ROWS, features_of
from birchdb.cf.features import Features
from birchdb.encoding.encoding import Encoding
from birchdb.encoding.kind import Evidence, Kind
from birchdb.tree.engine import CFTree
from birchdb.tree.scaling import sample_step

# The entries are looked at again for a batch of this share of the rows, and at each such growth.
_LARGE_BATCH = 0.01
_GROWTH = 1.1


class EncodedTree:
    """`tree` is replaced whenever the points gain or lose a coordinate."""

    def __init__(self, tree: CFTree, encoding: Encoding, words: Mapping[float, str]) -> None:
        self.tree, self.encoding, self._words = tree, encoding, words

    def insert(self, rows: Any, weights: Any = None, *, want_ids: bool = False) -> Ints | None:
        if self.encoding.kinds and len(rows):
            self._fit(lambda kind: _evidence(kind, rows, weights), len(rows), self._words)
        if self.encoding.is_identity:
            return self.tree.insert(rows, weights, want_ids=want_ids)
        holders: list[Any] = [
            self.tree.insert(
                self.encoding.points(rows[part]),
                None if weights is None else weights[part],
                want_ids=want_ids,
            )
            for part in self.encoding.parts(len(rows))
        ]
        return self.tree.current_ids(np.concatenate(holders)) if want_ids else None

    def absorb(
        self, features: Features, theirs: Encoding, positions: Sequence[int] | None = None
    ) -> None:
        """Add CFs of another encoding, which has the values of a row at these positions."""
        places = range(self.encoding.layout.width) if positions is None else positions
        count = int(min(features.n.sum(), 1e18)) + 1
        self._fit(lambda kind: theirs.twin(kind, places).evidence(features), count, theirs.words)
        self.tree.insert_features(self.encoding.recoded(features, theirs, positions)[0])

    def remove(self, entry_ids: Ints, rows: Any, weights: Any = None) -> Ints:
        return self.tree.remove(entry_ids, self.encoding.points(rows), weights)

    def forget_values(self, rows: Any, weights: Any = None) -> None:
        approximate = [each for kind in self.encoding.kinds for each in kind.approximate]
        self.tree.forget_values(self.encoding.points(rows), weights, approximate)

    def _fit(
        self, evidence: Callable[[Kind], Evidence], count: int, words: Mapping[float, str]
    ) -> None:
        before = self.tree.state.top_cells()[:, ROWS].sum()
        steps = [int(math.log(rows + 1, _GROWTH)) for rows in (before, before + count)]
        is_due = count >= _LARGE_BATCH * before or steps[0] < steps[1]
        held = cache(lambda: features_of(self.tree.sample())) if is_due else None
        if (encoding := self.encoding.fitted(evidence, held, words)) is not self.encoding:
            self._recode(encoding)

    def _recode(self, encoding: Encoding) -> None:
        """The entries keep their ids."""
        old, earlier = self.tree, self.encoding
        cells = np.concatenate(list(old.state.chunks()))
        features, is_exact = encoding.recoded(features_of(cells), earlier)
        scatter = features_of(cells).ssd.sum(axis=0) @ old.metric
        self.encoding = encoding
        self._begin_again()
        fresh = None if is_exact else self._from_rows(cells)
        if not is_exact:
            cells[:, ERROR] = np.maximum(cells[:, ERROR], fresh is None)
        features = fresh or features
        cells = np.hstack([cells[:, :MEAN], features.mean, features.ssd])
        self.tree.refill(cells, old.threshold, scatter)

    def _begin_again(self) -> None:
        """With an empty tree of the encoding's points."""
        self.tree = self.tree.successor(self.encoding.shaping(self.tree.settings))

    def _from_rows(self, cells: Floats) -> Features | None:
        """These entries added up afresh, if their rows are kept."""
        return None


def _evidence(kind: Kind, rows: Any, weights: Any) -> Evidence:
    """A sample tells a number's shape, but every row may bring a new category."""
    if kind.feature.kind == "category":
        return Evidence(rows[:, kind.places[0]], np.broadcast_to(1.0, len(rows)))
    step = sample_step(len(rows), 1)
    values = rows[::step, kind.places[0]].astype(np.float64)
    return Evidence(values, step * (np.ones(len(values)) if weights is None else weights[::step]))
