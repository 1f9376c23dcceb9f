"""Knowing a followed table again, under another name or address, by the rows that it holds."""

from contextlib import ExitStack, closing

import numpy as np

from birchdb.changes.append.matching import Match
from birchdb.changes.append.reader import LocalReader
from birchdb.changes.append.tracker import enter_readable, open_ledger
from birchdb.changes.cursor import window
from birchdb.changes.cursor.bands import BandHashes, reading_beside
from birchdb.changes.cursor.reader import Reader
from birchdb.changes.cursor.state import CursorState, kind_of_cursor, unpacked
from birchdb.changes.digests import row_hashes
from birchdb.changes.inputs import Input
from birchdb.encoding.plan import has_columns, select
from birchdb.errors import SourceError
from birchdb.handle.open_tree import Access, OpenTree
from birchdb.options import IngestOptions
from birchdb.sources.interface import Batch
from birchdb.sources.table import TableSource
from birchdb.store import marks
from birchdb.store.bands import band_numbers, read_band
from birchdb.store.marks import Mark


def find_mark(tree: OpenTree, found: Input, options: IngestOptions | None = None) -> Mark | None:
    """An ingest also finds a table that was followed under another name or address."""
    if not tree.record.layout:
        return None
    with tree.reading() as access:
        if (mark := marks.table_mark(access.tx, access.tree_id, found.name)) or not options:
            return mark
        followed = [each for each in marks.all_marks(access.tx, access.tree_id) if each.cursor]
    for mark in followed:
        with found.opened(tree.record.shape.kind) as source:
            assert isinstance(source, TableSource)
            is_same = _is_same_table(tree, found, source, mark)
        if is_same:
            return mark
        if is_same is None and not options.as_new:
            raise SourceError(
                f"{found.name} has some of the counted rows of {mark.source}, among others, which "
                "may be chance. If all its rows are new, pass --as-new; if it is the same table, "
                "read it under its old name, or load it into a new tree with --key"
            )
    return None


def require_uncounted(tree: OpenTree, found: Input) -> None:
    """A cursor cannot go on from rows that were counted without one, from an export or here."""
    ledger, editions = open_ledger(tree, is_checked=False)
    if ledger.is_empty and not editions:
        return
    with ExitStack() as cleanup:
        reader = LocalReader(tree, cleanup)
        enter_readable(ledger, editions, reader, but=set())
        (part,) = reader.for_work([found], tuple)
        match = Match(ledger, part, as_new=True)
        if part.n_rows:
            match.find_edition()
            match.find_shared()
    for source in filter(None, [match.continued, *(each.source for each in match.shared)]):
        raise SourceError(
            f"{found.name} has the same rows as {source.name}, which were counted without a "
            "cursor. Read it without --cursor, which adds only the others; or, if all its rows "
            "are new, pass --as-new"
        )


def have_same_rows(*sides: tuple[Access, Mark]) -> bool:
    """Whether one of two trees has counted most of the rows that the other read last."""
    if not all(mark.cursor for _, mark in sides):
        return False
    windows = [unpacked((mark.cursor or {})["seen"])[1::2] for _, mark in sides]
    for (access, mark), own, probes in zip(sides, windows, windows[::-1], strict=True):
        is_counted, place = np.isin(probes, own), (access.tx, access.tree_id, mark.source)
        for band in band_numbers(*place):
            is_counted |= np.isin(probes, read_band(*place, band)[:, 1])
        if 2 * is_counted.sum() > len(probes):
            return True
    return False


def _is_same_table(tree: OpenTree, found: Input, source: TableSource, mark: Mark) -> bool | None:
    """By its newest rows up to the mark. None if they agree in part, as values that repeat may."""
    state = CursorState(**mark.cursor or {})
    if state.top is None or not has_columns(source, [state.column]):
        return False
    reader = Reader(source, select(tree.record, source), state)
    if kind_of_cursor(reader.table, reader.column) != state.kind:
        return False
    state = state.for_table(reader.table, reader.column)
    digests, values = [], []
    for piece in reader.read(reader.between(None, state.top, "<="), descending=True):
        digests.append(piece.hashes[:, 1])
        values.append(row_hashes(Batch(piece.batch.values)))
        if sum(map(len, digests)) >= window.WINDOW_ROWS:
            break
    if not digests:
        return False
    probes = np.concatenate(digests)
    is_counted = np.isin(probes, unpacked(state.seen)[1::2])
    is_known = np.ones(len(probes), bool)
    with closing(BandHashes(reading_beside(tree, found, source), mark)) as bands:
        for band in reversed(range(len(state.bands))):
            if band not in bands:  # Only the window's rows can be judged.
                is_known[reader.table.count(reader.between(state.floor, state.top, "<=")) :] = False
            if is_counted.all() or band not in bands:
                break
            is_counted |= np.isin(probes, bands[band][:, 1])
    _, groups, counts = np.unique(np.concatenate(values), return_inverse=True, return_counts=True)
    telling = is_counted[(counts[groups] == 1) & is_known]
    if not is_counted.any() or (len(telling) and not telling.any()):
        return False
    return bool(is_counted[is_known].all() or 2 * telling.sum() > len(telling)) or None
