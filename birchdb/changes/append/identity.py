"""The counted sources whose ids a part has, though no record of theirs may be left in it.

1. An id stands for its row, so one that comes again puts the part in doubt.
2. A sensor or a customer has a row at each time, so its id stands for one only with the time.
3. A running number is a position. Only what else agrees at that position says anything.
4. Once the user, or two counted sources, have shown that the ids come again, they say nothing.

A row's handle is the hash by which the index finds it: that of its id, of its id and times, or of
a running number and all the other columns. A tree's choice moves one way only, since each
move indexes all its records again.
"""

import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from birchdb.arrays import Flags
from birchdb.changes.append import evidence
from birchdb.changes.append.index import distinct, do_repeat
from birchdb.changes.append.ledger import RECURRING, Ledger
from birchdb.changes.append.parts import Part
from birchdb.changes.append.prints import (
    DATED,
    IDENTIFIER,
    OTHERS,
    VALUES,
    Prints,
    are_ids,
    handles,
    records,
)
from birchdb.changes.append.traits import (
    differing,
    has_equal_column,
    is_in_step,
    shares_few_numbers,
)
from birchdb.changes.digests import Hashes, are_among
from birchdb.store.records import Counted

_DATED_FOR_GOOD = DATED + 1  # The id alone was tried, and came again.
_SUCCESSION = [None, OTHERS, DATED, IDENTIFIER, _DATED_FOR_GOOD]
# So that a night's cost does not grow with the nights:
_NEWEST = 50  # the sources against which a running number is tried,
_LIKELIEST = 8  # and those that are read for the handles that they share.
_UNLIKELY = 0.01
_FEWEST = 5  # Fewer rows are too often in the same order.


class Doubt(NamedTuple):
    """A counted source whose ids the part has."""

    source: Counted
    is_about_most: bool  # Of the rows of the shorter side.


def usual_identifier(ledger: Ledger) -> str | None:
    """In a short file, any column may happen not to repeat."""
    newest = ledger.sources("tag", [ledger.head.next_tag - 1])
    return next(((each.traits or {}).get("identifier") for each in newest), None)


def do_ids_recur(ledger: Ledger, part: Part) -> bool:
    return ledger.head.handles.get(part.printer.signature) == RECURRING


def let_ids_recur(ledger: Ledger, part: Part) -> None:
    ledger.index_handles(part.printer.signature, RECURRING)


def is_numbered(source: Counted) -> bool:
    return (source.traits or {}).get("ranks") is not None


def are_both_numbered(part: Part, source: Counted) -> bool:
    return part.printer.counts_from_one and is_numbered(source)


def with_same_ids(
    ledger: Ledger, part: Part, continued: Counted | None, is_new: Flags, but: Container[int]
) -> list[Doubt]:
    """`is_new` has a flag for each of the part's last rows."""
    printer = part.printer
    column = ledger.head.handles.get(printer.signature)
    if not printer.identifier or column == RECURRING:
        return []
    if continued:  # A tail is too short to say what its ids are.
        if column is None or (is_numbered(continued) and not printer.has_lasting_ids):
            return []
    elif not printer.is_numbered:
        wider = max(column, printer.handle_column, key=_SUCCESSION.index)
        if wider != column:
            ledger.index_handles(printer.signature, column := wider or OTHERS)
    if ledger.is_empty:
        return []
    # Ids that have gone on from one file to the next are no positions, even the first ones.
    have_gone_on = column is not None and (column != OTHERS or printer.width == 2)
    are_positions = printer.counts_from_one and not have_gone_on
    found = _alike_by_number(ledger, part, but) if are_positions else []
    do_recur = len(found) > 1
    if column is not None and not (found or (are_positions and printer.is_numbered)):
        prints = part.prints(part.n_rows - len(is_new), part.n_rows)[is_new]
        known = list(_known(ledger, part, prints, column, are_positions, but))
        found, every = [each for each, _ in known], [both for _, both in known]
        do_recur = len(found) > 1 and do_repeat(np.concatenate(every))
        if found and column == IDENTIFIER and printer.has_readings:  # As older trees have it.
            do_recur = do_recur or not any(each.is_about_most for each in found)
        if found and not _single_out(part.prints(part.first_row, part.n_rows), column):
            return []
        if found and continued:
            own = ledger.held(continued).prints, prints
            ids = np.concatenate([handles(each, column) for each in own])
            if not are_ids(ids, np.concatenate(list(map(records, own)))):
                return []
    if do_recur and column == IDENTIFIER and printer.days:
        ledger.index_handles(printer.signature, _DATED_FOR_GOOD)
        return with_same_ids(ledger, part, continued, is_new, but)
    if do_recur:
        let_ids_recur(ledger, part)
    return [] if do_recur else found


def other_stamps(part: Part, source: Counted, theirs: Prints, ours: Prints) -> set[str]:
    """The columns that say something else of all the part's rows than of the source's."""
    if source.traits is None:  # It is from before they were kept.
        is_alike = np.isin(ours[:, OTHERS], theirs[:, OTHERS]).any()
        return set() if is_alike else set(part.printer.stamps)
    have_same_start = ours[0, VALUES] == theirs[0, VALUES]
    found = differing(part.printer.traits, source.traits, have_same_start=have_same_start)
    # The date of a copy is the rows' day only once they have been compared without it.
    compared = part.printer.exports.keys() & source.traits.get("exports", {})
    return found - (part.printer.dates_of_copy - compared)


