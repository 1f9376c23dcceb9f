"""Adding trees to another by CF addition, or moving one whole into a new tree."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from birchdb import clock
from birchdb.cf.features import Features
from birchdb.changes.keyed.edits import upsert_rows
from birchdb.changes.provenance import Provenance
from birchdb.encoding.encoder import Encoder
from birchdb.errors import ConflictError, CorruptionError, InvalidValueError
from birchdb.handle.job import Job
from birchdb.handle.open_tree import Access, OpenTree, Writer, half_lives_due
from birchdb.handle.tree_options import kind_of, require_agreement, settings_for
from birchdb.progress import track
from birchdb.results import Merged
from birchdb.sources.columns import listing
from birchdb.sources.interface import Batch
from birchdb.store import catalog, copying, marks
from birchdb.store.catalog import TreeRecord
from birchdb.store.db.connection import Store
from birchdb.store.marks import KEYED_ROWS
from birchdb.store.pages import page_reads
from birchdb.store.samples import read_sample
from birchdb.verbs.check import summary_faults

_ROUNDING = 1e-12
_log = logging.getLogger("birchdb")


def merge_trees(tree: OpenTree, job: Job, others: Sequence[OpenTree]) -> Merged:
    """In one transaction, so that a refusal of any leaves the tree as it was."""
    for other in others:
        if other.refresh().layout is None:
            raise InvalidValueError(f"tree {other.record.name!r} has no rows to merge")
        if other.record.uid == tree.record.uid:
            raise InvalidValueError(
                f"tree {tree.record.name!r} cannot be merged with itself, or with a backup of it"
            )
    report = Merged()
    with tree.writing() as writer:
        for other in others:
            with _snapshot(other, tree.store, writer) as source:
                receipt = _receipt(source)
                if _is_unchanged(writer.record.merged.get(source.record.uid), receipt):
                    report.already_merged.append(source.record.name)
                    continue
                provenance = Provenance(source, other.store.address, writer, tree.store.address)
                added, counts = _merge(source, writer, provenance, is_alone=len(others) == 1)
                receipts = {**source.record.merged, **writer.record.merged}
                writer.amend(merged={**receipts, source.record.uid: receipt})
                job.count(writer, **counts)
                report.added += added
                report.merged.append(source.record.name)
    return report


@contextmanager
def _snapshot(other: OpenTree, home: Store, writer: Writer) -> Iterator[Access]:
    if home.is_one_file_with(other.store):
        yield Access(writer.tx, catalog.current(writer.tx, other.record))
    else:
        with other.reading() as access:
            yield access


def _receipt(source: Access) -> dict[str, Any]:
    """What tells whether a tree's rows have changed. Its version would change with upkeep too."""
    record, n = source.record, source.size().n
    receipt = {"name": record.name, "n": n, "is_aged": record.aged_at is not None}
    receipt |= {"stamp": marks.find_mark(source.tx, source.tree_id, KEYED_ROWS).rows_done}
    if not record.shape.is_numeric:
        return receipt | {"mean": [record.sample.get("next_id", 0)], "spread": [0]}
    total = page_reads.read_total(source.tx, source.tree_id, record.shape.width)
    return receipt | {"mean": total.mean[0].tolist(), "spread": (total.variance[0] ** 0.5).tolist()}


def _is_unchanged(then: dict[str, Any] | None, now: dict[str, Any]) -> bool:
    if then is None or then["stamp"] != now["stamp"]:
        return False
    if now["is_aged"] and not now["n"]:
        return True
    lightest = 0 if now["is_aged"] else then["n"] * (1 - _ROUNDING)
    blur = _ROUNDING * (np.abs(then["mean"]) + then["spread"])
    is_in_place = (np.abs(np.subtract(now["mean"], then["mean"])) <= blur).all()
    return bool(is_in_place and lightest <= now["n"] <= then["n"] * (1 + _ROUNDING))


def _merge(
    source: Access, writer: Writer, provenance: Provenance, *, is_alone: bool
) -> tuple[float, dict[str, int]]:
    """Returns the weight added, and the counts for the job's row."""
    record, n = source.record, source.size().n
    if faults := summary_faults(source):
        raise CorruptionError(
            f"tree {record.name!r} is damaged: {faults[0]}; run `birchdb check --repair` on it"
        )
    if writer.record.layout is None:
        is_alike = _adopt(record, writer)
        if is_alone:
            writer.amend(source=provenance.stored_source())
        if is_alone and is_alike:
            _clone(source, writer)
            provenance.readdress_marks()
            return n, {"added": round(n)}
    positions = _positions(record, writer.record)
    _require_same_keys(record, writer.record)
    if record.shape.tracks_rows:
        before, counts = writer.size().n, _add_rows(source, writer, positions)
        return writer.size().n - before, counts
    _require_strangers(record, writer.record)
    provenance.require_no_shared_source()
    provenance.carry_marks(positions)
    if record.shape.is_numeric:
        n = _add_entries(source, writer, positions)
    else:
        _, values, weights = read_sample(source.tx, source.tree_id, len(positions))
        with writer.summary() as sample:
            sample.absorb(values[:, positions], weights, record.sample)
    return n, {"added": round(n)}


