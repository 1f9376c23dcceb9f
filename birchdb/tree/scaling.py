"""The scale: a weight for each squared coordinate, such that each column counts about as 1.

1. A column is measured by its variance, without the few values that lie far outside the rest.
2. Where over three quarters of the rows have one value, the column counts in proportion to the
   other rows. So a rare flag, or a column of zeros, sets its rows apart by a bounded distance.
3. Many columns with one range, such as pixels or the answers to a survey, share one unit.
4. It is all read from CFs, so it follows removals, ageing and merges without state of its own.
"""

from collections.abc import Sequence

import numpy as np

from birchdb.arrays import Flags, Floats
from birchdb.cf.features import Features
from birchdb.tree.settings import Block, TreeSettings

_SAMPLE_VALUES = 2**21
_ROUNDING = 8 * np.finfo(np.float64).eps
_LEAST_VARIANCE = 1e-200
_DRIFT = 2.0  # In variance. The tree is rebuilt for no less.
_SETTLED = 0.02  # In variance. A run keeps the last one's scale for less.
_TAIL = 0.025  # Of the weight, at each end: the bulk lies between.
_NEAR, _FAR = 2.0, 4.0  # In widths of the bulk. Between them, a value counts less and less.
_FEW_ROWS = 10
_FULL_SHARE = 0.25
_LEAST_DIVERSITY = 0.75  # That of four equal values. Or two would outweigh any number's groups.
_LEAST_TIED = 0.1  # The weight that must surely lie on a value to call it the usual one.
_PICKS, _TIED_PICKS = 256, 10
_MANY_ALIKE = 16
_ALIKE = 0.15  # Of a range.
_MOST_TRIMMED = 3  # Coordinates in a block. One far value does not squash a long vector.


def sample_step(count: int, n_features: int, most: int = 5001) -> int:
    """Every so many CFs are enough to tell a column's bulk from its freaks."""
    return 1 + count // min(most, max(_SAMPLE_VALUES // n_features, 1000))


def column_variance(total: Features) -> Floats:
    """0 for a column whose values differ only by rounding."""
    variance = total.variance[0]
    noise = np.maximum((_ROUNDING * total.mean[0]) ** 2, _LEAST_VARIANCE)
    return np.where(variance > noise, variance, 0.0)


def has_drifted(variance: Floats, earlier: Floats) -> bool:
    return bool(((variance > _DRIFT * earlier) | (earlier > _DRIFT * variance)).any())


def settled(factors: Floats, earlier: Sequence[float]) -> Floats:
    """The earlier factors, unless the typical column has moved from them."""
    if len(earlier) != len(factors) or ((factors > 0) != np.greater(earlier, 0)).any():
        return factors
    moves = 2 * np.log(factors[factors > 0] / np.compress(factors > 0, earlier))
    return np.array(earlier) if (moves**2).sum() <= _SETTLED**2 * len(moves) else factors


def metric_of(settings: TreeSettings, sample: Features, total: Features | None = None) -> Floats:
    """`total` is that of all the rows, where the sample is only some of them."""
    shares = sample.n / sample.n.sum()
    centre = sample.mean[0] + shares @ (sample.mean - sample.mean[0])
    ssd = sample.ssd.sum(axis=0) + sample.n @ (sample.mean - centre) ** 2
    seen = Features(sample.n.sum(keepdims=True), centre[None], ssd[None])
    variance = column_variance(seen)
    is_ordinary = _are_ordinary(sample.mean, shares, centre)
    missed = column_variance(total or seen) * (variance == 0)
    metric = np.zeros(settings.n_features)
    numbers = [block.coordinates[0] for block in settings.blocks if block.kind == "number"]
    alike = _with_one_range(sample, seen, [each for each in numbers if variance[each]])
    for block in settings.blocks or [Block([each], "plain") for each in range(len(metric))]:
        places = list(block.coordinates)
        if block.kind == "indicators":
            unit = max((total or seen).variance[0, places].sum(), _LEAST_DIVERSITY)
        elif places[0] in alike:
            unit = variance[alike].mean()
        elif len(places) > _MOST_TRIMMED:
            unit = column_variance(total or seen)[places].sum()
        elif is_ordinary[places].all():
            unit = variance[places].sum()
        elif variance[places].any():
            is_fair = block.kind == "number"
            unit = sum(_unit(sample.columns([each]), is_fair) for each in places if variance[each])
        elif missed[places].any() and total and block.kind == "number":
            unit = _rare_unit(total.columns(places), seen.mean[0, places[0]])
        else:
            unit = missed[places].sum()
        metric[places] = block.weight / unit if unit > _LEAST_VARIANCE else 0
    return metric


