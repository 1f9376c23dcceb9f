"""The rows that a labelling covers, from each kind of source."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from birchdb.jobs.cursor import CursorState, Follower
from birchdb.jobs.inputs import Input
from birchdb.jobs.loading import require_unique_keys
from birchdb.jobs.open_tree import OpenTree
from birchdb.jobs.plan import has_columns, select
from birchdb.jobs.reading import Reading, RowRules, default_batch_size
from birchdb.jobs.recognition import Recognition
from birchdb.jobs.table_source import TableSource
from birchdb.sources.interface import Batch, Selection, Source
from birchdb.store import marks
from birchdb.store.catalog import TreeRecord
from birchdb.store.marks import KEYED_ROWS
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


def rules_for(record: TreeRecord, source: str) -> RowRules:
    stored = record.source
    return RowRules(record.shape, source, stored.get("missing", "skip"), stored.get("means"))


def selection_for(record: TreeRecord, source: Source, *, keys: bool = True) -> Selection:
    """A label needs no weight, but a row that ingest skips for its weight is skipped here too."""
    weight = record.shape.weight
    return select(record, source, keys=keys, weight=bool(weight and has_columns(source, [weight])))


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

    return Coverage(KEYED_ROWS, batches, None, {"stamp": stamp}, not since, may_overlap=True)


def source_rows(
    tree: OpenTree, found: Input, reading: Reading | None, only_new: bool, cleanup: ExitStack
) -> Coverage:
    """`reading` is all the source's rows, if they have just been parsed."""
    record = tree.record
    with tree.reading() as access:
        cursor = marks.find_mark(access.tx, access.tree_id, found.name).cursor
    if reading is None:
        reading = Reading(rules_for(record, found.name))
        cleanup.callback(reading.close)
        if cursor:
            start = CursorState(cursor["column"], cursor["lookback"])
            return _past_cursor(tree, found, reading, start, only_new)
        with found.opened(baskets=record.shape.kind == "baskets") as source:
            reading.read(source.batches(selection_for(record, source)))
        require_unique_keys(tree, reading)
    if record.shape.tracks_rows:
        return _keyed(tree, found, reading, only_new)
    with tree.reading() as access:
        name = Recognition(access, found, reading).name()
    last = last_mark(tree, name)
    start_row = last.get("rows", 0)
    # An older, shorter copy of the source must not take away the labels of its later rows.
    is_older_copy = name != found.name and start_row > reading.n_rows
    mark = last if is_older_copy else {"rows": reading.n_rows, "digest": reading.digest}
    if is_older_copy:
        start_row = reading.n_rows
    elif not only_new or reading.digests_at([start_row]).get(start_row) != last.get("digest"):
        start_row = 0
    rows = reading
    return Coverage(
        name,
        lambda: rows.batches(start=start_row),
        reading.n_rows - start_row,
        mark,
        replacing=not start_row,
        first_row=start_row,
        may_overlap=bool(record.shape.keys),
    )


def _past_cursor(
    tree: OpenTree, found: Input, reading: Reading, start: CursorState, only_new: bool
) -> Coverage:
    """Labels keep a cursor mark of their own, so a kill between ingest and label loses none."""
    record = tree.record
    last = last_mark(tree, found.name) if only_new else {}
    if "cursor" in last:
        start = replace(CursorState(**last["cursor"]), lookback=start.lookback)
    with found.opened(baskets=record.shape.kind == "baskets") as source:
        assert isinstance(source, TableSource)
        follower = Follower(source, selection_for(record, source), start, audited=False)
        reading.read(
            batch for batch, _ in follower.steps(default_batch_size(record.shape)) if batch
        )
    require_unique_keys(tree, reading)
    first_row = last.get("rows", 0)
    mark = {"rows": first_row + reading.n_rows, "cursor": follower.state.to_json()}
    return Coverage(found.name, reading.batches, reading.n_rows, mark, not last, first_row)


def _keyed(tree: OpenTree, found: Input, reading: Reading, only_new: bool) -> Coverage:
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
    batches = unlabelled if only_new else reading.batches
    return Coverage(
        name, batches, reading.n_rows, {}, is_snapshot and not only_new, may_overlap=True
    )
