"""How many clusters the entries hold, for any method that can cluster them at a given k."""

from __future__ import annotations

from collections.abc import Callable

from birchdb.arrays import Ints
from birchdb.errors import InvalidValueError
from birchdb.methods.interface import Summary
from birchdb.methods.quality import measure_labels


def count_distinct(summary: Summary, enough: int) -> int:
    """How many different centres the entries have, counting no further than `enough`."""
    seen: set[bytes] = set()
    for mean in summary.mean:
        if len(seen) >= enough:
            break
        seen.add((mean + 0.0).tobytes())  # The addition makes -0.0 equal 0.0.
    return len(seen)


def require_distinct(summary: Summary, k: int) -> None:
    distinct = count_distinct(summary, k)
    if distinct >= k:
        return
    if summary.ssd.any():
        raise InvalidValueError(
            f"cannot make {k} clusters from {distinct} distinct leaf entries; ask for fewer, "
            "or build the tree with a lower threshold or a higher max_entries"
        )
    raise InvalidValueError(
        f"cannot make {k} clusters from {distinct} distinct row{'s' * (distinct != 1)}; "
        "ask for fewer"
    )


def choose_k(
    summary: Summary, labels_for: Callable[[int], Ints], k_range: tuple[int, int] | None
) -> tuple[int, dict[int, float]]:
    """The best k, and the score of each k that was tried."""
    low, high = k_range or (1, 20)
    require_distinct(summary, low)
    scores = {
        k: measure_labels(summary, labels_for(k)).silhouette
        for k in range(low, count_distinct(summary, high) + 1)
    }
    return max(scores, key=scores.__getitem__), scores
