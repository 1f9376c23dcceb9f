"""A part's records that are new, but may be a counted source's rows after an edit."""

import shlex
from dataclasses import dataclass

import numpy as np

from birchdb.arrays import Flags, Ints
from birchdb.changes.append import evidence, identity, respelling, retyping
from birchdb.changes.append.evidence import LONG, NO_PAIRS, Pairs
from birchdb.changes.append.index import distinct
from birchdb.changes.append.ledger import Held, Ledger
from birchdb.changes.append.parts import Part
from birchdb.changes.append.prints import (
    DATED,
    IDENTIFIER,
    OTHERS,
    VALUES,
    Prints,
    are_ids,
    records,
)
from birchdb.changes.append.traits import OTHER_ZONE, were_skipped
from birchdb.changes.digests import are_among
from birchdb.errors import SourceError
from birchdb.store.records import Counted


def refusal(part: Part, what: str, *, may_be_counted: bool = False) -> SourceError:
    counted = "if they are the counted ones, --as-counted; " * may_be_counted
    return SourceError(
        f"{part.name} {what}. Nothing of it was added. If such rows are new ones, pass --as-new; "
        f"{counted}to follow rows that change, run `birchdb rebuild` on this source with "
        f"--key {shlex.quote(part.printer.key)}"
    )


