"""Adding one tree to another by CF addition, or moving it whole into a new one."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from birchdb import clock
from birchdb.cf.features import Features
from birchdb.errors import ConflictError, InvalidValueError, SourceError
from birchdb.jobs.inputs import table_label
from birchdb.jobs.job import Job
from birchdb.jobs.open_tree import Access, OpenTree, Writer, half_lives_due
from birchdb.jobs.reading import RowRules
from birchdb.jobs.sync import upsert_rows
from birchdb.jobs.tree_options import require_agreement
from birchdb.sources.columns import listing
from birchdb.sources.interface import Batch
from birchdb.store import catalog, copying, marks, page_reads
from birchdb.store.catalog import TreeRecord
from birchdb.store.connection import Store
from birchdb.store.marks import KEYED_ROWS
from birchdb.store.source_tables import table_name


def merge_tree(tree: OpenTree, job: Job, other: OpenTree) -> float | None:
    """Returns the weight added, or None if it had been merged already."""
    if other.refresh().layout is None:
        raise InvalidValueError(f"tree {other.record.name!r} has no rows to merge")
    if other.record.uid == tree.record.uid:
        raise InvalidValueError(f"tree {tree.record.name!r} cannot be merged into itself")
    with tree.writing() as writer, _snapshot(other, tree.store, writer) as source:
        before, size = writer.size().n, source.size()
        receipt = {"name": source.record.name, "version": size.version, "n": size.n}
        earlier = writer.record.merged.get(source.record.uid)
        if earlier and earlier["version"] == size.version:
            return None
        counts = {"added": round(size.n)}
        if writer.record.layout is None:
            _clone(source, other.store, writer, tree.store)
        elif writer.record.layout.tracks_rows:
            counts = _add_rows(source, writer)
        elif earlier and _is_same_data(earlier, source):
            return None
        else:
            _add_entries(source, writer)
        receipt["mean"] = _mean(source)
        writer.amend(
            merged={**source.record.merged, **writer.record.merged, source.record.uid: receipt}
        )
        job.count(writer, **counts)
        return writer.size().n - before


@contextmanager
def _snapshot(other: OpenTree, home: Store, writer: Writer) -> Iterator[Access]:
    if home.path and other.store.path == home.path:  # A second connection could block the commit.
        yield Access(writer.tx, catalog.current(writer.tx, other.record))
    else:
        with other.reading() as access:
            yield access


def _mean(source: Access) -> list[float]:
    layout = source.record.shape
    if not layout.is_numeric:
        return []
    return list(page_reads.read_total(source.tx, source.tree_id, layout.width).mean[0].tolist())


def _is_same_data(receipt: dict[str, Any], source: Access) -> bool:
    """Upkeep changes a tree's version, and neither its weight nor its mean."""
    then, now = [receipt["n"], *receipt["mean"]], [source.size().n, *_mean(source)]
    return bool(np.allclose(then, now, rtol=1e-12, atol=1e-13 * max(map(abs, then[1:]), default=0)))


def _clone(source: Access, origin: Store, writer: Writer, home: Store) -> None:
    record = source.record
    assert record.settings
    require_agreement(record, writer.record.options)
    writer.adopt(record.shape, record.settings, record.options)
    copying.copy_tree(source.tx, source.tree_id, writer.tx, writer.tree_id, record.shape)
    carried = ("source", "policy", "sample", "aged_at", "run_id", "next_cluster_id")
    writer.amend(**{name: getattr(record, name) for name in carried})
    if record.shape.tracks_rows:
        writer.rows.index_by_entry()
    address = record.source.get("address", {})
    if "table" in address and origin.address != home.address:
        _follow_table(writer, address, origin, home)


def _follow_table(writer: Writer, address: dict[str, Any], origin: Store, home: Store) -> None:
    """A table that lay beside the old tree is read from there, unless it has moved along."""
    moved = {"table": address["table"], "source_db": address.get("source_db", origin.address)}
    if "source_db" not in address or address["source_db"] == home.address:
        with suppress(SourceError):
            moved = {"table": table_name(writer.tx, address["table"], home.address)}
    copying.rename_source(writer.tx, writer.tree_id, table_label(address), table_label(moved))
    writer.amend(source={**writer.record.source, "address": moved, "name": table_label(moved)})


