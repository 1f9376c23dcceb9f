"""Matching two trees' columns and keys for a merge, or making a new tree like another."""

import logging

from birchdb import clock
from birchdb.errors import InvalidValueError
from birchdb.handle.open_tree import Access, Writer
from birchdb.handle.tree_options import kind_of, require_agreement, settings_for
from birchdb.progress import track
from birchdb.sources.columns import listing
from birchdb.store import copying
from birchdb.store.catalog import TreeRecord
from birchdb.summaries.kinds import summary_of

_log = logging.getLogger("birchdb")


def adopt(source: TreeRecord, writer: Writer) -> bool:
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


def clone(source: Access, writer: Writer) -> None:
    record = source.record
    with track(f"Copying {record.name}"):
        summary_of(writer).copy_pages(summary_of(source))
        copying.copy_tree(source.tx, source.tree_id, writer.tx, writer.tree_id, record.shape)
    carried = ("sample", "aged_at", "run_id", "next_cluster_id")
    writer.amend(**{name: getattr(record, name) for name in carried})
    if record.shape.tracks_rows:
        writer.rows.index_by_entry()


def feature_positions(source: TreeRecord, target: TreeRecord) -> list[int]:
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


def key_positions(source: TreeRecord, target: TreeRecord) -> list[int]:
    """Without its keys, nothing would stop a keyed tree's rows from being counted again."""
    theirs, ours = _key_names(source), _key_names(target)
    if sorted(theirs) != sorted(ours):
        raise InvalidValueError(
            f"tree {source.name!r} keeps its rows by {listing(theirs) or 'no key'}, and "
            f"{target.name!r} by {listing(ours) or 'no key'}; they must have the same key, or none"
        )
    return [theirs.index(key) for key in ours]
