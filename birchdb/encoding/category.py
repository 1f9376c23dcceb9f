"""Categories and booleans: an indicator for each value, whose mean is the value's share.

A row holds the value's code. In a point, that coordinate is the indicator that the rare values
share. Values only ever gain indicators, and a missing value is a value.
"""

from functools import cached_property
from typing import Any, Self

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.cf.features import Features
from birchdb.encoding.kind import Arrival, Evidence, Facet, Kind, State
from birchdb.tree.settings import Block

OTHER = "(other)"
_MISSING = -1.0  # No text has this code.
_FREE_VALUES = 32  # The first to come get indicators, however rare they are.
_MOST_VALUES = 64
_COMMON = 0.01  # Of the rows that arrive together.
_FEW_ROWS = 20
_CELL_BITS = 12


class Category(Kind):
    @property
    def values(self) -> list[str | None]:
        return list(self.state.get("values", ()))

    @cached_property
    def _codes(self) -> Floats:
        return np.array(self.state.get("codes", ()), np.float64)

    @property
    def words(self) -> dict[float, str]:
        pairs = zip(self._codes.tolist(), self.values, strict=True)
        return {code: text for code, text in pairs if text is not None}

    @property
    def n_extra(self) -> int:
        return len(self._codes)

    @property
    def compared(self) -> list[int]:
        return self.extra + self.places

    @property
    def keeps_values(self) -> bool:
        return False

    @property
    def approximate(self) -> list[int]:
        return self.compared if self.n_extra > _FREE_VALUES else []

    def block(self) -> Block:
        return Block(self.compared, "indicators", self.feature.weight)

    def coordinate_names(self) -> dict[int, str]:
        return dict(zip(self.compared, (facet.name for facet in self.facets()), strict=True))

    @cached_property
    def _table(self) -> tuple[np.uint64, Ints]:
        """A multiplier that sends each code to a cell of its own, and the slot in each cell."""
        for multiplier in np.random.default_rng(0).integers(2**63, size=200, dtype=np.uint64):
            if len(np.unique(cells := _cells(self._codes, multiplier))) == self.n_extra:
                break
        table = np.full(2**_CELL_BITS, self.n_extra)
        table[cells] = np.arange(self.n_extra)
        return multiplier, table

    def _slots(self, codes: Floats) -> Ints:
        """Each code's place among the values, or one past them."""
        codes, (multiplier, table) = np.fmax(codes, _MISSING, dtype=np.float64), self._table
        slots = table.take(_cells(codes, multiplier))
        slots[np.append(self._codes, 0).take(slots) != codes] = self.n_extra
        return slots

    def encode(self, rows: Floats, points: Floats) -> None:
        points[:, self.places[0]] = 0
        coordinates = np.take(self.compared, self._slots(rows[:, self.places[0]]))
        coordinates += np.arange(0, points.size, points.shape[1])
        points.reshape(-1)[coordinates] = 1

    def evidence(self, features: Features) -> Evidence:
        return Evidence(self._codes, features.n @ features.mean[:, self.extra])

    def fitted(self, arrival: Arrival) -> State:
        most = min(_MOST_VALUES, arrival.room)
        if self.n_extra >= most:
            return self.state
        codes, weights = arrival.evidence()
        is_new = self._slots(codes) == self.n_extra
        if not is_new.any():
            return self.state
        new, groups = np.unique(np.fmax(codes[is_new], _MISSING), return_inverse=True)
        counts = np.bincount(groups, weights[is_new])
        known, values = list(self.state.get("codes", ())), self.values
        common = max(_COMMON * weights.sum(), _FEW_ROWS)
        for place in np.argsort(-counts, kind="stable").tolist():
            if len(known) >= (most if counts[place] >= common else min(_FREE_VALUES, most)):
                break
            if (code := float(new[place])) == _MISSING or code in arrival.words:
                known.append(int(code))
                # PostgreSQL cannot show a NUL character.
                text = arrival.words.get(code)
                values.append(text and text.replace("\0", "\ufffd"))
        return {"codes": known, "values": values} if known else self.state

    def recode(self, earlier: Self, source: Features, target: Features, order: list[int]) -> bool:
        """Rows that were counted as rare stay so."""
        homes = np.append(self._slots(earlier._codes), self.n_extra)
        shares = np.zeros((len(source), self.n_extra + 1))
        for home, coordinate in zip(homes.tolist(), earlier.compared, strict=True):
            shares[:, home] += source.mean[:, coordinate]
        target.mean[:, self.compared] = shares
        target.ssd[:, self.compared] = source.n[:, None] * (shares * (1 - shares)).clip(0)
        return self.values == earlier.values or not source.mean[:, earlier.places[0]].any()

    def facets(self) -> list[Facet]:
        return [Facet(self.names[0], "share", value) for value in [*self.values, OTHER]]

    def profile(self, features: Features) -> tuple[Floats, Floats]:
        # Subtraction leaves a trace of the rows that have gone.
        shares = features.mean[:, self.compared].clip(0, 1)
        shares = np.where(shares < 1e-12, 0, shares)
        return shares, shares * (1 - shares)

    def described(self, mean: Floats, variance: Floats) -> tuple[list[Any], list[Any]]:
        """The most common value that has a name, and its share. The alphabet settles a tie."""
        pairs = list(zip(mean.tolist(), [*self.values, OTHER], strict=True))
        pairs = pairs[:-1] if mean[:-1].any() else pairs
        share, value = min(pairs, key=lambda pair: (-round(pair[0], 12), pair[1] or ""))
        return [value], [share]


def _cells(codes: Floats, multiplier: np.uint64) -> Ints:
    cells = codes.view(np.uint64) * (multiplier | np.uint64(1))
    cells >>= np.uint64(64 - _CELL_BITS)
    return cells.view(np.int64)
