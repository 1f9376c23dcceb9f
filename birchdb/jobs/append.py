"""Sources without per-row state, recognised by their content: each row counts once."""

from dataclasses import replace

import numpy as np

from birchdb.errors import SourceError
from birchdb.jobs.loading import Load, require_unique_keys
from birchdb.jobs.open_tree import Writer
from birchdb.jobs.reading import only, usable
from birchdb.jobs.recognition import Recognition
from birchdb.progress import track
from birchdb.sources.interface import Source
from birchdb.store import marks
from birchdb.store.marks import Content, Mark


class Append:
    """First `read`, while the source is open; then `apply`."""

    def __init__(self, load: Load) -> None:
        self._load = load

    def read(self, source: Source) -> None:
        self._load.reading.read(source.batches(self._load.plan.selection))

    def apply(self, *, dry_run: bool) -> None:
        load = self._load
        tree, reading = load.tree, load.reading
        load.require_enough_values(reading.n_rows)
        require_unique_keys(tree, reading)
        if dry_run:
            start = 0
            if tree.is_stored:
                with tree.reading() as access:
                    start = (
                        Recognition(access, load.input, reading).mark(load.options.as_new).rows_done
                    )
            for batch in reading.batches(start=start):
                load.append(None, batch)
            return
        with load.commits() as begin:
            with begin() as writer:
                mark = _register(load, writer)
            position = mark.rows_done
            with track("Adding rows", max(reading.n_rows - position, 0)) as advance:
                for batch in reading.batches(load.options.batch_size, position):
                    with begin() as writer:
                        # Another job on the same source may have come further in the meantime.
                        mark = marks.find_mark(writer.tx, writer.tree_id, mark.source)
                        unseen = batch[max(mark.rows_done - position, 0) :]
                        position += len(batch)
                        if len(unseen):
                            load.append(writer, unseen)
                            marks.save_mark(
                                writer.tx, writer.tree_id, replace(mark, rows_done=position)
                            )
                    advance(len(batch))


def _register(load: Load, writer: Writer) -> Mark:
    """Store what the source now holds, before any of its new rows are counted."""
    reading, tx, tree_id = load.reading, writer.tx, writer.tree_id
    if marks.find_mark(tx, tree_id, load.input.name).cursor:
        raise SourceError(f"{load.input.name} is followed by a cursor; pass the same --cursor")
    recognition = Recognition(writer, load.input, reading)
    mark = recognition.mark(load.options.as_new)
    if not reading.n_rows:
        return mark
    completed = recognition.completed
    if completed and marks.find_mark(tx, tree_id, mark.source).rows_done >= completed.n_rows:
        _take_back(load, writer, completed)
    marks.save_mark(tx, tree_id, mark)
    n_bytes, bytes_digest = load.input.settled_print()
    content = Content(
        mark.source,
        recognition.edition(mark.source),
        reading.n_rows,
        reading.digest,
        reading.is_distinctive,
        n_bytes,
        bytes_digest,
        _open_end(load),
    )
    marks.save_content(tx, tree_id, content)
    return mark


def _open_end(load: Load) -> dict[str, object] | None:
    """The last row of a file that does not end its line: a writer may be in the middle of it."""
    if not load.input.ends_mid_line() or load.plan.layout.kind == "baskets":
        return None
    reading = load.reading
    last = next(reading.batches(start=reading.n_rows - 1))
    counted = only(last, usable(load.plan.layout, last))
    return {
        "digest": reading.digests_at([reading.n_rows - 1]).get(reading.n_rows - 1, ""),
        "values": counted.values.tolist(),
        "weights": None if counted.weights is None else counted.weights.tolist(),
    }


def _take_back(load: Load, writer: Writer, content: Content) -> None:
    assert content.open_end
    values, weights = content.open_end["values"], content.open_end["weights"]
    if values:
        row = np.array(values, float if load.plan.layout.is_numeric else object)
        with writer.summary() as summary:
            summary.forget_values(row, weights and np.array(weights))
        load.tally(writer, deleted=1)