def _adopt(source: TreeRecord, writer: Writer) -> bool:
    """Give a new tree the source's columns. Tells whether it has the source's settings too."""
    layout, settings, options = source.shape, source.settings, source.options
    assert settings
    own = writer.record.options
    try:
        require_agreement(source, own)
    except InvalidValueError:
        options = {name: options[name] for name in ("categorical", "baskets") if name in options}
        options |= own
        if kind_of(options) != layout.kind:
            raise
        settings = settings_for(options, layout.width, settings.scale)
        _log.info(f"tree {writer.record.name!r} keeps its own options, so it takes no history")
    writer.adopt(layout, settings, options)
    policy = {**source.policy, **writer.record.policy}
    aged_at = None if source.aged_at is None else clock.now().timestamp()
    writer.amend(policy=policy, aged_at=aged_at)
    return settings == source.settings


def _clone(source: Access, writer: Writer) -> None:
    record = source.record
    with track(f"Copying {record.name}"):
        copying.copy_tree(source.tx, source.tree_id, writer.tx, writer.tree_id, record.shape)
    carried = ("sample", "aged_at", "run_id", "next_cluster_id")
    writer.amend(**{name: getattr(record, name) for name in carried})
    if record.shape.tracks_rows:
        writer.rows.index_by_entry()


def _positions(source: TreeRecord, target: TreeRecord) -> list[int]:
    """Where each of the target's features is among the source's."""
    theirs, ours = source.shape, target.shape
    if theirs.kind == ours.kind and theirs.width == ours.width:
        if not (theirs.is_named and ours.is_named) or ours.kind == "baskets":
            return list(range(ours.width))
        for spell in (str, str.casefold):
            places = {spell(name): place for place, name in enumerate(theirs.feature_names)}
            wanted = [spell(name) for name in ours.feature_names]
            if set(wanted) == places.keys() and len(places) == ours.width:
                return [places[name] for name in wanted]
    raise InvalidValueError(
        f"tree {source.name!r} has the {theirs.kind} columns {listing(theirs.feature_names)}, and "
        f"{target.name!r} the {ours.kind} columns {listing(ours.feature_names)}; "
        "they must be the same"
    )


def _key_names(record: TreeRecord) -> list[str]:
    return [key.name.casefold() for key in record.shape.keys if record.shape.tracks_rows]


def _require_same_keys(source: TreeRecord, target: TreeRecord) -> None:
    """Without its keys, nothing would stop a keyed tree's rows from being counted again."""
    theirs, ours = _key_names(source), _key_names(target)
    if sorted(theirs) != sorted(ours):
        raise InvalidValueError(
            f"tree {source.name!r} keeps its rows by {listing(theirs) or 'no key'}, and "
            f"{target.name!r} by {listing(ours) or 'no key'}; they must have the same key, or none"
        )


def _require_strangers(source: TreeRecord, target: TreeRecord) -> None:
    if source.uid in target.merged:
        raise ConflictError(
            f"tree {source.name!r} has changed since it was merged into {target.name!r}, and what "
            "is new in it cannot be told apart; merge all the parts into a new tree"
        )
    for uid in source.merged.keys() & {target.uid, *target.merged}:
        raise ConflictError(
            f"trees {source.name!r} and {target.name!r} both hold the rows of tree "
            f"{source.merged[uid]['name']!r}, which would count twice"
        )


def _add_rows(source: Access, writer: Writer, positions: list[int]) -> dict[str, int]:
    """Keyed trees merge row by row, so a key that is in both counts once."""
    name, theirs = source.record.name, _key_names(source.record)
    order = [theirs.index(key) for key in _key_names(writer.record)]
    rules = Encoder(writer.record.shape, f"tree {name!r}")
    count = source.rows.count()
    writer.rows.expect(count)

    def batches() -> Generator[Batch, None, None]:
        with track(f"Merging {name}", count) as advance:
            for rows in source.rows.stamped_after(0):
                keys = rules.typed_keys([rows.keys[place] for place in order], 0)
                yield Batch(np.ascontiguousarray(rows.values[:, positions]), keys, rows.weights)
                advance(len(rows.values))

    with closing(batches()) as incoming:
        counts = upsert_rows(writer, incoming)
    writer.rows.index_by_entry()
    if counts["updated"]:
        _log.warning(f"{counts['updated']:,} keys were in both trees, and took {name!r}'s values")
    return counts


def _add_entries(source: Access, writer: Writer, positions: list[int]) -> float:
    record, size = source.record, source.size()
    decay = float(0.5 ** max(half_lives_due(record, clock.now().timestamp()), 0))
    with writer.summary() as engine, track(f"Merging {record.name}", size.n_entries) as advance:
        for _, chunk in page_reads.leaf_chunks(source.tx, source.tree_id, len(positions)):
            mean, ssd = (
                np.ascontiguousarray(part[:, positions]) for part in (chunk.mean, chunk.ssd)
            )
            aged = Features(chunk.n * decay, mean, ssd * decay)
            engine.insert_features(aged[aged.n > 0])
            advance(len(chunk))
    return size.n * decay
