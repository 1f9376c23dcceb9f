"""Rows dealt into bins on disk, to be worked through one bin at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from birchdb.changes.spool import Spool


class Bins:
    """Of batches or arrays. A bin keeps its rows in the order in which they came."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._spool: Spool[Any] = Spool()
        self._pieces: list[list[int]] = [[] for _ in range(count)]
        self._n_pieces = 0

    def deal(self, rows: Any, bins: Any) -> None:
        order = np.argsort(bins.astype(np.uint16), kind="stable")
        cuts = np.searchsorted(bins[order], np.arange(self.count + 1, dtype=bins.dtype))
        for pieces, (start, stop) in zip(self._pieces, pairwise(cuts.tolist()), strict=True):
            if start < stop:
                self._spool.append(rows[order[start:stop]])
                pieces.append(self._n_pieces)
                self._n_pieces += 1

    def pieces(self, number: int) -> Iterator[Any]:
        return map(self._spool.__getitem__, self._pieces[number])

    def close(self) -> None:
        self._spool.close()
