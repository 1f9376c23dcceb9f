"""Sources without a key, compared as collections of whole records: each row counts once."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import orjson

from birchdb.changes.append.counting import Step, count, name_of
from birchdb.changes.append.editions import Editions
from birchdb.changes.append.evidence import LONG
from birchdb.changes.append.followed import followed_samples, require_unfollowed
from birchdb.changes.append.ledger import PIECE_ROWS, Ledger, joined
from birchdb.changes.append.matching import Match
from birchdb.changes.append.parts import LocalPart, Part
from birchdb.changes.append.prints import in_order, tally
from birchdb.changes.append.reader import LocalReader, Reader
from birchdb.changes.change import Change
from birchdb.changes.inputs import Input
from birchdb.changes.load import Load
from birchdb.changes.parsed import default_batch_size
from birchdb.changes.places import Survey
from birchdb.changes.tracker import Position, PositionOf, Span, Work
from birchdb.errors import SourceError
from birchdb.handle.open_tree import OpenTree
from birchdb.options import IngestOptions
from birchdb.sources.interface import Batch
from birchdb.store.records import Counted
from birchdb.store.rows import cells_from_json

_PARTS_PER_COMMIT = 200


@dataclass
class AppendTracker:
    tree: OpenTree
    found: Input
    reader: Reader
    _numbers: dict[str, int] = field(default_factory=dict)  # The source that each part went into.
    # The ingest's, with its ledger, while it has only added sources and so left it true.
    _surveyed: tuple[Survey, Ledger] | None = None

    def changes(self, load: Load) -> Iterator[Change]:
        ledger, editions = open_ledger(self.tree)
        as_new = bool(load.options.as_new)
        survey = Survey.of(self.tree, self.found, as_new=as_new)
        parts = self.reader.for_ingest(load, ledger, survey)
        self._surveyed = None if editions else (survey, ledger)
        if editions:
            parts = self._after_editions(ledger, editions, list(parts), as_new)
        for place in survey.at_rest:
            ledger.note(place)
        waiting: list[Batch] = []  # Small files share a commit.
        self._numbers = {}
        for match in self._matches(ledger, editions, iter(parts), load.options):
            part, layout = match.part, load.plan.layout
            if match.continued or match.shared or match.namesake:
                self._surveyed = None
            for step in count(match, self.reader.rows_per_commit(load), has_keys=bool(layout.keys)):
                self._numbers[part.name] = step.source.number
                room = default_batch_size(layout) - sum(map(len, waiting))
                is_small = step.stop == part.n_rows and step.stop - step.start < room
                can_wait = is_small and not step.half_row and len(self._numbers) % _PARTS_PER_COMMIT
                if isinstance(part, LocalPart) and can_wait:
                    waiting += part.batches(step.start, step.stop, step.is_new)
                else:
                    yield self._change(load, ledger, part, step, waiting)
                    waiting = []
        yield Change(ledger.commit, [Batch.joined(waiting)] if waiting else ())

    def _matches(
        self, ledger: Ledger, editions: Editions, parts: Iterator[Part], options: IngestOptions
    ) -> Iterator[Match]:
        """Each is made once the one before it is entered in the ledger."""
        total, is_coarse, is_first, as_new = 0, False, True, bool(options.as_new)
        samples = followed_samples(self.tree)
        while part := next(parts, None):
            if not part.n_rows or editions.enter(ledger, part, as_new=as_new):
                continue
            match = Match(ledger, part, as_new, self._numbers.values(), bool(options.as_counted))
            match.find_edition()
            if old := match.continued:
                # The rest of a partition that is now cut smaller is for the next ones to meet.
                is_cut = self.found.is_collection and match.known < old.n_rows
                if is_cut or (as_new and old.n_forgotten):
                    match.share_edition()
            match.find_shared()
            match.check_ids()
            match.check_digits()
            if not (as_new or match.continued):
                require_unfollowed(part, samples)
            if (
                is_first
                and ledger.head.wholes
                and match.is_coarse
                and not (as_new or match.continued or match.shared)
            ):
                parts = iter(self._unless_cut_otherwise(ledger, part, list(parts)))
            is_coarse, is_first = is_coarse or match.is_coarse, False
            total = _tally(part, total) if is_coarse else 0
            yield match
        if is_coarse:
            ledger.note_whole(total)

    def _unless_cut_otherwise(self, ledger: Ledger, first: Part, others: list[Part]) -> list[Part]:
        """Common records prove nothing part by part, but all of them together may."""
        parts = [first, *others]
        is_long = sum(part.n_rows - part.first_row for part in parts) >= LONG
        if is_long and sum(_tally(part, 0) for part in parts) % 2**63 in ledger.head.wholes:
            raise SourceError(
                f"{self.found.name} has just the records of an earlier source, in other files or "
                "partitions. Nothing was added. If these rows are new ones, pass --as-new"
            )
        return others

    def _change(
        self, load: Load, ledger: Ledger, part: Part, step: Step, waiting: list[Batch]
    ) -> Change:
        change = self.reader.change(ledger, part, step)
        if waiting:
            change = replace(change, added=chain([Batch.joined(waiting)], change.added))
        if end := step.half_row:
            layout = load.plan.layout
            values = cells_from_json(list(map(orjson.dumps, end["values"])), layout.width)
            weights = np.array(end["weights"]) if end["weights"] else None
            half_row = Batch(values.astype(load.encoder.no_rows().values.dtype), [], weights)
            change = replace(change, removed=[half_row])
        return change

    def _after_editions(
        self, ledger: Ledger, editions: Editions, parts: list[Part], as_new: bool
    ) -> list[Part]:
        if self.found.files is not None:
            editions.enter_folder(ledger, self.found.name, parts, as_new=as_new)
        enter_readable(ledger, editions, self.reader.local, but={part.name for part in parts})
        return parts

    def since(self, position_of: PositionOf, work: Work) -> Iterator[Span]:
        ledger, editions = open_ledger(self.tree, is_checked=False)
        if self._surveyed and self._surveyed[1].head.version == ledger.head.version:
            survey = self._surveyed[0]
        else:
            survey = Survey.of(self.tree, self.found)
        unlabelled = (
            found
            for name, found in survey.settled.items()
            if position_of(name) != survey.positions[name]
        )
        met: set[int] = set()
        for part in self.reader.for_work([*unlabelled, *survey.changed], work):
            if not part.n_rows:  # A file caught empty must not take away its labels.
                continue
            source, n_known = self._source_of(ledger, part, met)
            if source is None or source.name is None:
                name = editions.name_at(part.name) or name_of(part)
                yield self._of_stranger(part, name, position_of(name) or {}, work)
            elif source.number not in met:
                last = position_of(source.name)
                # Nor may an older copy take away the labels of the later rows.
                met.add(source.number)
                is_labelled = last == source.position and part.n_rows == n_known
                if not is_labelled and (part.n_rows >= source.n_rows or last == {}):
                    yield self._of_source(ledger, part, source, n_known, last or {}, work)

    def _source_of(self, ledger: Ledger, part: Part, met: set[int]) -> tuple[Counted | None, int]:
        """The source of which the part is an edition, and how many of its rows that has."""
        place = None if part.name in self._numbers else ledger.place(part.path)
        if place and place.digest and part.place and place.digest == part.place.digest:
            return ledger.source(place.number), part.n_rows
        if part.name in self._numbers:
            return ledger.source(self._numbers[part.name]), part.n_rows
        match = Match(ledger, part, as_new=True, met=met)
        match.find_edition()
        return match.continued, match.known

    def _of_source(
        self, ledger: Ledger, part: Part, source: Counted, n_known: int, last: Position, work: Work
    ) -> Span:
        start = last["rows"] if last.get("tag") == source.tag and n_known == part.n_rows else 0
        if start < part.first_row:
            (part,) = self.reader.for_work([part.found], work, whole=True)
        wanted = None
        if source.n_kept - source.n_forgotten < source.n_rows:
            numbers = joined(ledger.pieces(source, start)).numbers
            wanted = np.zeros(max(n_known - start, 0), bool)
            wanted[numbers[(numbers > start) & (numbers <= n_known)] - start - 1] = True
        # Rows that are not counted yet may never be, so labels on them are not built upon.
        position = {"tag": source.tag, "rows": part.n_rows} if n_known == part.n_rows else {}
        return self._span(
            str(source.name), part.results(work, start, wanted), part, start, position
        )

    def _of_stranger(self, part: Part, name: str, last: Position, work: Work) -> Span:
        start = last.get("rows", 0)
        start *= start <= part.n_rows and _digest(part, start) == last.get("digest")
        position = {"rows": part.n_rows, "digest": _digest(part, part.n_rows)}
        return self._span(name, part.results(work, start), part, start, position)

    def _span(
        self, name: str, results: Iterable[object], part: Part, start: int, position: Position
    ) -> Span:
        return Span(name, results, part.n_rows - start, position, not start)


def open_ledger(tree: OpenTree, *, is_checked: bool = True) -> tuple[Ledger, Editions]:
    if not tree.is_stored:
        return Ledger(None), Editions(None)
    ledger = Ledger(tree.reading, is_checked=is_checked)
    with tree.reading() as access:
        return ledger, Editions(access)


def enter_readable(ledger: Ledger, editions: Editions, reader: LocalReader, but: set[str]) -> None:
    """So that rows which an older release counted are known in any export from now on."""
    for found in editions.readable():
        with suppress(SourceError):
            for part in reader.for_work([found] * (found.name not in but), tuple):
                editions.enter(ledger, part, as_new=False)


def _tally(part: Part, total: int) -> int:
    for start in range(part.first_row, part.n_rows, PIECE_ROWS):
        total = tally(part.prints(start, min(start + PIECE_ROWS, part.n_rows)), total)
    return total


def _digest(part: Part, count: int) -> str:
    starts = range(0, count, PIECE_ROWS)
    total = sum(in_order(part.prints(at, min(at + PIECE_ROWS, count)), at) for at in starts)
    return f"{total % 2**64:016x}"