@dataclass
class Edits:
    ledger: Ledger
    part: Part
    prints: Prints  # Of its last rows,
    is_new: Flags  # and which of those no source has claimed.
    source: Counted
    held: Held
    called: str  # The source, in a message.
    is_namesake: bool
    as_counted: bool
    dates_of_copy: set[str]  # Columns that may differ in `held` though the row is the same.

    def added_to(self, pairs: Pairs, *, is_whole: bool, has_its_ids: bool) -> Pairs:
        """`pairs` are the equal records."""
        if is_whole and not len(pairs[0]):
            pairs = self._respelled()
        if len(pairs[0]) or has_its_ids or self._is_related():
            return self._with_edited(pairs, is_whole)
        return pairs

    def _respelled(self) -> Pairs:
        """The rows that may differ from the source's only in how their times are written."""
        printer, ours, theirs = self.part.printer, self.prints, self.held.prints
        count = min(len(ours), len(theirs), LONG)
        begins_alike = np.array_equal(ours[:count, VALUES], theirs[:count, VALUES])
        is_same_day = respelling.start_within(printer, self.source, OTHER_ZONE)
        if not (is_same_day if begins_alike else respelling.has_other_forms(printer, self.source)):
            return NO_PAIRS
        if identity.other_stamps(self.part, self.source, theirs, ours) & printer.days:
            return NO_PAIRS
        rows = np.flatnonzero(self.is_new)
        old, new = evidence.pair_up(theirs[:, VALUES], ours[rows, VALUES])
        if not self._are_telling(len(old), theirs, ours[rows]):
            return NO_PAIRS
        if not (begins_alike and respelling.start_within(printer, self.source, 60)):
            self._unless_as_counted(
                f"has the values of {len(old):,} rows of {self.called}, but writes its "
                "times in another form or zone"
            )
        return old, rows[new]

    def _is_related(self) -> bool:
        """Whether it may be an edit of a source with which it has no record in common."""
        printer = self.part.printer
        ours, theirs = self.prints[:, VALUES], self.held.prints[:, VALUES]
        stamps = identity.other_stamps(self.part, self.source, self.held.prints, self.prints)
        if stamps & printer.days:
            if self.source.traits is None and self.is_namesake and self._shares_values():
                raise refusal(
                    self.part, "has the values of its earlier state, perhaps of another day"
                )
            return False
        if self.is_namesake:
            starts_again = identity.start_again(
                self.ledger, self.part, self.source, self.held.prints, self.prints
            )
            return not starts_again or self._shares_values()
        # As after a spreadsheet has rewritten its dates.
        begins_alike = np.array_equal(ours[:LONG], theirs[:LONG]) and (
            len(ours) >= LONG and len(distinct(ours[:LONG])) > LONG // 2
        )
        return not stamps and (begins_alike or bool(self.dates_of_copy and self._shares_values()))

    def _shares_values(self) -> bool:
        ours = self.prints[self.is_new]
        count = len(evidence.pair_up(self.held.prints[:, VALUES], ours[:, VALUES])[0])
        return self._are_telling(count, self.held.prints, ours)

    def _with_edited(self, pairs: Pairs, is_whole: bool) -> Pairs:
        """A row whose other columns have changed is still counted. One whose values have is not."""
        is_gone, is_new = np.ones(len(self.held.numbers), bool), self.is_new.copy()
        is_gone[pairs[0]] = is_new[pairs[1]] = False
        if is_whole and len(pairs[0]) and not self.part.printer.identifier:
            # An equal record that is not among the pairs was put down to chance.
            gone_records = records(self.held.prints[is_gone])
            is_new[is_new] = ~are_among(records(self.prints[is_new]), gone_records)
        if not (is_gone.any() and is_new.any()):
            return pairs
        theirs, ours, is_told = self.held.prints, self.prints, False
        is_set_apart = False  # By an id or a time. Any other column may have been edited.
        columns: tuple[int, ...] = (IDENTIFIER, OTHERS, VALUES)
        if not is_whole:
            theirs, ours, columns = self._by_ids(theirs, pairs)
        elif self.part.printer.has_readings:  # The same customer at another time is another row.
            has_dated = min(theirs.shape[1], ours.shape[1]) > DATED
            columns = (DATED,) * has_dated + (OTHERS, VALUES)
        for column in columns:
            if not (ours[:, column].any() and theirs[:, column].any()):
                continue
            if column == VALUES or self._singles_out(column, theirs, ours):
                gone, unknown = np.flatnonzero(is_gone), np.flatnonzero(is_new)
                old, at = evidence.pair_up(theirs[gone, column], ours[unknown, column])
                old, new = gone[old], unknown[at]
                if column == VALUES and not self._do_values_tell(
                    len(old), theirs[gone], ours[unknown], pairs, is_told, is_set_apart
                ):
                    break
                self._require_same_values(theirs[old], new)
                pairs = np.append(pairs[0], old), np.append(pairs[1], new)
                is_gone[old] = is_new[new] = False
                is_told |= column != VALUES
                is_set_apart |= column != VALUES and (column != OTHERS or self._may_have_id_or_time)
        if not (is_gone.any() and is_new.any()):
            return pairs
        if not is_told:
            old, new = self._replaced(pairs, is_gone, is_new, is_whole)
        else:
            old, new = self._renamed(pairs, is_gone, is_new)
        is_gone[old] = is_new[new] = False
        found = [pairs, (old, new)]
        # Where all the shared rows have kept their order, so has a corrected one.
        have_moved = np.diff(np.abs(self.held.numbers[pairs[0]]) - pairs[1]).any()
        if is_whole and have_moved and not self.part.printer.identifier:
            found.append(self._nearly_equal(np.flatnonzero(is_gone), np.flatnonzero(is_new)))
        old, new = map(np.concatenate, zip(*found, strict=True))
        return old, new

    def _nearly_equal(self, gone: Ints, unknown: Ints) -> Pairs:
        """Wherever they stand, rows that agree further than any others do may be the same."""
        theirs, ours = self.held.prints, self.prints
        if not (len(gone) and len(unknown)):
            return NO_PAIRS
        old, new = retyping.with_one_cell_changed(self.part.printer, theirs, gone, ours, unknown)
        self._require_same_values(theirs[old], new)
        gone, unknown = np.setdiff1d(gone, old), np.setdiff1d(unknown, new)
        left, at = evidence.pair_up(theirs[gone, VALUES], ours[unknown, VALUES])
        if not len(at) or not self._are_telling(len(at), theirs, ours, len(gone) * len(unknown)):
            return old, new
        self._unless_as_counted(
            f"has the values of {len(at):,} rows of {self.called}, but not their other columns"
        )
        return np.append(old, gone[left]), np.append(new, unknown[at])

    def _do_values_tell(
        self, count: int, gone: Prints, new: Prints, pairs: Pairs, is_told: bool, is_set_apart: bool
    ) -> bool:
        """Whether so many rows that have only their values in common are the same rows."""
        printer, has_none = self.part.printer, not len(pairs[0])
        if has_none and not evidence.is_real_share(count, len(gone), len(new)):
            return False
        if not self._are_telling(count, gone, new):
            return False
        shared = f"has the values of {count:,} rows of {self.called}"
        if has_none and self.dates_of_copy and printer.has_own_times and not printer.identifier:
            # Every row may have been dated anew, so that its own time cannot be compared.
            names = " and ".join(map(repr, sorted(self.dates_of_copy)))
            self._unless_as_counted(f"{shared}, perhaps with a new {names}")
        elif is_set_apart:
            return False
        # A timetable, too, has some of yesterday's values under other names.
        if is_told and count < min(len(gone), len(new)) and not printer.is_revised:
            self._unless_as_counted(f"{shared}, but not their other columns")
        return True

    def _unless_as_counted(self, what: str) -> None:
        if not self.as_counted:
            raise refusal(self.part, what, may_be_counted=True)

    def _singles_out(self, column: int, *prints: Prints) -> bool:
        """Where rows have times, the odd repeat is of one moment, and shows no chance."""
        if all(are_ids(each[:, column], records(each)) for each in prints):
            return True
        sides = [each[:, column] for each in prints]
        repeats = evidence.repeat_rate(*sides) * max(map(len, sides))
        return self.part.printer.has_own_times and repeats < evidence.ODD_REPEATS

    def _renamed(self, pairs: Pairs, is_gone: Flags, is_new: Flags) -> Pairs:
        """Without an id, a row with the place and the values of one that is gone is that row."""
        if self.part.printer.identifier or not len(pairs[0]):
            return NO_PAIRS
        old, new = self._in_their_places(pairs, is_gone, is_new)
        chance = self.part.printer.chance_of_values(self.prints)
        are_equal = self.held.prints[old, VALUES] == self.prints[new, VALUES]
        return (old[are_equal], new[are_equal]) if 100 * chance * len(old) < 1 else NO_PAIRS

    def _in_their_places(self, pairs: Pairs, is_gone: Flags, is_new: Flags) -> Pairs:
        numbers = np.abs(self.held.numbers)
        shared = numbers[pairs[0]], pairs[1]
        places, rows = evidence.in_their_places(shared, numbers[is_gone], is_new)
        rows, firsts = np.unique(rows, return_index=True)
        return np.flatnonzero(is_gone)[places[firsts]], rows

    @property
    def _may_have_id_or_time(self) -> bool:
        """Only a file's columns are searched for times."""
        printer = self.part.printer
        return bool(printer.identifier or printer.written or not self.part.found.path)

    def _by_ids(self, theirs: Prints, pairs: Pairs) -> tuple[Prints, Prints, tuple[int, ...]]:
        """Exports with different columns may have an id in common, if shared rows agree in it."""
        printer, theirs, ours = self.part.printer, theirs.copy(), self.prints.copy()
        if not (printer.identifier and theirs[:, OTHERS].any()):
            return theirs, ours, ()
        theirs[:, IDENTIFIER], ours[:, IDENTIFIER] = printer.ids_in(theirs), printer.ids_in(ours)
        agree = theirs[pairs[0], IDENTIFIER] == ours[pairs[1], IDENTIFIER]
        return theirs, ours, (IDENTIFIER,) * bool(2 * agree.sum() > len(agree) or not len(agree))

    def _are_telling(self, count: int, gone: Prints, new: Prints, tries: int = 0) -> bool:
        """Among all the pairs of these rows, or so many of them."""
        repeats = evidence.repeat_rate(gone[:, VALUES], new[:, VALUES])
        chance = max(self.part.printer.chance(False), repeats)
        return count > 100 * chance * (tries or len(gone) * len(new))

    def _require_same_values(self, theirs: Prints, rows: Ints) -> None:
        differ = theirs[:, VALUES] != self.prints[rows, VALUES]
        self._require_unchanged(rows[differ], theirs[differ])

    def _replaced(
        self,
        pairs: Pairs,
        is_gone: Flags,
        is_new: Flags,
        is_whole: bool,
    ) -> Pairs:
        """Without an identifier, a row's place is all that ties it to an earlier one."""
        if not len(pairs[0]):
            others = self.prints[:, OTHERS]
            if (
                not (is_whole and others.any())
                or np.isin(others, self.held.prints[:, OTHERS]).any()
            ):
                raise refusal(self.part, "was rewritten: it has none of the rows already counted")
            return NO_PAIRS
        theirs, ours = self.held.prints, self.prints
        old, new = self._in_their_places(pairs, is_gone, is_new)
        if 0 < len(new) < len(pairs[0]):
            self._require_unchanged(new, theirs[old])
            # Of rows that meet in one place, the corrected ones have kept their other columns.
            are_kin = (theirs[old, :IDENTIFIER] == ours[new, :IDENTIFIER]).any(axis=1)
            is_told = are_kin.any() and not self.dates_of_copy
            return (old[are_kin], new[are_kin]) if is_told else (old, new)
        # A database moves a row as it updates it, so only the oldest may have simply gone.
        gone, unknown = np.flatnonzero(is_gone), np.flatnonzero(is_new)
        if self.part.found.table and len(gone := gone[gone > pairs[0].min()]):
            old, new = evidence.pair_up(theirs[gone, OTHERS], ours[unknown, OTHERS])
            are_found = len(old) == len(gone) and bool(ours[:, OTHERS].any())
            if not (are_found and self.as_counted):
                what = "has lost rows and gained others, which may be the same ones changed"
                raise refusal(self.part, what, may_be_counted=are_found)
            return gone[old], unknown[new]
        return NO_PAIRS

    def _require_unchanged(self, changed: Ints, before: Prints) -> None:
        """A row that was skipped has no first values in the tree, and may take any."""
        changed = changed[~were_skipped(self.source.traits, before[:, VALUES])]
        if len(changed):
            more = f" and {len(changed) - 1:,} more" * (len(changed) > 1)
            row = f"row {self.part.n_rows - len(self.prints) + changed.min() + 1:,}{more}"
            self._unless_as_counted(f"has other values in {row} than {self.called}")
