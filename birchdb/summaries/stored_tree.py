"""The CF-tree that a writer changes: it takes rows, and stores each change of its encoding."""

from contextlib import ExitStack

import numpy as np

from birchdb.arrays import Floats, Ints
from birchdb.cf.cells import ID
from birchdb.cf.features import Features
from birchdb.encoding.encoded_tree import EncodedTree
from birchdb.store.pages import page_reads
from birchdb.store.pages.pager import Pager
from birchdb.summaries.interface import TreeWriter
from birchdb.tree.engine import CFTree


class StoredTree(EncodedTree):
    """Closing `unwritten` writes it back."""

    def __init__(self, writer: TreeWriter, unwritten: ExitStack) -> None:
        self._writer, self._unwritten = writer, unwritten
        super().__init__(self._open(), writer.encoding, writer.words)

    def _open(self) -> CFTree:
        writer, settings = self._writer, self._writer.record.settings
        assert settings
        if writer.pager is None or writer.pager.settings != settings:
            writer.pager = Pager(writer.tree_id, settings, writer.cache_mb)
        return self._unwritten.enter_context(writer.pager.writing(writer.tx))

    def _begin_again(self) -> None:
        writer, settings = self._writer, self.encoding.shaping(self.tree.settings)
        self._unwritten.close()
        writer.amend(encoding=self.encoding.states, settings=settings)
        page_reads.empty_pages(writer.tx, writer.tree_id, settings)
        writer.pager = None
        self.tree = self._open()

    def add_up_again(self, entry_ids: Ints) -> None:
        """Replace these entries, whose ids ascend, by the sums of their stored rows."""
        self.tree.replace(entry_ids, self._writer.rows.sums(entry_ids, self.encoding.points))

    def _from_rows(self, cells: Floats) -> Features | None:
        if not self._writer.record.shape.tracks_rows:
            return None
        ids, places = np.unique(cells[:, ID].astype(np.int64), return_inverse=True)
        return self._writer.rows.sums(ids, self.encoding.points, are_all=True)[places]
