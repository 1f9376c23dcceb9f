"""Entering a part in the ledger, a commit's worth of rows at a time."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from birchdb.arrays import Flags, Ints
from birchdb.changes.append.ledger import Held
from birchdb.changes.append.matching import Match, Shared
from birchdb.changes.append.parts import LocalPart, Part
from birchdb.changes.append.prints import VALUES, in_order
from birchdb.changes.append.traits import were_skipped
from birchdb.changes.summing import take_out_numbered
from birchdb.errors import SourceError
from birchdb.handle.open_tree import Writer
from birchdb.sources.interface import Batch
from birchdb.store.records import Counted, Place
from birchdb.store.source_tables import table_name


class Step(NamedTuple):
    """Rows that are entered in the ledger, and must be added to the tree in the same commit."""

    source: Counted
    start: int
    stop: int
    is_new: Flags | None = None  # For the first of them; the others are all new.
    half_row: dict[str, Any] | None = None  # To take out first.


def count(match: Match, size: int, *, has_keys: bool) -> Iterator[Step]:
    """All that the part shares is settled in the first step, so the others only append."""
    ledger, part, start = match.ledger, match.part, match.known
    signs = np.zeros(max((each.ours.max() + 1 for each in match.shared), default=0), np.int64)
    for each in match.shared:
        signs[each.ours] = np.sign(each.held.numbers[each.theirs])
        signs[_filled_in(match, each)] = 0
    if match.as_new:
        signs = signs.clip(0)  # What was forgotten is counted again.
    name = _hand_over(match, has_keys)
    source = _continued(match, match.continued) if match.continued else part.begin_in(ledger, None)
    if source.name is None:
        source = ledger.save(replace(source, name=name or ledger.free_name(name_of(part))))
    if match.continued and source.traits is not None and part.n_rows > source.n_rows:
        source = replace(source, traits=part.printer.grown(source.traits, bool(part.first_row)))
    half_row = source.open_end if match.has_half_row else None
    if half_row:
        held = ledger.held(source)
        half_row = half_row if held.numbers[-1] > 0 else None
        source = replace(ledger.rewrite(source, held.only(slice(-1))), n_rows=start)

    def rows(first: int, stop: int) -> Held:
        numbers = np.arange(first + 1, stop + 1)
        numbers[np.flatnonzero(signs[first - match.known : stop - match.known] < 0)] *= -1
        return Held(part.prints(first, stop), numbers)

    is_new = signs == 0
    while True:
        stop = min(max(start + size, start + len(is_new)), part.n_rows)
        if stop >= source.n_rows:
            source = replace(source, open_end=part.open_end if stop == part.n_rows else None)
            source = ledger.extend(source, rows, stop, int((signs < 0).sum()) * bool(len(is_new)))
        if part.place:
            place = part.place if stop == part.n_rows else Place(part.place.path)
            ledger.note(replace(place, number=source.number))
        yield Step(source, start, stop, is_new, half_row)
        if stop == part.n_rows:
            return
        start, is_new, half_row = stop, is_new[:0], None


def _filled_in(match: Match, shared: Shared) -> Ints:
    """The changed rows that were skipped for a missing value, and so are yet to count."""
    source, held, theirs, ours = shared
    old = held.prints[theirs, VALUES]
    are_due = were_skipped(source.traits, old) & (held.numbers[theirs] > 0)
    if are_due.any():
        are_due &= old != match.part.prints(match.known, match.part.n_rows)[ours, VALUES]
    return ours[are_due]


def name_of(part: Part) -> str:
    if part.place:
        return part.name
    digest = in_order(part.prints(0, min(part.n_rows, 100_000)))
    return f"{part.name.rstrip('0123456789 ')} {digest >> 16:012x}"


def _hand_over(match: Match, has_keys: bool) -> str | None:
    """A row's label goes with its record. Returns a name that the part inherits, if any."""
    ledger, old = match.ledger, None if match.continued or has_keys else _earlier_state(match)
    if old:
        ledger.save(replace(old, name=None))
    for source, held, theirs, ours in match.shared:
        if source == old:
            source = replace(source, name=None)
        is_kept = np.ones(len(held.numbers), bool)
        is_kept[theirs] = False
        end = source.open_end if is_kept[-1] else None
        ledger.rewrite(replace(source, open_end=end), held.only(is_kept))
        if not has_keys:
            drop_labels(match, source, held.numbers[theirs], ours)
    return _name_here(match, old) if old else None


