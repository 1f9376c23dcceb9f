"""Which of a part's rows the tree has counted, whatever their order, name or format.

1. A part that begins as a counted source does is an edition of it, and only its tail is new.
2. Otherwise it shares the records that it has in common with a source, unless that is chance.
3. A new record that has a telling part of one that is gone is that row again, edited, unless
   its source is of another day.
4. Where the rows cannot tell, the part is refused.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from birchdb.arrays import Flags, Ints
from birchdb.changes.append import evidence, identity, orders, respelling, rounding
from birchdb.changes.append.edits import Edits, refusal
from birchdb.changes.append.evidence import NO_PAIRS, Pairs, Records, Recurrence
from birchdb.changes.append.ledger import OPENING_ROWS, Held, Ledger, landmarks
from birchdb.changes.append.overlap import Overlap
from birchdb.changes.append.parts import Part
from birchdb.changes.append.prints import (
    OTHERS,
    VALUES,
    Prints,
    records,
    tally,
    unnumbered,
    without_numbers,
)
from birchdb.changes.append.restamping import loose_stamps, with_our_stamps
from birchdb.changes.digests import Hashes, are_among
from birchdb.store.records import Counted

_ROWS_PER_LOOK_UP = 2**21
_MOST_STRANGERS = 8  # Where records are common, every source has some of them.
_NEWEST = 8  # Sources that are tried for a rounded copy, whatever the index says.


class Shared(NamedTuple):
    source: Counted
    held: Held
    theirs: Ints  # Positions in `held`,
    ours: Ints  # and among the part's rows past the known ones.


@dataclass
class Match:
    ledger: Ledger
    part: Part
    as_new: bool = False  # What cannot be told is new.
    met: Collection[int] = ()  # The sources that this job's earlier parts are.
    as_counted: bool = False  # What seems to be a counted row, changed, is that row.
    is_guess: bool = False  # It is `as_new` only so as not to refuse; no user has said so.
    continued: Counted | None = None
    known: int = 0  # How many of the part's first rows that source has.
    has_half_row: bool = False  # That source's last row has since been finished.
    shared: list[Shared] = field(default_factory=list)

    @cached_property
    def namesake(self) -> Counted | None:
        place = self.ledger.place(self.part.path)
        return self.ledger.source(place.number if place else None)

    def find_edition(self) -> None:
        if self.part.first_row:
            self.continued, self.known = self.namesake, self.part.first_row
        elif not (self.namesake and self._continues(self.namesake)):
            any(map(self._continues, self._candidates[:_MOST_STRANGERS]))

    def find_shared(self) -> None:
        if self.known == self.part.n_rows:
            return
        if self.part.printer.do_records_recur:
            self.ledger.note_recurrence(self.part.printer.signature, Recurrence.WITHIN)
        if not (self.as_new or self.continued or self.shared):
            self._find_restated()
        settled = {each.source.number for each in self.shared}
        settled |= {self.continued.number} if self.continued else set()
        strangers = 0
        for source in filter(None, [self.namesake, *self._candidates]):
            if source.number not in settled and strangers < _MOST_STRANGERS:
                settled.add(source.number)
                strangers += self._compare(source)

    def check_ids(self) -> None:
        """Once the shared rows are found. To pass `as_new` is to say that these ids come again."""
        ledger, part, printer = self.ledger, self.part, self.part.printer
        if not (printer.identifier and self._is_new.any()):
            return
        but = {each.source.number for each in self.shared} | {*self._siblings}
        but |= {self.continued.number} if self.continued else set()
        doubts = identity.with_same_ids(ledger, part, self.continued, self._is_new, but)
        if self.as_new and (old := self.namesake) and old.number not in but:
            doubts += [identity.Doubt(old, True)] * identity.are_both_numbered(part, old)
        for source, is_about_most in doubts:
            # A few of another day's ids may be late corrections.
            if (is_about_most or printer.has_readings) and (
                identity.other_stamps(part, source, ledger.held(source).prints, self._prints)
                & printer.days
            ):
                continue
            if self.as_new:
                identity.let_ids_recur(ledger, part)
            else:
                self._compare(source, has_its_ids=True)

    def check_digits(self) -> None:
        """Once the shared rows are found, whether the others are counted ones with other digits."""
        ours = self.part.printer.digits
        if self.as_new or self.continued or not (ours and self._is_new.any()):
            return
        counts = (rounding.n_common_levels(ours, _digits(each)) for each in self._recent)
        for level in reversed(range(max(counts, default=0))):
            work = partial(rounding.rounded, [*self.part.printer.some_features.values()], level)
            rows = rounding.Rounded.joined(self.part.results(work, filled=False))
            tags = self.ledger.holders([rows.words[self._is_new]])[:_MOST_STRANGERS]
            for source in self.ledger.sources("tag", tags):
                if level < rounding.n_common_levels(ours, _digits(source)):
                    self._require_other_rows(source, rows, level)

    def _require_other_rows(self, source: Counted, rows: rounding.Rounded, level: int) -> None:
        part, ours, theirs = self.part, self._prints, self.ledger.held(source).prints
        is_unseen = self._is_new & ~are_among(ours[:, VALUES], theirs[:, VALUES])
        is_other_day = identity.other_stamps(part, source, theirs, ours) & part.printer.days
        if is_other_day or source.number in self._siblings or not is_unseen.any():
            return
        if rows.has_probes(is_unseen, _digits(source), level, self._tries):
            raise refusal(
                part,
                f"seems to have rows of {self._called(source)} with other decimals; save it with "
                "the same ones, or without those rows",
            )

    def share_edition(self) -> None:
        """Treat the rows of the source that it continues like any that it shares."""
        if source := self.continued:
            rows, self.continued, self.known = np.arange(self.known), None, 0
            self.has_half_row = False
            self._share(source, self.ledger.held(source), (rows, rows))

    def _find_restated(self) -> None:
        """A source whose rows the part has, in their order, with other digits."""
        printer = self.part.printer
        if not printer.orders:
            return
        for source in self._recent:
            if not orders.are_alike(printer.orders, (source.traits or {}).get("orders", {})):
                continue
            count, held = orders.ORDERED_ROWS, self.ledger.held(source)
            if len(held.numbers) < count or abs(held.numbers[count - 1]) != count:
                continue
            agree = (held.prints[:count, :2] == self.part.prints(0, count)[:, :2]).mean(axis=0)
            is_of_same_things = agree[OTHERS] > 0.5 or respelling.start_within(printer, source, 60)
            if agree[VALUES] < 0.5 and is_of_same_things and source.number not in self._siblings:
                if not self.as_counted:
                    what = f"seems to have the rows of {self._called(source)}, rounded or converted"
                    raise refusal(self.part, what, may_be_counted=True)
                theirs = np.flatnonzero(np.abs(held.numbers) <= self.part.n_rows)
                self._share(source, held, (theirs, np.abs(held.numbers[theirs]) - 1))
                return

    @cached_property
    def _recent(self) -> list[Counted]:
        """With the first, in case the way of writing has changed since."""
        tags = [*self.ledger.newest_or_alike(_NEWEST, self.part.printer.traits), 1]
        return [*filter(None, [self.namesake, *self.ledger.sources("tag", tags)])]

    @cached_property
    def _candidates(self) -> list[Counted]:
        if self.ledger.is_empty:
            return []
        tags = self.ledger.holders(self._wanted())
        found: dict[int, Counted] = {}
        # Where every source has some of the records, only the likeliest are wanted.
        for start in range(0, len(tags), 100):
            found |= {
                each.tag: each for each in self.ledger.sources("tag", tags[start : start + 100])
            }
            if len(found) > 4 * _MOST_STRANGERS and (
                self.is_coarse or self.part.printer.is_numbered
            ):
                break
        mine = set(self._siblings)
        return [found[tag] for tag in tags if tag in found and found[tag].number not in mine]

    @property
    def _siblings(self) -> Collection[int]:
        """Two equal partitions of one collection are both its rows."""
        return () if self.part.place else self.met

    @property
    def is_coarse(self) -> bool:
        return self.part.printer.chance(True) * (self.part.n_rows - self.known) > 0.01

    def _wanted(self) -> Iterator[Hashes]:
        part, total = self.part, 0
        by_values_too = self.ledger.head.signatures != [part.printer.signature]
        if part.printer.written and not by_values_too:
            newest = self.ledger.sources("tag", [self.ledger.head.next_tag - 1])
            by_values_too = any(respelling.has_other_forms(part.printer, s) for s in newest)
        by_values_too |= bool(loose_stamps(part.printer) or part.printer.dates_of_copy)
        for start in range(self.known, part.n_rows, _ROWS_PER_LOOK_UP):
            prints = part.prints(start, min(start + _ROWS_PER_LOOK_UP, part.n_rows))
            wanted, total = [records(prints)], tally(prints, total)
            wanted += [prints[:, VALUES]] * by_values_too
            if part.printer.counts_from_one:
                wanted.append(unnumbered(prints, str(part.printer.identifier)))
            wanted = list(map(self.ledger.likely, wanted))
            if start + len(prints) == part.n_rows:
                opening = part.prints(self.known, min(self.known + OPENING_ROWS, part.n_rows))
                wanted.append(landmarks(total, opening))
            yield np.concatenate(wanted)

    @property
    def _tries(self) -> int:
        return self.ledger.head.next_tag

    def _continues(self, source: Counted) -> bool:
        part, end = self.part, source.open_end
        is_whole = source.signature == part.printer.signature
        count = min(source.n_rows, part.n_rows)
        if source.n_kept < source.n_rows or not (is_whole or count == part.n_rows):
            return False
        start, unequal = 0, []
        for held in self.ledger.pieces(source):
            theirs = _keys(held.prints[: count - start], is_whole)
            ours = _keys(part.prints(start, start + len(theirs)), is_whole)
            unequal += (start + np.flatnonzero(theirs != ours)[:2]).tolist()
            if unequal or (start := start + len(theirs)) == count:
                break
        if unequal:
            if not (
                end and unequal == [source.n_rows - 1] and part.found.begins_with(*end["bytes"])
            ):
                return False
            self.has_half_row = True
        elif start < count or not self._is_same_source(source, count, is_whole):
            return False
        self.continued, self.known = source, count - self.has_half_row
        return True

    def _is_same_source(self, source: Counted, count: int, is_whole: bool) -> bool:
        """Given that the first `count` rows of both agree."""
        part, is_namesake = self.part, source == self.namesake
        is_equal = source.n_rows == part.n_rows
        if is_namesake and (is_equal or not self.as_new):
            return True
        run = _keys(part.prints(0, min(count, 50_000)), is_whole)
        if evidence.is_telling_run(run, self.part.printer.chance(is_whole), self._tries):
            return True
        if not (is_equal and part.place):
            return is_equal
        if not (self.as_new or part.found.is_one_of_many):
            raise refusal(
                self.part, f"has the same few rows as {self._called(source)}, which may be chance"
            )
        return False

    @cached_property
    def _prints(self) -> Prints:
        return self.part.prints(self.known, self.part.n_rows)

    @cached_property
    def _is_new(self) -> Flags:
        return np.ones(self.part.n_rows - self.known, bool)

    @cached_property
    def _ours(self) -> dict[bool, Records]:
        return {}

    def _compare(self, source: Counted, *, has_its_ids: bool = False) -> bool:
        """Returns whether it only seemed to share records."""
        part, prints, printer = self.part, self._prints, self.part.printer
        held = stored = self.ledger.held(source)
        is_whole, restamped = source.signature == printer.signature, None
        if is_whole and not self.as_new:
            restamped = with_our_stamps(printer, self._prints, source, held)
            held = restamped.held if restamped else held
        if is_whole not in self._ours:
            self._ours[is_whole] = Records(_keys(self._prints, is_whole))
        theirs = _keys(held.prints, is_whole)
        overlap = self._overlap(part, source, theirs, self._ours[is_whole], is_whole)
        n_equal = len(overlap.pairs[0])
        do_recur = self.as_new or identity.do_ids_recur(self.ledger, part)
        if is_whole and (found := self._renumbered(source, held, n_equal)):
            part, prints, held, pairs = found
        elif is_whole and identity.are_equal_by_chance(
            part, source, held.prints, prints, n_equal, do_recur=do_recur
        ):
            pairs = NO_PAIRS
        else:
            pairs = self._true_pairs(source, overlap)
        if restamped and restamped.unclear and len(pairs[0]) and not self.as_counted:
            columns = " and ".join(map(repr, restamped.unclear))
            what = f"has {len(pairs[0]):,} rows of {self._called(source)}, but for {columns}"
            raise refusal(self.part, what, may_be_counted=True)
        if not self.as_new:
            pairs = Edits(
                self.ledger,
                part,
                prints,
                self._is_new,
                source,
                held,
                self._called(source),
                source == self.namesake,
                self.as_counted,
                printer.dates_of_copy - (restamped.changed if restamped else set()),
            ).added_to(pairs, is_whole=is_whole, has_its_ids=has_its_ids)
        if len(pairs[0]):
            self._share(source, stored, pairs)
        return bool((n_equal or printer.counts_from_one) and not len(pairs[0]))

    def _overlap(
        self, part: Part, source: Counted, theirs: Hashes, ours: Records, is_whole: bool
    ) -> Overlap:
        printer = part.printer
        chances = printer.chance(is_whole), printer.chances.twins * is_whole
        has_times = is_whole and printer.has_own_times
        # An export overlaps the latest ones, so the older a source, the more it must show.
        age = 1 if source == self.namesake else self._tries - source.tag
        known = (
            Recurrence.NEVER if printer.identifier else self.ledger.recurrence(printer.signature)
        )
        return Overlap(
            theirs, ours, self._is_new, *chances, has_times, min(age**2, self._tries), known
        )

    def _renumbered(
        self, source: Counted, held: Held, n_equal: int
    ) -> tuple[Part, Prints, Held, Pairs] | None:
        """If the source's records come again under other running numbers, both without those.

        Without times, a timetable brings some of them every day. So it takes most, or a run.
        """
        if not identity.do_numbers_restart(self.part, source, held.prints, self._prints):
            return None
        name, ledger = str(self.part.printer.identifier), self.ledger
        part = replace(self.part, printer=self.part.printer.without_identifier())
        ours, theirs = (without_numbers(each, name) for each in (self._prints, held.prints))
        overlap = self._overlap(
            part, source, records(theirs), Records(records(ours)), is_whole=True
        )
        if (count := len(overlap.pairs[0])) == n_equal:
            return None
        pairs, is_most = overlap.settled, 2 * count > min(len(ours), len(theirs))
        is_clear = part.printer.has_own_times or is_most or self.as_counted
        if pairs is None or not (is_clear or len(overlap.run[0])):
            if not overlap.is_suspect:
                return None
            if self.as_new:
                identity.let_ids_recur(ledger, self.part)
            if not identity.do_ids_recur(ledger, self.part):
                rows = f"{count:,} row{'s' * (count > 1)}"
                what = f"has {rows} of {self._called(source)} under other numbers"
                raise refusal(self.part, what, may_be_counted=pairs is not None)
            if not len((pairs := overlap.run)[0]):
                return None
        return part, ours, Held(theirs, held.numbers), pairs

    def _share(self, source: Counted, held: Held, pairs: Pairs) -> None:
        self._is_new[pairs[1]] = False
        self.shared.append(Shared(source, held, *pairs))

    def _true_pairs(self, source: Counted, overlap: Overlap) -> Pairs:
        is_namesake = source == self.namesake and bool(len(overlap.pairs[0]))
        if is_namesake and not overlap.n_gone and (not overlap.n_new or self.part.found.table):
            return overlap.pairs
        if overlap.settled is not None:
            return overlap.settled
        count = len(overlap.pairs[0])
        if self.as_new or not (is_namesake or overlap.is_suspect):
            pairs = overlap.likeliest(are_few_new=not self.is_guess) if self.as_new else NO_PAIRS
            if count > len(pairs[0]) and not self.is_guess:
                self.ledger.note_recurrence(self.part.printer.signature, Recurrence.ACROSS)
            return pairs
        if self.as_counted:
            return overlap.most
        self.check_digits()  # Rounding leaves the odd record as it was, and is the better reason.
        count = len(overlap.most[0])
        what = f"has {count:,} record{'s' * (count > 1)} of {self._called(source)}, "
        what += (
            "which may be chance"
            if overlap.seldom_repeat
            else "but they repeat too often to tell which rows are counted; an id would, or "
            "exports in the order in which the rows came"
        )
        raise refusal(self.part, what, may_be_counted=True)

    def _called(self, source: Counted) -> str:
        return (
            "its earlier state" if source == self.namesake else source.name or "an earlier source"
        )


def _digits(source: Counted) -> rounding.Digits:
    return dict((source.traits or {}).get("digits", {}))


def _keys(prints: Prints, is_whole: bool) -> Hashes:
    """Exports with different columns have only the features in common."""
    return records(prints) if is_whole else np.ascontiguousarray(prints[:, VALUES])
