"""How much weight makes a row, and how little is too little for a cluster."""

import numpy as np

from birchdb.methods.interface import Entries

_FEW_ROWS = 9.5
LIGHT_SHARE = 0.1  # Of a mean cluster. In small data even a few rows are a cluster.
_HANDFUL_ROWS = 50


def row_weight(entries: Entries) -> float:
    """What a row usually weighs. Entries keep no count, but one without spread is mostly a row."""
    lone = entries.n[entries.ssd == 0]
    usual = min(np.median(lone), np.median(entries.n)) if len(lone) else entries.n.min()
    return float(max(usual, min(entries.n.max(), 1)))


def few_rows(entries: Entries, k: int) -> float:
    """The greatest weight that is too little for a cluster of its own."""
    return float(min(_FEW_ROWS * row_weight(entries), LIGHT_SHARE * entries.n.sum() / k))


def light_weight(entries: Entries, k: int, is_fixed: bool) -> float:
    """The greatest weight that may be a glitch. Under a fixed k, its cluster costs another's."""
    total, handful = entries.n.sum(), _HANDFUL_ROWS * row_weight(entries)
    most = max(handful, total / 100) if is_fixed else min(handful, total / 400)
    return float(max(min(most, LIGHT_SHARE * total / k), few_rows(entries, k)))


def wide_diameter(entries: Entries) -> float:
    """How far apart the rows of one entry lie, but in the widest entries' 2% of the weight."""
    others = np.maximum(entries.n - row_weight(entries), entries.n / 2)
    squared = np.quantile(2 * entries.ssd / others, 0.98, weights=entries.n, method="inverted_cdf")
    return float(np.sqrt(squared))
