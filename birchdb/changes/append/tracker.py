"""Sources without per-row state, recognised by their content: each row counts once."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import orjson

from birchdb.changes.append.recognition import Recognition
from birchdb.changes.change import Change
from birchdb.changes.inputs import Input
from birchdb.changes.keyed.comparison import require_unique_keys
from birchdb.changes.load import Load
from birchdb.changes.parsed import ParsedRows, numbered, read_whole
from birchdb.changes.tracker import OvertakenError, PositionOf, Span, Work
from birchdb.encoding.encoder import counted
from birchdb.encoding.kinds import find_kind
from birchdb.errors import SourceError
from birchdb.handle.open_tree import OpenTree, Writer
from birchdb.sources.interface import Batch
from birchdb.store import marks
from birchdb.store.marks import Content, Ledger, Mark
from birchdb.store.rows import cells_from_json

_SMALL_BUDGET = 20_000


@dataclass
class AppendTracker:
    tree: OpenTree
    cleanup: ExitStack
    found: Input
    _rows: ParsedRows | None = None

    def changes(self, load: Load) -> Iterator[Change]:
        self.found.look_again()
        ledger = self._ledger()
        self._rows = rows = self._read(load, ledger)
        require_unique_keys(rows)
        recognition = Recognition(ledger, self.found, rows, as_new=load.options.as_new)
        mark, half_row = recognition.mark(), recognition.half_row
        content = Content(
            mark.source,
            recognition.edition(mark.source),
            rows.n_rows,
            rows.digest,
            rows.is_distinctive,
            self.found.file_print[0],
            self.found.file_print[1],
            self._open_end(rows),
        )

        @contextmanager
        def register(writer: Writer) -> Iterator[None]:
            now = Recognition(Ledger.read(writer.tx, writer.tree_id), self.found, rows)
            if now.relatives() != recognition.relatives():
                raise OvertakenError
            yield
            if rows.n_rows:
                marks.save_mark(writer.tx, writer.tree_id, mark)
                marks.save_content(writer.tx, writer.tree_id, content)

        load.n_due = max(rows.n_rows - mark.rows_done, 0)
        yield Change(register, removed=[self._half_row(half_row)] if half_row else ())
        size = _rows_per_commit(load)
        for start in range(mark.rows_done, rows.n_rows, size):
            stop = min(start + size, rows.n_rows)
            move = partial(_advance, replace(mark, rows_done=start), stop, content)
            yield Change(move, rows.batches(start=start, stop=stop))

    def since(self, position_of: PositionOf, work: Work) -> Iterator[Span]:
        if not (rows := self._rows):
            rows = self._rows = read_whole(self.tree, self.found, self.cleanup)
            require_unique_keys(rows)
        recognition = Recognition(self._ledger(), self.found, rows)
        name = recognition.name()
        last = position_of(name) or {}
        # An older copy, or a file caught empty, must not take away the labels of the later rows.
        if not rows.n_rows or recognition.is_earlier_edition():
            return
        start = last.get("rows", 0)
        if rows.digests_at([start]).get(start) != last.get("digest"):
            start = 0
        if start < rows.first_row:
            self._rows = None
            yield from self.since(position_of, work)
            return
        position = {"rows": rows.n_rows, "digest": rows.digest}
        results = work(numbered(rows.batches(start=start), start))
        has_keys = bool(self.tree.record.shape.keys)
        yield Span(name, results, rows.n_rows - start, position, not start, has_keys)

    def _ledger(self) -> Ledger:
        if not self.tree.is_stored:
            return Ledger({}, [])
        with self.tree.reading() as access:
            return Ledger.read(access.tx, access.tree_id)

    def _read(self, load: Load, ledger: Ledger) -> ParsedRows:
        """Of a file that has grown, only the tail; and if its last line is unfinished, not that."""
        found = self.found
        earlier = found.longest_beginning(ledger.latest.values())
        beginnings: list[Content | None] = [None]
        # Keys must be compared with all the others, and a half row is read again.
        is_whole = earlier and ledger.is_counted(earlier) and not earlier.open_end
        can_go_on = earlier and is_whole and earlier.is_distinctive and not earlier.column_order
        if can_go_on and not self.tree.record.shape.keys:
            beginnings.insert(0, earlier)
        for after in beginnings:
            try:
                return self._parse(load, ledger, after)
            except SourceError as error:
                fault = error
            if (earlier or found.has_changed()) and found.ends_mid_line():
                with suppress(SourceError), found.without_last_line():
                    rows = self._parse(load, ledger, after)
                    logging.getLogger("birchdb").warning(
                        "the last line of %s is unfinished; the next run will read it", found.name
                    )
                    return rows
        raise fault

    def _parse(self, load: Load, ledger: Ledger, after: Content | None) -> ParsedRows:
        with load.opened(self.found, (after and after.n_bytes) or 0) as source:
            rows = self.cleanup.enter_context(ParsedRows(load.encoder))
            if after:
                rows.clear(after, ledger.marks[after.source].opening)
            rows.read(source.batches(load.plan.selection))
        load.accept(rows, rows.n_rows - rows.first_row)
        self.found.require_unchanged()
        return rows

    def _open_end(self, rows: ParsedRows) -> dict[str, object] | None:
        """The last row of a file that does not end its line: a writer may be in its middle."""
        if rows.n_rows == rows.first_row or not self.found.ends_mid_line():
            return None
        before = rows.n_rows - 1
        last = counted(rows.encoder.layout, next(rows.batches(start=before)))
        return {
            "digest": rows.digests_at([before]).get(before, ""),
            "values": orjson.loads(orjson.dumps(last.values.tolist())),
            "weights": None if last.weights is None else last.weights.tolist(),
        }

    def _half_row(self, end: dict[str, list[float]]) -> Batch:
        layout = self.tree.record.shape
        values = cells_from_json(list(map(orjson.dumps, end["values"])), layout.width)
        weights = np.array(end["weights"]) if end["weights"] else None
        return Batch(values.astype(find_kind(layout.kind).DTYPE), [], weights)


def _rows_per_commit(load: Load) -> int:
    """More where they are quick to add, so that the writer lock is still held briefly."""
    budget = load.plan.settings.max_entries
    is_quick = load.plan.layout.is_numeric and budget and budget <= _SMALL_BUDGET
    return load.rows_per_commit * (4 if is_quick and not load.options.batch_size else 1)


@contextmanager
def _advance(mark: Mark, stop: int, content: Content, writer: Writer) -> Iterator[None]:
    tx, tree_id = writer.tx, writer.tree_id
    stored = marks.find_mark(tx, tree_id, mark.source)
    is_half_row_gone = content.open_end and content not in marks.all_contents(tx, tree_id)
    if stored.rows_done != mark.rows_done or is_half_row_gone:
        raise OvertakenError
    yield
    marks.save_mark(tx, tree_id, replace(stored, rows_done=stop))
