"""Which source each partition is, among those that the tree has counted."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from birchdb.changes.dask.tasks import Task, Visit
from birchdb.changes.dask.workers import Partition
from birchdb.encoding.encoder import Encoder
from birchdb.store import marks
from birchdb.store.catalog import TreeRecord
from birchdb.store.marks import Content, Ledger, Mark


class PartitionLedger:
    """Read once for all of a job's partitions, which it then meets in order."""

    def __init__(self, ledger: Ledger) -> None:
        self.marks, self.contents, self._latest = ledger.marks, ledger.contents, ledger.latest
        self.is_counted = ledger.is_counted
        self.openings = {mark.opening: name for name, mark in self.marks.items() if mark.opening}
        self.paths = {mark.path for mark in self.marks.values() if mark.path}
        self._by_digest = defaultdict(list)
        for content in self.contents:
            self._by_digest[content.rows_digest].append(content)
        self._names = set(self.marks)
        self._met: set[str] = set()

    def task(
        self, record: TreeRecord, encoder: Encoder, work: Any, done: Iterable[Content]
    ) -> Task:
        done = list(done)
        return Task(
            record,
            encoder,
            work,
            frozenset(content.n_rows for content in self.contents),
            frozenset(content.rows_digest for content in done),
            {content.bytes_digest: content for content in done if content.bytes_digest},
        )

    def known_as(self, partition: Partition, visit: Visit) -> Content | None:
        """The longest stored edition that the partition begins with."""
        for length in sorted(visit.digests, reverse=True):
            for content in self._by_digest.get(visit.digests[length], ()):
                is_whole = length == visit.content.n_rows
                if (is_whole or content is self._latest[content.source]) and self._is_same(
                    partition, visit, content
                ):
                    return content
        return None

    def _is_same(self, partition: Partition, visit: Visit, content: Content) -> bool:
        if partition.path:
            same_place = partition.path in (content.source, self.marks[content.source].path)
            return (
                same_place
                or content.is_distinctive
                or content.bytes_digest == visit.content.bytes_digest
            )
        # Two equal partitions of one collection are both its rows.
        is_whole = content.n_rows == visit.content.n_rows
        return content.source not in self._met and (is_whole or content.is_distinctive)

    def meet(self, partition: Partition, visit: Visit) -> tuple[Mark, Content]:
        """The partition's mark as it stands, and its content under that source's name."""
        known = self.known_as(partition, visit)
        if known:
            mark = self.marks[known.source]
            edition = known.edition + (known.n_rows < visit.content.n_rows)
        else:
            name = partition.path or f"partition {visit.content.rows_digest[:12]}"
            mark = Mark(marks.free_name(name, self._names))
            edition = 1
        self._met.add(mark.source)
        self._names.add(mark.source)
        return mark, replace(visit.content, source=mark.source, edition=edition)

    def is_repeat(self, mark: Mark, content: Content) -> bool:
        """Whether an equal partition of the same collection has been met."""
        equals = {each.source for each in self._by_digest.get(content.rows_digest, ())}
        return bool(equals & (self._met - {mark.source}))

    def note(self, mark: Mark, content: Content) -> None:
        self.marks[mark.source] = mark
        if content.edition >= self._latest.get(content.source, content).edition:
            self._latest[content.source] = content
        self._by_digest[content.rows_digest].append(content)
