"""Labels for any rows, by the published run. Nothing is written."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from birchdb.arrays import Ints
from birchdb.changes.inputs import Input
from birchdb.changes.parsed import ParsedRows
from birchdb.compiled.threads import map_ranges
from birchdb.encoding.encoder import Encoder
from birchdb.encoding.plan import has_columns, is_bare_matrix, selection_for
from birchdb.handle.open_tree import OpenTree
from birchdb.labels.stage import label_batch
from birchdb.methods.models.interface import Model
from birchdb.methods.models.prototypes import NearestPrototype
from birchdb.methods.shared.nearest import rows_per_task
from birchdb.runs.models import load_model
from birchdb.sources.interface import Batch
from birchdb.sources.open import as_matrix
from birchdb.store.layout import LABEL_FIELDS

# Past this, or at NaN, the full reader takes over: it skips, fills or says what is wrong.
_SUSPECT_DISTANCE = 1e50
_NARROW = 16
_LEAST_PIECE = 4096  # Rows enough to pay for preparing the model again.


@dataclass
class Predictor:
    """Keeps the model between calls, for as long as its run is the published one."""

    tree: OpenTree
    _loaded: tuple[int, Model] | None = None

    def model(self) -> tuple[int, Model]:
        loaded = self._loaded
        with self.tree.reading() as access:
            if loaded is None or loaded[0] != access.record.run_id:
                run = access.published_run()
                self._loaded = loaded = run.run_id, load_model(access, run)
        return loaded

    def ids_of_matrix(self, data: Any) -> Ints | None:
        """The quick way, for an array of plain numbers. None where it does not apply."""
        if not isinstance(data, np.ndarray) or data.dtype.kind not in "fiu":
            return None
        _, model = self.model()
        if not is_bare_matrix(self.tree.record.shape, data):
            return None
        assert isinstance(model, NearestPrototype)
        points = as_matrix(data)
        ids = np.empty(len(points), np.int64)

        def is_plain(start: int, stop: int) -> bool:
            index, distances = model.nearest(points[start:stop])
            ids[start:stop] = model.ids_of(index)
            return bool(distances.max() < _SUSPECT_DISTANCE)

        # In pieces, what is only needed in passing stays in the processor's cache.
        piece = rows_per_task(*model.prototypes.shape)
        if points.shape[1] > _NARROW or piece < _LEAST_PIECE:
            piece = max(len(points), 1)
        return ids if all(map_ranges(is_plain, len(points), piece)) else None

    def columns(self, found: Input, *, keys: bool = True) -> Iterator[dict[str, Any]]:
        """The columns of TREE_labels, in at least one part.

        With keys, which is for printing, the whole source is checked before the first part.
        """
        run_id, model = self.model()
        layout = self.tree.record.shape
        with closing(self._batches(found, keys)) as batches:
            position = 0
            for batch in batches:
                names = [key.field for key in layout.keys]
                identity: list[Any] = batch.keys
                if not batch.keys:
                    names = ["source", "row_number"]
                    identity = [found.name, position + 1 + np.arange(len(batch))]
                position += len(batch)
                answers = [*label_batch(model, layout, batch), run_id]
                yield dict(zip([*names, *LABEL_FIELDS], [*identity, *answers], strict=True))

    def _batches(self, found: Input, keys: bool) -> Generator[Batch, None, None]:
        record, position = self.tree.record, 0
        encoder = Encoder.stored(record, found.name)
        with closing(ParsedRows(encoder, digested=False)) as reading:
            with found.opened(baskets=record.shape.kind == "baskets") as source:
                has_keys = keys and has_columns(source, [key.name for key in record.shape.keys])
                batches = source.batches(selection_for(record, source, keys=has_keys))
                if keys or (encoder.missing == "mean" and encoder.means is None):
                    reading.read(batches)
                for batch in batches:  # Unless they have gone into the spool.
                    yield encoder.filled(encoder.checked(batch, position)[0])
                    position += len(batch)
            if not position:
                yield from reading.batches() if reading.n_rows else [encoder.no_rows()]
