"""Finding codes for "no value", such as -999: one repeated value, far outside the rest."""

import logging
import re
from dataclasses import dataclass, field

import numpy as np

from birchdb.arrays import Floats
from birchdb.errors import SourceError
from birchdb.store.layout import Layout

_SAMPLE_VALUES = 2**18
_REPEATED = 3
_FEW_VALUES = 10  # A column with fewer others is a set of levels, any of which may be far off.
_FAR = 3.0  # In widths of the rest.
_APART = 0.2  # Enough for a negative row of nines, which little else could be.
_CLUSTER = 0.01  # Of the rows. Fewer are outliers, and take no cluster.


@dataclass
class Survey:
    """An even sample of the rows that have been read."""

    step: int = 1
    parts: list[Floats] = field(default_factory=list)

    def add(self, values: Floats, position: int) -> None:
        most = max(_SAMPLE_VALUES // values.shape[1], 1000)
        while sum(map(len, self.parts)) + len(values) // self.step > most:
            self.parts = [np.concatenate(self.parts)[::2]] if self.parts else []
            self.step *= 2
        self.parts.append(values[-position % self.step :: self.step].copy())

    def require_no_sentinel(
        self, layout: Layout, source: str, source_rows: int, *, may_refuse: bool
    ) -> None:
        """Only the customary nines are sure enough to refuse. Any other gets a warning."""
        parts, self.parts = self.parts, []
        if not parts:
            return
        sample, names = np.concatenate(parts), layout.feature_names
        scalars = set(layout.columns) - set(layout.columns_of("vector"))
        for place in (each for each in layout.number_places if names[each] in scalars):
            for value, count in _sentinels(sample[:, place]):
                share = min(count * self.step / max(source_rows, 1), 1)
                text = (
                    f"column {names[place][:60]!r} of {source} has {value:.15g}, far from its "
                    f"other values, in {100 * share:.2g}% of the rows; if that means a missing "
                    f"value, pass --na={value:.15g}, and if it is real, pass --na ''"
                )
                if may_refuse and share >= _CLUSTER and _is_nines(value):
                    raise SourceError(text)
                logging.getLogger("birchdb").warning(text)


def _is_nines(value: float) -> bool:
    return re.fullmatch(r"-?99+(\.9+)?", f"{value:.15g}") is not None


def _sentinels(values: Floats) -> list[tuple[float, int]]:
    """Each with the number of times that it occurs."""
    values, found = values[~np.isnan(values)], []
    ends = {float(values.min()), float(values.max())} - {0} if len(values) else set()
    for end in sorted(ends):
        if (count := int((values == end).sum())) < _REPEATED:
            continue
        rest = np.unique(values[values != end])
        if len(rest) < _FEW_VALUES:
            continue
        gap = np.abs(rest - end).min()
        width = np.ptp(np.quantile(rest, [0.01, 0.99], method="nearest"))
        is_code = end < 0 and _is_nines(end) and (rest[0] >= 0 or gap > _APART * width)
        if is_code or gap > _FAR * width:
            found.append((end, count))
    return found