def _positions(source: TreeRecord, target: TreeRecord) -> list[int]:
    """Where each of the target's features is among the source's."""
    theirs, ours = source.shape, target.shape
    if theirs.kind == ours.kind and theirs.width == ours.width:
        if not (theirs.is_named and ours.is_named):
            return list(range(ours.width))
        for spell in (str, str.casefold):
            places = {spell(name): place for place, name in enumerate(theirs.feature_names)}
            wanted = [spell(name) for name in ours.feature_names]
            if set(wanted) == places.keys() and len(places) == ours.width:
                return [places[name] for name in wanted]
    raise InvalidValueError(
        f"tree {source.name!r} has the {theirs.kind} columns {listing(theirs.columns)}, and "
        f"{target.name!r} the {ours.kind} columns {listing(ours.columns)}; they must be the same"
    )


def _add_rows(source: Access, writer: Writer) -> dict[str, int]:
    """Keyed trees merge row by row, so a key that is in both counts once."""
    layout, positions = writer.record.shape, _positions(source.record, writer.record)
    names = [[key.name.casefold() for key in each.keys] for each in (source.record.shape, layout)]
    if not source.record.shape.tracks_rows or sorted(names[0]) != sorted(names[1]):
        raise InvalidValueError(
            f"tree {writer.record.name!r} is keyed by {listing(names[1])}, "
            f"and {source.record.name!r} does not keep its rows by that key"
        )
    rules = RowRules(layout, f"tree {source.record.name!r}")
    totals: Counter[str] = Counter()
    for rows in source.rows.stamped_after(0):
        keys = rules.typed_keys([rows.keys[names[0].index(name)] for name in names[1]], 0)
        values = np.ascontiguousarray(rows.values[:, positions])
        totals.update(upsert_rows(writer, Batch(values, keys, rows.weights)))
    return totals


def _add_entries(source: Access, writer: Writer) -> None:
    positions = _positions(source.record, writer.record)
    _require_disjoint(source, writer)
    _carry_marks(source, writer)
    if not source.record.shape.is_numeric:
        _add_sample(source, writer, positions)
        return
    decay = 0.5 ** max(half_lives_due(source.record, clock.now().timestamp()), 0)
    with writer.summary() as engine:
        for _, chunk in page_reads.leaf_chunks(source.tx, source.tree_id, len(positions)):
            mean, ssd = (
                np.ascontiguousarray(part[:, positions]) for part in (chunk.mean, chunk.ssd)
            )
            aged = Features(chunk.n * decay, mean, ssd * decay)
            engine.insert_features(aged[aged.n > 0])


def _add_sample(source: Access, writer: Writer, positions: list[int]) -> None:
    from birchdb.store.samples import read_sample

    _, values, weights = read_sample(source.tx, source.tree_id, len(positions))
    with writer.summary() as sample:
        sample.absorb(values[:, positions], weights, source.record.sample)


def _require_disjoint(source: Access, writer: Writer) -> None:
    theirs, ours = source.record, writer.record
    if theirs.uid in ours.merged:
        raise ConflictError(
            f"tree {theirs.name!r} has changed since it was merged into {ours.name!r}, and what is "
            "new in it cannot be told apart; merge all the parts into a new tree"
        )
    files = [
        {
            each.rows_digest
            for each in marks.all_contents(side.tx, side.tree_id)
            if each.is_distinctive
        }
        for side in (source, writer)
    ]
    if theirs.merged.keys() & {ours.uid, *ours.merged} or files[0] & files[1]:
        raise ConflictError(
            f"trees {theirs.name!r} and {ours.name!r} share a file or a merged tree, "
            "whose rows would count twice"
        )


def _carry_marks(source: Access, writer: Writer) -> None:
    """So that a file counted there is not counted again here."""
    taken = {mark.source for mark in marks.all_marks(writer.tx, writer.tree_id)}
    names = {}
    for mark in marks.all_marks(source.tx, source.tree_id):
        if mark.source != KEYED_ROWS and not mark.cursor:
            is_taken = mark.source in taken
            names[mark.source] = (
                f"{mark.source} ({source.record.uid[:8]})" if is_taken else mark.source
            )
            marks.save_mark(writer.tx, writer.tree_id, replace(mark, source=names[mark.source]))
    for content in marks.all_contents(source.tx, source.tree_id):
        marks.save_content(
            writer.tx, writer.tree_id, replace(content, source=names[content.source])
        )
