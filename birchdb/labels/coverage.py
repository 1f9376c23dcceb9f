"""The rows that a labelling covers, from each kind of source."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from birchdb.changes.append.recognition import Recognition
from birchdb.changes.cursor.window import CursorState, Follower
from birchdb.changes.inputs import Input
from birchdb.changes.keyed.comparison import require_unique_keys
from birchdb.changes.parsed import ParsedRows
from birchdb.encoding.encoder import Encoder
from birchdb.encoding.plan import selection_for
from birchdb.handle.open_tree import OpenTree
from birchdb.sources.interface import Batch
from birchdb.sources.table import TableSource
from birchdb.store import marks
from birchdb.store.marks import KEYED_ROWS, Mark
from birchdb.store.rows import rows_per_page


@dataclass(frozen=True)
class Coverage:
    source: str
    batches: Callable[[], Iterable[Batch]]
    count: int | None
    mark: dict[str, Any]  # How far the source is labelled, once these rows are.
    replacing: bool
    first_row: int = 0
    may_overlap: bool = False  # Whether other generations can hold some of the same keys.
    is_spooled: bool = True  # The batches need no database, so another thread may take them.


def _spooled(reading: ParsedRows, start: int = 0) -> Callable[[], Iterable[Batch]]:
    return partial(reading.batches, start=start)


def last_mark(tree: OpenTree, source: str) -> dict[str, Any]:
    with tree.reading() as access:
        generations = access.labels.generations(source=source)
    return generations[-1].mark if generations else {}


def stored_rows(tree: OpenTree, only_new: bool) -> Coverage:
    """A keyed tree's own rows, which need no source."""
    since = last_mark(tree, KEYED_ROWS).get("stamp", 0) if only_new else 0
    with tree.reading() as access:
        stamp = marks.find_mark(access.tx, access.tree_id, KEYED_ROWS).rows_done

    def batches() -> Iterator[Batch]:
        after = None
        while True:
            with tree.reading() as access:
                page = access.rows.page(after, since, rows_per_page(access.record.shape))
            if not len(page.entry_ids):
                return
            after = [key[-1:].tolist()[0] for key in page.keys]
            yield Batch(page.values, page.keys, page.weights)

    return Coverage(
        KEYED_ROWS, batches, None, {"stamp": stamp}, not since, may_overlap=True, is_spooled=False
    )


def source_rows(
    tree: OpenTree, found: Input, reading: ParsedRows | None, only_new: bool, cleanup: ExitStack
) -> Coverage:
    """`reading` has the rows that an ingest has just parsed, which may be all that is needed."""
    if found.table:
        with tree.reading() as access:
            mark = marks.table_mark(access.tx, access.tree_id, found.name)
        if mark and mark.cursor:
            return _past_cursor(tree, found, mark, reading, only_new, cleanup)
    if reading and (coverage := _by_content(tree, found, reading, only_new)):
        return coverage
    record = tree.record
    reading = cleanup.enter_context(closing(ParsedRows(Encoder.stored(record, found.name))))
    with found.opened(baskets=record.shape.kind == "baskets") as source:
        reading.read(source.batches(selection_for(record, source)))
    require_unique_keys(reading)
    if record.shape.tracks_rows:
        return _keyed(tree, found, reading, only_new)
    coverage = _by_content(tree, found, reading, only_new)
    assert coverage
    return coverage


def _by_content(
    tree: OpenTree, found: Input, reading: ParsedRows, only_new: bool
) -> Coverage | None:
    """None if it takes rows from before those that were read."""
    with tree.reading() as access:
        recognition = Recognition(access, found, reading)
    name = recognition.name()
    last = last_mark(tree, name)
    start = last.get("rows", 0)
    mark = {"rows": reading.n_rows, "digest": reading.digest}
    # An older copy, or a file caught empty, must not take away the labels of the later rows.
    if start > reading.n_rows and (recognition.known_source or not reading.n_rows):
        return Coverage(name, tuple, 0, last, replacing=False)
    if not only_new or reading.digests_at([start]).get(start) != last.get("digest"):
        start = 0
    if start < reading.first_row:
        return None
    return Coverage(
        name,
        _spooled(reading, start),
        reading.n_rows - start,
        mark,
        replacing=not start,
        first_row=start,
        may_overlap=bool(tree.record.shape.keys),
    )


def _past_cursor(
    tree: OpenTree,
    found: Input,
    followed: Mark,
    reading: ParsedRows | None,
    only_new: bool,
    cleanup: ExitStack,
) -> Coverage:
    """Labels keep a cursor of their own, so a kill between ingest and label loses none."""
    assert followed.cursor
    record, name = tree.record, followed.source
    last = last_mark(tree, name) if only_new else {}
    start = CursorState(
        followed.cursor["column"], followed.cursor["lookback"], **last.get("cursor", {})
    )
    if reading and reading.cursor_moves and reading.cursor_moves[0] == start.position():
        position = reading.cursor_moves[1]
    else:
        encoder = Encoder.stored(record, found.name)
        reading = cleanup.enter_context(closing(ParsedRows(encoder, digested=False)))
        with found.opened(baskets=record.shape.kind == "baskets") as source:
            assert isinstance(source, TableSource)
            follower = Follower(source, selection_for(record, source), start)
            reading.read(follower.new_rows())
            is_unique = source.table.is_unique([key.name for key in record.shape.keys])
        if not is_unique:
            require_unique_keys(reading)
        position = follower.snapshot().position()
    first_row = last.get("rows", 0)
    mark = {"rows": first_row + reading.n_rows, "cursor": position}
    may_overlap = bool(record.shape.keys) and not last
    return Coverage(name, _spooled(reading), reading.n_rows, mark, not last, first_row, may_overlap)


def _keyed(tree: OpenTree, found: Input, reading: ParsedRows, only_new: bool) -> Coverage:
    def unlabelled() -> Iterator[Batch]:
        for batch in reading.batches():
            wanted = np.ones(len(batch), bool)
            with tree.reading() as access:
                wanted[access.labels.positions_with_labels(batch.keys)] = False
            yield batch[wanted]

    # Its snapshot's labels replace the tree's own; any other source's are added to them.
    stored = tree.record.source
    mode = stored.get("mode") or ("snapshot" if found.table else "upsert")
    is_snapshot = stored.get("name") == found.name and mode == "snapshot" and reading.n_rows > 0
    name = KEYED_ROWS if is_snapshot else found.name
    batches = unlabelled if only_new else _spooled(reading)
    return Coverage(
        name,
        batches,
        reading.n_rows,
        {},
        is_snapshot and not only_new,
        may_overlap=True,
        is_spooled=not only_new,
    )