def _earlier_state(match: Match) -> Counted | None:
    """The source that the part has overwritten, whose other rows have no number any more."""
    part, old, shared = match.part, match.namesake, [each.source for each in match.shared]
    if not old:  # Files come and go, but a table that is gone and has left rows here was renamed.
        return next((each for each in shared if part.found.table and _has_moved(match, each)), None)
    if not (_is_named_for(old, part.name) or _has_moved(match, old)):
        return None
    places = match.ledger.places("number", [old.number])
    lives_on = any(each.path != part.path and not _is_gone(each, part) for each in places)
    return old if old in shared or not (match.as_new or lives_on) else None


def _continued(match: Match, source: Counted) -> Counted:
    """Under the part's name, if that is where it lies now."""
    if match.part.n_rows < source.n_rows or not _has_moved(match, source):
        return source
    if (old := match.namesake) and old != source and _is_named_for(old, match.part.name):
        match.ledger.save(replace(old, name=None))
    return match.ledger.save(replace(source, name=_name_here(match, source)))


def _has_moved(match: Match, source: Counted) -> bool:
    """Whether the part stands in for the file or table that the source is named for."""
    part = match.part
    if not part.place or _is_named_for(source, part.name):
        return False
    for place in match.ledger.places("number", [source.number]):
        if _is_named_for(source, place.path) and _is_table(place) == bool(part.found.table):
            # A table is often renamed to make room for another, so the name's use proves nothing.
            return (_is_table(place) and source == match.continued) or _is_gone(place, part)
    return False


def _name_here(match: Match, source: Counted) -> str | None:
    """Its labels follow in the same commit."""
    if _is_named_for(source, match.part.name):
        return source.name
    name = match.ledger.free_name(match.part.name)
    match.ledger.also(lambda writer: writer.labels.rename(str(source.name), name))
    return name


def _is_named_for(source: Counted, path: str) -> bool:
    return source.name == path or (source.name or "").startswith(f"{path} (")


def _is_table(place: Place) -> bool:
    return not os.path.isabs(place.path)


def _is_gone(place: Place, part: Part) -> bool:
    """Only the database that the part lies in is asked."""
    if not _is_table(place):
        return not os.path.exists(place.path)
    store, there, here = part.found.store, place.address or {}, part.found.address or {}
    if not (store and "table" in there and there.get("source_db") == here.get("source_db")):
        return False
    with suppress(SourceError), store.read() as tx:
        return not table_name(tx, there["table"], store.address)
    return True


def drop_labels(
    match: Match, source: Counted, numbers: Ints, ours: Ints, *, leave_tree: bool = False
) -> None:
    """Of the source's rows with these numbers, which are the part's `ours`."""
    name, part, start = source.name or "", match.part, match.known
    numbers = np.abs(numbers).astype(np.int64)

    def batches(part: LocalPart) -> Iterator[tuple[Ints, Batch]]:
        wanted, left = np.zeros(part.n_rows - start, bool), numbers[np.argsort(ours)]
        wanted[ours] = True
        for batch in part.batches(start, part.n_rows, wanted):
            yield left[: len(batch)], batch
            left = left[len(batch) :]

    def drop(writer: Writer) -> None:
        # Nothing is left to add up of a source that loses every row.
        is_all = len(numbers) >= source.n_kept
        if isinstance(part, LocalPart) and not (is_all or writer.record.shape.keys):
            take_out_numbered(writer, name, partial(batches, part), leave_tree=leave_tree)
        writer.labels.delete_rows(name, np.sort(numbers))

    if name:
        match.ledger.also(drop)
