"""Verifying a tree: its pages, and that its rows, run and labels agree with them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

import numpy as np

from birchdb.arrays import Flags, Ints
from birchdb.cf.features import Features
from birchdb.errors import BirchDBError, CorruptionError
from birchdb.handle.job import Job
from birchdb.handle.open_tree import Access, OpenTree, tree_names
from birchdb.store import audit
from birchdb.store.db.connection import Store
from birchdb.store.pages import page_reads
from birchdb.store.pages.check import check_pages
from birchdb.store.samples import sample_faults
from birchdb.store.schema import tables

_MOST_OF_A_KIND = 20
_TOLERANCE = 1e-6
_LAST_DIGITS = 1e-11
_VALUES_IN_MEMORY = 2**21

Part = Callable[[Access], list[str]]
Result = TypeVar("Result")


def verify(tree: OpenTree, repair: bool = False) -> list[str]:
    """Every fault. After a repair, those that remain."""
    with tree.reading() as access:
        faults = summary_faults(access) + found_by(access, label_faults, run_faults)
    if not (faults and repair):
        return faults
    from birchdb.verbs.repair import mend

    with Job(tree, "repair") as job:
        job.message = "; ".join(faults[:3])
        mend(tree)
        remaining = verify(tree)
        job.has_failed = bool(remaining)
    return remaining


def verify_all(store: Store, cache_mb: float, repair: bool) -> dict[str, list[str]]:
    outcomes = for_each_tree(store, cache_mb, lambda tree: verify(tree, repair))
    return {name: [found] if isinstance(found, str) else found for name, found in outcomes}


def for_each_tree(
    store: Store, cache_mb: float, work: Callable[[OpenTree], Result]
) -> Iterator[tuple[str, Result | str]]:
    """Each tree's name, with its result or with why the work failed."""
    for name in tree_names(store):
        try:
            outcome: Result | str = work(OpenTree.existing(store, name, cache_mb))
        except Exception as error:  # Whatever is wrong with one tree, the others are still due.
            if name not in tree_names(store):  # It was dropped in the meantime.
                continue
            outcome = str(error) if isinstance(error, BirchDBError) else repr(error)
        yield name, outcome


def found_by(access: Access, *parts: Part) -> list[str]:
    """The faults that these parts of the check find. Being unable to read is one too."""
    faults: list[str] = []
    for part in parts if access.record.layout else ():
        try:
            faults += part(access)
        except CorruptionError as error:
            faults.append(str(error))
    return faults


def summary_faults(access: Access) -> list[str]:
    return found_by(access, page_faults, _row_faults)


def page_faults(access: Access) -> list[str]:
    record = access.record
    assert record.settings
    if record.shape.is_numeric:
        return check_pages(access.tx, access.tree_id, record.settings)
    return sample_faults(access.tx, access.tree_id, record.shape, record.sample)


def _row_faults(access: Access) -> list[str]:
    if not (access.record.shape.tracks_rows and access.record.shape.is_numeric):
        return []
    faults = list(entries_unlike_their_rows(access).values())
    if (unlisted := len(faults) - _MOST_OF_A_KIND) > 0:
        faults[_MOST_OF_A_KIND:] = [f"and {unlisted:,} more entries differ from their rows"]
    return faults


def entries_unlike_their_rows(access: Access) -> dict[int, str]:
    """A keyed tree's entries that are not the sum of their stored rows, and how they differ."""
    layout, faults = access.record.shape, {}
    for entry_id, held, stored in audit.miscounted_entries(access.tx, access.tree_id):
        faults[entry_id] = (
            f"entry {entry_id} counts {held:g} rows, and {stored:g} are stored for it"
        )
    with suppress(CorruptionError), np.errstate(all="ignore"):  # The pages' check names those.
        chunks = page_reads.leaf_chunks(access.tx, access.tree_id, layout.width)
        # One scan of the rows is several times quicker than finding each entry's by the index.
        if are_all := 0 < access.size().n_entries * layout.width <= _VALUES_IN_MEMORY:
            chunks = _as_one(list(chunks))
        for ids, entries in chunks:
            sums = access.rows.sums(ids, are_all=are_all)
            for entry_id in ids[~_are_close(entries, sums)].tolist():
                faults.setdefault(entry_id, f"entry {entry_id} is not the sum of its stored rows")
    return faults


def _as_one(chunks: list[tuple[Ints, Features]]) -> Iterator[tuple[Ints, Features]]:
    if chunks:
        ids, entries = zip(*chunks, strict=True)
        yield np.concatenate(ids), Features.concatenate(entries)


def _are_close(entries: Features, sums: Features) -> Flags:
    spread = np.sqrt(sums.variance)
    blur = _LAST_DIGITS * np.abs(sums.mean) + _TOLERANCE * spread
    is_close = np.abs(entries.mean - sums.mean) <= blur
    is_close &= np.abs(np.sqrt(entries.variance) - spread) <= blur
    return np.asarray(is_close.all(axis=1) & np.isclose(entries.n, sums.n, _TOLERANCE, 0))


def label_faults(access: Access) -> list[str]:
    is_sound = access.labels.stored_counts() == access.labels.totals()
    return [] if is_sound else ["the labels differ from their recorded counts"]


def run_faults(access: Access) -> list[str]:
    if access.record.run_id is None:
        return []
    run = access.published_run()
    ids = {row["cluster_id"] for row in access.runs.rows(tables.clusters, run.run_id)}
    cluster_ids, vectors = access.runs.columns(
        tables.prototypes, run.run_id, ["cluster_id", "vector"]
    )
    faults = []
    if len(ids) != run.k or ids != set(cluster_ids):
        faults.append(f"run {run.run_id}'s clusters and model do not agree")
    if not access.record.shape.is_numeric:
        from birchdb.runs.models import load_model

        load_model(access, run)
    elif set(map(len, vectors)) - {8 * len(run.origin)}:
        faults.append(f"run {run.run_id}'s model has a vector without {len(run.origin)} values")
    return faults
