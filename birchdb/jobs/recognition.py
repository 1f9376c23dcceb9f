"""Recognising a source by its rows, whatever it is called and however it is saved."""

from dataclasses import replace

from birchdb.errors import SourceError
from birchdb.jobs.inputs import Input
from birchdb.jobs.open_tree import Access
from birchdb.jobs.reading import Reading
from birchdb.store import marks
from birchdb.store.marks import Content, Mark


class Recognition:
    """How the rows just read relate to the sources that the tree has seen."""

    def __init__(self, access: Access, found: Input, reading: Reading) -> None:
        self._input = found
        self._reading = reading
        self._marks = {mark.source: mark for mark in marks.all_marks(access.tx, access.tree_id)}
        self._contents = marks.all_contents(access.tx, access.tree_id)
        self._latest = {content.source: content for content in self._contents}
        self._namesakes = {
            mark.source
            for mark in self._marks.values()
            if found.address and found.name in (mark.source, mark.path)
        }
        unfinished = [content.n_rows - 1 for content in self._contents if content.open_end]
        self._digests = reading.digests_at([c.n_rows for c in self._contents] + unfinished)
        self.prefix = max(filter(self._begins_with, self._contents), key=self._rank, default=None)
        self.completed = next(filter(self._completes, self._latest.values()), None)

    def _rank(self, content: Content) -> tuple[int, bool]:
        return content.n_rows, content.source in self._namesakes

    def _begins_with(self, content: Content) -> bool:
        if self._digests.get(content.n_rows) != content.rows_digest:
            return False
        # A few rows can agree by chance, so they need the name or the bytes to agree too.
        is_whole_frame = self._input.path is None and content.n_rows == self._reading.n_rows
        return (
            content.is_distinctive
            or content.source in self._namesakes
            or (is_whole_frame and not self._input.address)
            or self._input.begins_with(content.n_bytes, content.bytes_digest)
        )

    def _completes(self, content: Content) -> bool:
        """Whether the file was caught in the middle of a line, which is now whole."""
        return bool(
            content.open_end
            and not self._begins_with(content)
            and self._digests.get(content.n_rows - 1, "") == content.open_end["digest"]
            and self._input.begins_with(content.n_bytes, content.bytes_digest)
        )

    @property
    def known_source(self) -> str | None:
        """The source of which this is an edition, old or new."""
        if self.completed:
            return self.completed.source
        prefix = self.prefix
        if prefix and (
            prefix is self._latest[prefix.source] or prefix.n_rows == self._reading.n_rows
        ):
            return prefix.source
        return None

    def name(self) -> str:
        """What labels call these rows."""
        if self.known_source:
            return self.known_source
        return (
            self._input.name
            if self._input.address
            else f"{self._input.name} {self._reading.digest[:12]}"
        )

    def mark(self, as_new: bool | None) -> Mark:
        found = self._input
        if source := self.known_source:
            mark = self._marks[source]
            if self.completed:
                mark = replace(mark, rows_done=min(mark.rows_done, self.completed.n_rows - 1))
            return replace(mark, path=found.name) if found.address else mark
        if self._namesakes and self._reading.n_rows and not as_new:
            raise SourceError(
                f"{found.name} was rewritten: it no longer begins with the rows already counted, "
                "and without a key those cannot be found to take back. If all its rows are new, "
                "pass --as-new; to follow changes, load it into a new tree with --key; or drop "
                "the tree and start again"
            )
        name = self.name()
        source = next(
            candidate
            for number in range(1, len(self._marks) + 2)
            if (candidate := name if number == 1 else f"{name} ({number})") not in self._marks
        )
        shared_rows = self.prefix.n_rows if self.prefix else 0
        return Mark(source, found.name if found.address else None, shared_rows)

    def edition(self, source: str) -> int:
        if self.completed:
            return self.completed.edition
        if self.known_source and self.prefix and self.prefix.n_rows == self._reading.n_rows:
            return self.prefix.edition
        return self._latest[source].edition + 1 if source in self._latest else 1
