"""Ingesting an append-only table from its cursor's mark."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from birchdb.changes.change import Change
from birchdb.changes.cursor.bands import BandHashes, Found, reading_beside
from birchdb.changes.cursor.conversion import convert, is_asked_to_convert
from birchdb.changes.cursor.moves import identifier_of
from birchdb.changes.cursor.reader import Reader, may_be_updated
from birchdb.changes.cursor.recognition import find_mark, require_uncounted
from birchdb.changes.cursor.refusals import Inspection, RefilledError
from birchdb.changes.cursor.state import CursorState
from birchdb.changes.cursor.updates import UpdateTracker
from birchdb.changes.cursor.window import Follower
from birchdb.changes.digests import Hashes
from birchdb.changes.inputs import Input
from birchdb.changes.keyed.comparison import require_unique_keys
from birchdb.changes.keyed.real_keys import respell_real_keys
from birchdb.changes.load import Load
from birchdb.changes.parsed import ParsedRows, numbered
from birchdb.changes.spool import Spool
from birchdb.changes.tracker import OvertakenError, Position, PositionOf, Span, Tracker, Work
from birchdb.encoding.encoder import Encoder
from birchdb.encoding.keys import typed_key
from birchdb.encoding.plan import selection_for
from birchdb.errors import InvalidValueError, SourceError
from birchdb.handle.open_tree import OpenTree, Writer
from birchdb.options import IngestOptions
from birchdb.sources.interface import Batch
from birchdb.sources.table import TableSource
from birchdb.store import marks
from birchdb.store.bands import save_band
from birchdb.store.marks import Mark


def by_cursor(tree: OpenTree, cleanup: ExitStack, load: Load) -> Tracker:
    found = load.input
    if not found.table:
        raise InvalidValueError("a cursor is for tables; a file's new rows are found without one")
    respell_real_keys(load)
    if is_asked_to_convert(load):
        convert(load, cleanup)
    if not (layout := tree.record.layout):
        with load.opened(found):
            layout = load.plan.layout
    return (UpdateTracker if layout.tracks_rows else CursorTracker)(tree, cleanup, found)


def followed_by(tree: OpenTree, found: Input, options: IngestOptions | None) -> str | None:
    """The cursor by which the tree has followed this table, if any."""
    mark = find_mark(tree, found, options)
    return mark.cursor["column"] if mark and mark.cursor else None


class _Reading:
    """The rows between two states, with the cursor values that their labels are to carry."""

    def __init__(self, cleanup: ExitStack, encoder: Encoder, start: CursorState) -> None:
        self.start = self.end = start
        self.rows = cleanup.enter_context(ParsedRows(encoder))
        self._carried: Spool[Any] = cleanup.enter_context(closing(Spool()))
        self._has_carried = False

    def batches_of(self, reader: Reader, found: Found) -> Iterator[Batch]:
        for batch, _ in found:
            if reader.carried and len(batch):
                values = typed_key(reader.carried, batch.keys[0], reader.source.name, 0)
                self._carried.append(values)
                self._has_carried, batch = True, replace(batch, keys=[])
            yield batch

    def to_label(self, before: int) -> Iterator[Batch]:
        if not self._has_carried:
            yield from numbered(self.rows.batches(), before)
            return
        start = 0
        for values in self._carried:
            (batch,) = self.rows.batches(len(values), start, start + len(values))
            yield replace(batch, keys=[before + start + 1 + np.arange(len(values)), values])
            start += len(values)


@dataclass
class CursorTracker:
    tree: OpenTree
    cleanup: ExitStack
    found: Input
    _reading: _Reading | None = None

    def changes(self, load: Load) -> Iterator[Change]:
        mark = find_mark(self.tree, self.found, load.options)
        if self.tree.record.layout and not (mark or load.options.as_new):
            require_uncounted(self.tree, self.found)
        follow = _Follow(load, self.cleanup, mark)
        self._reading = follow.read()
        yield from follow.changes(self._reading.rows)

    def since(self, position_of: PositionOf, work: Work) -> Iterator[Span]:
        mark = find_mark(self.tree, self.found)
        assert mark and mark.cursor
        state, has_keys = CursorState(**mark.cursor), bool(self.tree.record.shape.keys)
        blank = CursorState(
            state.column, state.lookback, digested=state.digested, identifier=state.identifier
        )
        last, reading = position_of(mark.source) or {}, self._reading
        start = replace(blank, **last.get("cursor", {}), recovered=last.get("recovered", 0))
        # Only an ingest finds rows in the bands, and one without a key may have a label already.
        if start.recovered != state.recovered and not (has_keys and self._follows(start)):
            last, start = {}, blank
        if not (reading and self._follows(start)):
            reading = self._reading = self._read_from(start)
        before, count = last.get("rows", 0), reading.rows.n_rows
        position: Position = {"rows": before + count, "cursor": reading.end.position()}
        position |= {"recovered": state.recovered} if state.recovered else {}
        yield Span(mark.source, work(reading.to_label(before)), count, position, not last)

    def _follows(self, start: CursorState) -> bool:
        """Whether the rows at hand are those after this state."""
        if not self._reading:
            return False
        ours = self._reading.start
        if ours.top is None:
            return start.top is None
        return (ours.position(), ours.recovered) == (start.position(), start.recovered)

    def _read_from(self, start: CursorState) -> _Reading:
        record = self.tree.record
        reading = _Reading(self.cleanup, Encoder.stored(record, self.found.name), start)
        with self.found.opened(record.shape.kind) as source:
            assert isinstance(source, TableSource)
            selection = selection_for(record, source)
            reader = Reader(source, selection, start, record.shape.cursor)
            follower = Follower(reader, start)
            reading.rows.read(reading.batches_of(reader, follower.new_rows()))
            if not source.table.is_unique(selection.keys):
                require_unique_keys(reading.rows)
        reading.end = follower.snapshot()
        return reading


class _Follow:
    """One read from the stored mark on."""

    def __init__(self, load: Load, cleanup: ExitStack, mark: Mark | None) -> None:
        self._load = load
        self._cleanup = cleanup
        self._taken: set[str] = set()
        if load.tree.is_stored:
            with load.tree.reading() as access:
                self._taken = {each.source for each in marks.all_marks(access.tx, access.tree_id)}
        self._stored = mark
        self._mark = mark or self._new_mark()
        self._warnings: list[str] = []

    def _new_mark(self) -> Mark:
        name = self._load.input.name
        return Mark(marks.free_name(name, self._taken), name)

    def read(self) -> _Reading:
        load = self._load
        with load.opened(load.input) as source:
            assert isinstance(source, TableSource)
            try:
                reading = self._read(source)
            except RefilledError:
                if not load.options.as_new:
                    raise
                self._mark = self._new_mark()
                reading = self._read(source)
            is_unique = source.table.is_unique(load.plan.selection.keys)
        rows, earlier = reading.rows, reading.start.incomplete
        load.accept(rows, self._mark.rows_done + rows.n_rows, earlier * bool(rows.n_incomplete))
        if not is_unique:
            require_unique_keys(rows)
        return reading

    def _start(self, source: TableSource) -> CursorState:
        mark, options = self._mark, self._load.options
        column = str(options.cursor)
        state = CursorState(**mark.cursor) if mark.cursor else CursorState(column)
        if state.column.casefold() != column.casefold() or (mark.rows_done and not mark.cursor):
            how = f"by the cursor {state.column!r}" if mark.cursor else "without a cursor"
            raise SourceError(
                f"{source.name} has been read {how}; keep to that, or run `birchdb rebuild` on "
                f"the tree with --cursor {column}"
            )
        if not state.exact_keys and str(state.top).startswith(("b'", 'b"')):
            raise SourceError(
                f"an earlier release misread the cursor {column!r} of {source.name}, and may have "
                "counted rows twice; load the table into a new tree"
            )
        selection = self._load.plan.selection
        if state.top is None and not selection.keys and may_be_updated(column):
            state = replace(state, identifier=identifier_of(source, column, selection))
        return state if options.lookback is None else replace(state, lookback=options.lookback)

    def _read(self, source: TableSource) -> _Reading:
        load, start, enter = self._load, self._start(source), self._cleanup.enter_context
        reading = _Reading(self._cleanup, load.encoder, start)
        rows = reading.rows
        hashes = enter(
            closing(BandHashes(reading_beside(load.tree, load.input, source), self._mark))
        )
        reader = Reader(source, load.plan.selection, start, load.plan.layout.cursor)
        follower = Follower(reader, start, hashes, self._mark.rows_done)
        inspection = Inspection(load, reader, start, follower, hashes)
        # After how many rows each commit comes, the state that it stores, and the bands.
        self._steps: Spool[tuple[int, CursorState]] = enter(closing(Spool()))
        self._bands: list[Iterator[tuple[int, Hashes]]] = []

        def note_step(**last: Any) -> CursorState:
            incomplete = start.incomplete + rows.n_incomplete
            state = replace(follower.snapshot(), incomplete=incomplete, **last)
            self._steps.append((rows.n_rows, state))
            self._bands.append(hashes.take_changes())
            return state

        def new_rows() -> Found:
            committed = 0
            for found in inspection.watching(follower.new_rows(most=load.rows_per_commit)):
                yield found
                # Every commit stores the window, so a wide one is stored less often.
                due = max(load.rows_per_commit, follower.window_rows // 10)
                if follower.can_snapshot and rows.n_rows - committed >= due:
                    committed = rows.n_rows
                    note_step()

        rows.read(reading.batches_of(reader, new_rows()))
        self._warnings = inspection.verdict()
        reading.end = note_step(**inspection.moves.oldest)
        return reading

    def changes(self, rows: ParsedRows) -> Iterator[Change]:
        load, start, mark = self._load, 0, self._mark
        load.n_due = rows.n_rows
        for (stop, state), bands in zip(self._steps, self._bands, strict=True):
            moved = replace(mark, rows_done=mark.rows_done + stop, cursor=state.to_json())
            yield Change(partial(self._move, moved, bands), rows.batches(start=start, stop=stop))
            start = stop
        if self._stored and mark.source != load.input.name and load.input.name not in self._taken:
            yield Change(partial(self._rename, self._stored))
        for warning in self._warnings:
            logging.getLogger("birchdb").warning("%s", warning)
        load.job.message = "; ".join(self._warnings) or load.job.message

    @contextmanager
    def _move(
        self, mark: Mark, bands: Iterator[tuple[int, Hashes]], writer: Writer
    ) -> Iterator[None]:
        tx, tree_id, name, stored = writer.tx, writer.tree_id, self._load.input.name, self._stored
        now = marks.table_mark(tx, tree_id, name)
        if stored and not now:
            now = marks.find_mark(tx, tree_id, stored.source)
        if now != stored:
            raise OvertakenError
        yield
        if stored and stored.source != mark.source:
            marks.save_mark(tx, tree_id, replace(stored, path=None))
        if name != mark.source:
            mark = replace(mark, path=name)
        marks.save_mark(tx, tree_id, mark)
        for band, hashes in bands:
            save_band(tx, tree_id, mark.source, band, hashes)
        self._stored = mark

    @contextmanager
    def _rename(self, mark: Mark, writer: Writer) -> Iterator[None]:
        """A table goes by the name under which it was last read."""
        name = self._load.input.name
        if marks.table_mark(writer.tx, writer.tree_id, name) != mark:
            raise OvertakenError
        yield
        marks.rename_mark(writer.tx, writer.tree_id, mark.source, name)
        writer.labels.rename(mark.source, name)