def start_again(ledger: Ledger, part: Part, source: Counted, theirs: Prints, ours: Prints) -> bool:
    """Whether an overwritten file's ids are such as come again, and none has its old time."""
    printer, ranks = part.printer, (source.traits or {}).get("ranks") or {}
    is_dated = are_both_numbered(part, source) and printer.days and not printer.is_revised
    if not (
        printer.has_readings
        or (printer.identifier and do_ids_recur(ledger, part))
        or (is_dated and not is_in_step(printer.ranks or {}, ranks))
    ):
        return False
    columns = (OTHERS, DATED) if printer.days else ()
    return not any(are_among(handles(ours, c), handles(theirs, c)).any() for c in columns)


def are_equal_by_chance(
    part: Part, source: Counted, theirs: Prints, ours: Prints, count: int, *, do_recur: bool
) -> bool:
    """Whether so many equal records are a coincidence, where the ids come again anyway.

    A timetable brings equal values every day, and as often a few rows apart as at the same number.
    """
    printer = part.printer
    if not (count and printer.identifier):
        return False
    if are_positions := printer.is_numbered and is_numbered(source):
        most = min(len(ours), source.n_kept)
    elif do_recur:
        most = int(are_among(printer.ids_in(ours), printer.ids_in(theirs)).sum())
    else:
        return False
    chance = printer.chance_of_values(ours)
    return 2 * count < most and (
        count < 100 * chance * printer.chance_of_rest * most
        or (are_positions and count <= evidence.equal_nearby(theirs[:, VALUES], ours[:, VALUES]))
    )


def do_numbers_restart(part: Part, source: Counted, theirs: Prints, ours: Prints) -> bool:
    """Rather than go on from the source's."""
    if not are_both_numbered(part, source):
        return False
    ids = map(part.printer.ids_in, (ours, theirs))
    return bool(2 * are_among(*ids).sum() >= min(len(ours), len(theirs)))


def _alike_by_number(ledger: Ledger, part: Part, but: Container[int]) -> list[Doubt]:
    printer = part.printer
    sources = _held(ledger, ledger.newest_or_alike(_NEWEST, printer.traits), but)
    is_old = [(each.traits, each.signature) for each in sources] == [(None, printer.signature)]
    if is_old and printer.is_numbered:
        return [Doubt(sources[0], True)]  # It is from before ranks were kept.
    found, ours = [], printer.ranks or {}
    for source in sources:
        ranks, cells = ((source.traits or {}).get(name) or {} for name in ("ranks", "cells"))
        if shares_few_numbers(ours, ranks):  # Then the numbers go on, and do not start again.
            found.append(Doubt(source, False))
        elif (printer.is_numbered and is_in_step(ours, ranks)) or (
            (printer.is_numbered or not printer.days) and has_equal_column(*printer.cells, cells)
        ):
            found.append(Doubt(source, True))
    return found


def _known(
    ledger: Ledger,
    part: Part,
    prints: Prints,
    column: int,
    are_positions: bool,
    but: Container[int],
) -> Iterator[tuple[Doubt, Hashes]]:
    """Each source with the handles that it shares."""
    printer = part.printer
    prints = prints[printer.ids_in(prints) != 0]  # A missing id is none.
    forms = {column: handles(prints, column)}
    if column >= DATED and prints.shape[1] > DATED:  # Older sources lack that hash.
        forms[OTHERS] = prints[:, OTHERS]
    is_id_alone = column == IDENTIFIER or printer.width == 2
    if is_id_alone and ledger.head.signatures != [printer.signature]:
        ids = printer.ids_in(prints)
        forms = {IDENTIFIER: ids, OTHERS: printer.as_only_column(ids)}
    n_read = 0
    for tag in ledger.holders(map(ledger.likely, forms.values())):
        for source in _held(ledger, [tag], but):
            held = ledger.held(source)
            held = held.only(held.numbers > 0)
            shared = [(are_among(forms[c], handles(held.prints, c)), c) for c in forms]
            flags, form = max(shared, key=lambda each: int(each[0].sum()))
            if not (count := int(flags.sum())):
                continue  # The index keeps only a part of each hash.
            sizes = len(prints), len(held.numbers)
            needed = _needed(ledger, part, source, *sizes) if are_positions else 1
            if count >= needed and _single_out(held.prints, form):
                yield (
                    Doubt(source, 2 * count > min(sizes)),
                    distinct(handles(prints, column)[flags]),
                )
            if (n_read := n_read + 1) == _LIKELIEST:
                return


def _single_out(prints: Prints, column: int) -> bool:
    return are_ids(handles(prints, column), records(prints))


def _needed(ledger: Ledger, part: Part, source: Counted, ours: int, theirs: int) -> float:
    """How many rows must have equal other columns at the same number, to be beyond chance."""
    most = min(ours, theirs)
    chance = max(part.printer.chance_of_rest, (source.traits or {}).get("chance_of_rest", 0))
    # What is drawn twice by chance would as soon be so within one side.
    across = 2 * ours * theirs / (ours + theirs) ** 2
    needed = math.log(_UNLIKELY / ledger.head.next_tag, across) + 10 * most * chance
    return float(min(needed, max(most, _FEWEST)))


def _held(ledger: Ledger, tags: Sequence[int], but: Container[int]) -> list[Counted]:
    sources = ledger.sources("tag", tags)
    return [each for each in sources if each.n_kept > each.n_forgotten and each.number not in but]
