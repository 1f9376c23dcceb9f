"""How many clusters the entries hold, for any method that can cluster them at a given k."""

from collections.abc import Callable, Iterable

from birchdb.arrays import Ints
from birchdb.errors import InvalidValueError
from birchdb.limits import MAX_CLUSTERS
from birchdb.methods.interface import Entries
from birchdb.methods.shared.quality import silhouette

_TRY_ALL = 16
_ALWAYS_TRIED = 128
_PEAKS = 3
_JITTER = 0.015  # How far the silhouette wanders on data without clusters.
_SHAPELESS = 0.7  # About its greatest value there, reached on a line.


def count_distinct(entries: Entries, enough: int) -> int:
    """How many different centres the entries have, counting no further than `enough`."""
    seen: set[bytes] = set()
    for mean in entries.mean:
        if len(seen) >= enough:
            break
        seen.add((mean + 0.0).tobytes())  # The addition makes -0.0 equal 0.0.
    return len(seen)


def require_distinct(entries: Entries, k: int) -> None:
    distinct = count_distinct(entries, k)
    if distinct >= k:
        return
    if entries.ssd.any():
        raise InvalidValueError(
            f"cannot make {k} clusters from {distinct} distinct leaf entries; ask for fewer, "
            "or build the tree with a lower threshold or a higher max_entries"
        )
    raise InvalidValueError(
        f"cannot make {k} clusters from {distinct} distinct row{'s' * (distinct != 1)}; "
        "ask for fewer"
    )


def choose_k(
    entries: Entries,
    labels_for: Callable[[int], Ints],
    k_range: tuple[int, int] | None,
    previous: int = 0,
    arrivals: int = 0,
) -> tuple[int, dict[int, float]]:
    """The best k, and the score of each k that was tried in the range.

    `labels_for` is also asked for up to twice the range's top, but never for more clusters than
    there are distinct entries. The last run's k, `previous`, is favoured. If `arrivals` new groups
    have appeared since, each gets a cluster, and none is taken from the old data.
    """
    low, high = k_range or (2, MAX_CLUSTERS)
    require_distinct(entries, k_range[0] if k_range else 1)
    distinct = count_distinct(entries, 2 * high)
    if min(distinct, high) == 1:
        return 1, {1: 0.0}
    curve = _Curve(entries, labels_for, distinct)
    if k_range:
        high = min(high, distinct)
        curve.add(range(low, high + 1) if high - low < _TRY_ALL else [*_ladder(low, high), high])
    else:
        high = _climb(curve)
    favourite = previous + arrivals
    if low <= favourite <= (high if k_range else distinct):
        low, high = favourite if arrivals else low, max(high, favourite)
        curve.add([favourite])
    curve.add(k for k in _ladder(high, 2 * high) if k <= distinct)

    for peak in _peaks(curve, low, high):
        _narrow(curve, peak, low, high)
    scores = {k: curve.score(k) for k in sorted(curve.silhouettes) if low <= k <= high}
    if favourite in scores:
        scores[favourite] += 0.3 if arrivals else abs(scores[favourite]) / 4
    return max(scores, key=scores.__getitem__), scores


class _Curve:
    """The silhouette at each k that has been tried."""

    def __init__(self, entries: Entries, labels_for: Callable[[int], Ints], distinct: int) -> None:
        self.entries, self.labels_for, self.distinct = entries, labels_for, distinct
        self.silhouettes: dict[int, float] = {}
        self.alone: dict[int, float] = {}

    def add(self, ks: Iterable[int]) -> None:
        for k in ks:
            if k not in self.silhouettes:
                self.silhouettes[k], self.alone[k] = silhouette(self.entries, self.labels_for(k))

    def score(self, k: int) -> float:
        """The silhouette, which fades as k grows, plus its fall past a peak, which gains.

        The silhouette alone stops at the coarsest grouping: one far group against all the others.
        A fall says that the clusters have no finer ones inside.
        """
        return 0.75 * self.silhouettes[k] / k**0.4 + self.fall(k) * k**0.5

    def fall(self, k: int) -> float:
        own = self.silhouettes[k]
        close = range(k * 2 // 3, k * 5 // 4 + 2)
        if any(value > own for other, value in self.silhouettes.items() if other in close):
            return 0
        # Rows left alone pull the silhouette down on any data, so they count in full here.
        finer = [
            value + self.alone[other]
            for other, value in self.silhouettes.items()
            if k < other <= 2 * k + 1
        ]
        if 2 * k > self.distinct:
            finer.append(_SHAPELESS)
        return max(own - min(finer, default=own) - _JITTER, 0)


def _ladder(low: int, high: int) -> list[int]:
    rungs = [low]
    while (rung := max(rungs[-1] + 1, round(rungs[-1] * 2**0.5))) <= high + 1 and rungs[-1] < high:
        rungs.append(min(rung, high))
    return rungs


def _climb(curve: _Curve) -> int:
    """Try an open range: to 128 always, and on while the silhouette rises. Returns the top."""
    # Among rows that were never merged, a cluster for each value only shows that values repeat.
    one_each = curve.distinct <= _TRY_ALL or curve.entries.ssd.any()
    top = min(curve.distinct if one_each else curve.distinct // 3, MAX_CLUSTERS)
    rungs = sorted({*_ladder(2, top), top})
    for place, k in enumerate(rungs):
        curve.add([k])
        if k >= _ALWAYS_TRIED:
            rising = curve.silhouettes[k] > curve.silhouettes[rungs[place - 1]] + _JITTER
            if not rising or 4 * k > curve.distinct:
                return k
    return top


def _peaks(curve: _Curve, low: int, high: int) -> list[int]:
    """The most promising ks whose silhouette is above their neighbours'."""
    ks = [k for k in sorted(curve.silhouettes) if low <= k <= high]
    values = [-1.0, *(curve.silhouettes[k] for k in ks), -1.0]
    peaks = [k for at, k in enumerate(ks) if values[at + 1] == max(values[at : at + 3])]
    # A peak with nothing lower after it is only the end of a slow rise.
    peaks = [k for k in peaks if k < _ALWAYS_TRIED / 2 or curve.fall(k)]
    return sorted(peaks, key=curve.score, reverse=True)[:_PEAKS]


def _narrow(curve: _Curve, peak: int, low: int, high: int) -> None:
    """Halve the gaps on both sides of a peak until its neighbours have been tried."""
    while True:
        below = max((k for k in curve.silhouettes if low <= k < peak), default=peak)
        above = min((k for k in curve.silhouettes if peak < k <= high), default=peak)
        between = {(below + peak) // 2, (peak + above + 1) // 2} - {below, above}
        if not between:
            return
        curve.add(between)
        peak = max([peak, *sorted(between)], key=curve.silhouettes.__getitem__)
