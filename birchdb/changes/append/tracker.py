"""Sources without per-row state, recognised by their content: each row counts once."""

from dataclasses import replace

import numpy as np
import orjson

from birchdb.changes.append.recognition import Recognition
from birchdb.changes.keyed.comparison import require_unique_keys
from birchdb.changes.load import Load, OvertakenError
from birchdb.encoding.encoder import only, usable
from birchdb.handle.open_tree import Access, Writer
from birchdb.progress import track
from birchdb.sources.interface import Source
from birchdb.store import marks
from birchdb.store.marks import Content, Mark
from birchdb.store.rows import cells_from_json

_SMALL_BUDGET = 20_000


class Append:
    """First `read`, while the source is open; then `apply`."""

    def __init__(self, load: Load, known: list[Content]) -> None:
        self._load = load
        self._known = known  # What the tree had seen before the source was looked at.

    def read(self, source: Source) -> None:
        load, reading = self._load, self._load.reading
        reading.read(source.batches(load.plan.selection))
        load.require_enough_values(reading.n_rows - reading.first_row)

    def apply(self, *, dry_run: bool) -> None:
        load = self._load
        require_unique_keys(load.reading)
        if dry_run:
            self._rehearse()
            return
        n_rows = load.reading.n_rows
        with load.commits() as begin:
            with begin() as writer:
                mark, content = self._register(writer)
            with track("Adding rows", max(n_rows - mark.rows_done, 0)) as advance:
                while mark.rows_done < n_rows:
                    with begin() as writer:
                        mark = self._add_more(writer, content)
                    advance(self._rows_per_commit)

    @property
    def _rows_per_commit(self) -> int:
        """More where they are quick to add, so that the writer lock is still held briefly."""
        load = self._load
        budget = load.plan.settings.max_entries
        is_quick = load.plan.layout.is_numeric and budget and budget <= _SMALL_BUDGET
        return load.rows_per_commit * (4 if is_quick and not load.options.batch_size else 1)

    def _rehearse(self) -> None:
        load, start = self._load, 0
        if load.tree.is_stored:
            with load.tree.reading() as access:
                recognition, mark = self._recognise(access)
            start = mark.rows_done
            if recognition.half_row:
                load.tally(None, deleted=len(recognition.half_row["values"]))
        load.append(None, load.reading.batches(start=start))

    def _recognise(self, access: Access) -> tuple[Recognition, Mark]:
        load = self._load
        recognition = Recognition(access, load.input, load.reading, as_new=load.options.as_new)
        if not recognition.known_source and any(
            content not in self._known for content in recognition.lookalikes()
        ):
            raise OvertakenError
        return recognition, recognition.mark()

    def _register(self, writer: Writer) -> tuple[Mark, Content]:
        """Store what the source now holds, before any of its new rows are counted."""
        load, reading = self._load, self._load.reading
        recognition, mark = self._recognise(writer)
        n_bytes, bytes_digest = load.input.file_print
        content = Content(
            mark.source,
            recognition.edition(mark.source),
            reading.n_rows,
            reading.digest,
            reading.is_distinctive,
            n_bytes,
            bytes_digest,
            self._open_end(),
        )
        if reading.n_rows:
            if recognition.half_row:
                self._take_back(writer, **recognition.half_row)
            marks.save_mark(writer.tx, writer.tree_id, mark)
            marks.save_content(writer.tx, writer.tree_id, content)
        return mark, content

    def _add_more(self, writer: Writer, content: Content) -> Mark:
        """From the stored mark, since another job on the same source may have moved it."""
        load, tx, tree_id = self._load, writer.tx, writer.tree_id
        mark = marks.find_mark(tx, tree_id, content.source)
        stop = min(mark.rows_done + self._rows_per_commit, content.n_rows)
        if stop <= mark.rows_done:
            return mark
        ends_in_half_row = stop == content.n_rows and content.open_end
        if ends_in_half_row and content not in marks.all_contents(tx, tree_id):
            raise OvertakenError
        load.append(writer, load.reading.batches(start=mark.rows_done, stop=stop))
        mark = replace(mark, rows_done=stop)
        marks.save_mark(tx, tree_id, mark)
        return mark

    def _open_end(self) -> dict[str, object] | None:
        """The last row of a file that does not end its line: a writer may be in its middle."""
        load, reading = self._load, self._load.reading
        if reading.n_rows == reading.first_row or not load.input.ends_mid_line():
            return None
        before = reading.n_rows - 1
        last = next(reading.batches(start=before))
        counted = only(last, usable(load.plan.layout, last))
        return {
            "digest": reading.digests_at([before]).get(before, ""),
            "values": orjson.loads(orjson.dumps(counted.values.tolist())),
            "weights": None if counted.weights is None else counted.weights.tolist(),
        }

    def _take_back(
        self, writer: Writer, values: list[object], weights: list[float] | None, digest: str
    ) -> None:
        layout = self._load.plan.layout
        if values:
            row = cells_from_json([orjson.dumps(values[0])], layout.width)
            with writer.summary() as summary:
                summary.forget_values(
                    row.astype(float) if layout.is_numeric else row, weights and np.array(weights)
                )
            self._load.tally(writer, deleted=1)