def quantiles(values: Floats, weights: Floats, shares: Sequence[float]) -> Floats:
    order = np.argsort(values)
    reached = np.cumsum(weights[order])
    places = np.searchsorted(reached, np.multiply(shares, reached[-1]), side="right")
    return np.asarray(values[order[places.clip(max=len(order) - 1)]])


def _are_ordinary(means: Floats, shares: Floats, centre: Floats) -> Flags:
    """Columns that plainly have no usual value and no far one, which spares sorting them."""
    evenly = np.arange(_PICKS) * (5**0.5 - 1) / 2 % 1
    picks = np.sort(means[np.searchsorted(np.cumsum(shares), evenly)], axis=0)
    has_ties = (picks[_TIED_PICKS:] == picks[:-_TIED_PICKS]).any(axis=0)
    # With a tail's weight this far out on both sides, the ends are near the bulk.
    low, high = (centre + (end - centre) / (1 + _NEAR) for end in (means.min(0), means.max(0)))
    tail = max(_TAIL, 1.001 * shares.min())
    return np.asarray(
        ~has_ties & (shares @ (means < low) > tail) & (shares @ (means > high) > tail)
    )


def _with_one_range(sample: Features, total: Features, places: list[int]) -> list[int]:
    """Most of these columns, or none. Flags have one range too, but it is not a unit."""
    if len(places) < _MANY_ALIKE:
        return []
    means, centre = sample.mean[:, places], total.mean[0, places]
    low, high = means.min(axis=0), means.max(axis=0)
    floor, ceiling = np.median(low), np.median(high)
    is_alike = (low == floor) & (np.abs(high - ceiling) <= _ALIKE * (ceiling - floor))
    is_alike &= total.variance[0, places] < 0.999 * (centre - low) * (high - centre)
    are_most = is_alike.sum() >= max(_MANY_ALIKE, len(places) / 2)
    return np.compress(is_alike & are_most, places).tolist()


def _rare_unit(total: Features, usual: float) -> float:
    """For a column that differs from its usual value in so few rows that the sample has none."""
    gap, variance = float(total.mean[0, 0] - usual) ** 2, float(total.variance[0, 0])
    unusual = max(gap / (gap + variance), 1 / max(total.n[0], 1))
    return float(variance / min(unusual / _FULL_SHARE, 1))


def _unit(column: Features, is_fair: bool) -> float:
    """The squared length that counts as 1."""
    n, mean, variance = column.n, column.mean[:, 0], column.variance[:, 0]
    unusual, usual = _unusual_shares(n, mean, variance)
    is_sparse = usual is not None and n @ unusual < n.sum() / 2
    kept = n * _trust(n * unusual if is_sparse else n, mean, variance, usual if is_sparse else None)
    shares = kept / kept.sum()
    spread = float(shares @ (variance + (mean - shares @ mean) ** 2))
    share = float(shares @ unusual)
    return spread / min(share / _FULL_SHARE, 1) if is_fair and share else spread


def _unusual_shares(n: Floats, mean: Floats, variance: Floats) -> tuple[Floats, float | None]:
    """The share of each CF's rows that differ from the column's usual value, and that value."""
    is_pure = variance <= (_ROUNDING * mean) ** 2
    values, groups = np.unique(mean[is_pure], return_inverse=True)
    tied = np.bincount(groups, n[is_pure], 1)
    if tied.max() < _LEAST_TIED * n.sum():
        return np.ones(len(n)), None
    usual = float(values[tied.argmax()])
    squares = (mean - usual) ** 2
    squares[squares <= (_ROUNDING * usual) ** 2] = 0
    if mean.min() < usual < mean.max():
        return ((squares > 0) | ~is_pure).astype(np.float64), usual
    # All on one side, so a CF that mixes both sorts tells the least share that gives its moments.
    return np.divide(squares, squares + variance, out=np.zeros(len(n)), where=squares > 0), usual


def _trust(n: Floats, mean: Floats, variance: Floats, usual: float | None) -> Floats | float:
    """How much each CF counts: 1, or less if it lies far outside the bulk of these weights."""
    if not n.any():
        return 1.0
    lightest = n[n > 0].min() / n.sum()
    if lightest > 1.001 / _FEW_ROWS:
        return 1.0
    tail = max(_TAIL, 1.001 * lightest)  # One typo in a small table.
    reach = np.sqrt(3 * variance)
    low, high = quantiles(mean - reach, n, [tail])[0], -quantiles(-mean - reach, n, [tail])[0]
    if usual is not None:
        low, high = min(low, usual), max(high, usual)
    if high <= low:
        return 1.0
    with np.errstate(over="ignore"):
        outside = np.maximum(low - mean, mean - high) / (high - low)
    return np.asarray(((_FAR - outside) / (_FAR - _NEAR)).clip(0, 1))
