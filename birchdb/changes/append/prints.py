"""A row without a key is its whole record, and these hashes stand for it.

They are stored, so they never change. Neither the order of the columns nor the format matters.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import xxhash

from birchdb.changes.append.evidence import chance_of_rows
from birchdb.changes.digests import Hashes, hashes_of, mixed
from birchdb.sources.columns import is_identifier_name
from birchdb.sources.interface import Batch, Selection, Source
from birchdb.store.layout import Layout

# A print is a row of three hashes: of the features, of the other columns, and of the identifier.
# The last two are 0 where there is no such column.
VALUES, OTHERS, IDENTIFIER = range(3)
Prints = Hashes

# Exports number their rows anew each time, so these columns say nothing about a row.
_ROW_COUNTER = re.compile(r"|#|index|level_0|row[ _.]?(num(ber)?|names?)?|unnamed: 0|__index.*")
_VALUES_AT_ONCE = 2**15  # They stay in the processor's cache between the steps.
_EXACT_FROM = 2.0**20


def records(prints: Prints) -> Hashes:
    return np.asarray(prints[:, VALUES] + prints[:, OTHERS])


@dataclass
class Printer:
    """Takes the prints of one source's batches. The first batch settles the last three fields."""

    selection: Selection
    signature: str  # Records can be compared only where this agrees.
    _features: list[str]
    identifier: str | None = None
    has_stamp: bool = False  # A column with one value, which may say what day all the rows are of.
    chances: tuple[float, float] | None = None  # That two rows' records, or values, are equal.

    @classmethod
    def of(cls, layout: Layout, source: Source, selection: Selection) -> Self:
        names = Counter(source.names)
        others = tuple(
            name
            for name, count in names.items()
            if count == 1 and name not in selection.features + selection.categories
            if not _ROW_COUNTER.fullmatch(_folded(name))
        )
        signature = xxhash.xxh3_64_hexdigest(repr(sorted(map(_folded, others))).encode())
        return cls(replace(selection, others=others), signature, layout.feature_names)

    def chance(self, is_whole: bool) -> float:
        return (self.chances or (0, 0))[not is_whole]

    def __call__(self, batch: Batch) -> Prints:
        prints, names = np.zeros((len(batch), 3), np.uint64), self.selection.others
        if self.chances is None:
            self.chances = chance_of_rows(batch)
            self.identifier = self._find_identifier(batch)
            if batch.others is not None:
                some = batch.others[:10_000]
                self.has_stamp = bool(((some == some[:1]) & (some != 0)).all(axis=0).any())
        prints[:, VALUES] = _of_values(batch.values, self._features)
        if batch.others is not None and names:
            prints[:, OTHERS] = mixed(np.einsum("ij,j", batch.others, _factors(names)))
            if self.identifier and len(names) > 1:
                prints[:, IDENTIFIER] = batch.others[:, names.index(self.identifier)]
        return prints

    def _find_identifier(self, batch: Batch) -> str | None:
        for position, name in enumerate(self.selection.others):
            if batch.others is not None and (
                name in self.selection.keys or is_identifier_name(name)
            ):
                some = batch.others[:10_000, position]
                if len(np.unique(some)) == len(some):
                    return name
        return None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _factors(names: Iterable[str]) -> Hashes:
    hashes = (xxhash.xxh3_64_intdigest(_folded(name).encode(errors="replace")) for name in names)
    return np.fromiter(hashes, np.uint64) | np.uint64(1)


def _of_values(values: Any, names: list[str]) -> Hashes:
    factors = _factors(names)
    if values.dtype == object:
        return hashes_of([values[:, np.argsort(factors)]])
    words, step = np.empty(len(values), np.uint64), max(_VALUES_AT_ONCE // len(names), 1)
    for start in range(0, len(values), step):
        rows = values[start : start + step] + np.float64(0)  # Makes -0 into 0.
        np.einsum("ij,j", _rounded_bits(rows), factors, out=words[start : start + step])
    return mixed(words)


def _rounded_bits(rows: Any) -> Hashes:
    """To float32's digits, which last through any format. Large numbers may be times or ids."""
    exact = None
    if not max(-rows.min(), rows.max()) < _EXACT_FROM:
        is_exact = ~(np.abs(rows) < _EXACT_FROM)
        exact = mixed(np.nan_to_num(rows[is_exact], nan=np.inf).view(np.uint64))
    bits = rows.view(np.uint64)
    bits += 2**28
    bits >>= 29
    bits ^= bits >> 17  # Round numbers differ only in their top bits, which a product loses.
    if exact is not None:
        bits[is_exact] = exact
    return np.asarray(bits)


def tally(prints: Prints, earlier: int = 0) -> int:
    """A digest of the values in any order, which later rows add to. It fits a bigint."""
    return (earlier + int(prints[:, VALUES].sum())) % 2**63


def in_order(prints: Prints, position: int = 0) -> int:
    places = mixed(np.arange(position, position + len(prints), dtype=np.uint64))
    return int(mixed(prints[:, VALUES] ^ places).sum())
