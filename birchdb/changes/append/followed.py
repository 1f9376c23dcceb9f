"""Refusing an export of a table that the tree follows by a cursor, which keeps no records."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from birchdb.changes.append.parts import Part
from birchdb.changes.digests import Hashes, hashes_of
from birchdb.errors import SourceError
from birchdb.handle.open_tree import OpenTree
from birchdb.sources.interface import Batch
from birchdb.store import marks

_BEYOND_CHANCE = 100


def followed_samples(tree: OpenTree) -> dict[str, Hashes]:
    """For each such table, the hashes of some of its rows' values."""
    if not tree.is_stored:
        return {}
    with tree.reading() as access:
        every = marks.all_marks(access.tx, access.tree_id)
    return {
        mark.source: np.array(mark.cursor["sample"], np.uint64)
        for mark in every
        if mark.cursor and mark.cursor.get("sample")
    }


def require_unfollowed(part: Part, samples: dict[str, Hashes]) -> None:
    for table, sample in samples.items():
        found = set().union(*part.results(partial(_found, sample), filled=False))
        by_chance = part.printer.chance(False) * part.n_rows * len(sample)
        if len(found) > min(_BEYOND_CHANCE * by_chance, by_chance + 10 * by_chance**0.5 + 1):
            raise SourceError(
                f"{part.name} has some of the same rows as {table}, which are counted by a cursor. "
                "Nothing of it was added. Read the table instead; or, if all these rows are new, "
                "pass --as-new"
            )


def _found(sample: Hashes, batches: Iterable[Batch]) -> list[set[int]]:
    hashes = (hashes_of([batch.values]) for batch in batches)
    return [{each for words in hashes for each in words[np.isin(words, sample)].tolist()}]
