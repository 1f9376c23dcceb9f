"""Recognising a source by its rows, whatever it is called and however it is saved."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from birchdb.changes.digests import Opening
from birchdb.changes.inputs import Input
from birchdb.changes.parsed import ParsedRows
from birchdb.errors import SourceError
from birchdb.store import marks
from birchdb.store.marks import Content, Ledger, Mark


def _order(content: Content) -> tuple[int, ...]:
    return tuple(content.column_order or ())


class Recognition:
    """How the rows just read relate to the sources that the tree has seen."""

    def __init__(
        self, ledger: Ledger, found: Input, rows: ParsedRows, *, as_new: bool | None = False
    ) -> None:
        self._input = found
        self._rows = rows
        self._as_new = as_new
        self._marks, self._contents, self._latest = ledger.marks, ledger.contents, ledger.latest
        self._namesakes = {
            mark.source
            for mark in self._marks.values()
            if found.address and found.name in (mark.source, mark.path)
        }
        self._twins = {
            mark.source
            for mark in self._marks.values()
            if rows.opening and mark.opening == rows.opening
        }
        # Only a source that opens as this one does can be part of it.
        possible = [
            content
            for content in self._contents
            if not content.is_distinctive
            or content.source in self._twins | self._namesakes
            or not self._marks[content.source].opening
        ]
        lengths: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for content in possible:
            lengths[_order(content)] += [content.n_rows, content.n_rows - bool(content.open_end)]
        self._digests = {
            order: rows.digests_in_order(order, ends) if order else rows.digests_at(ends)
            for order, ends in lengths.items()
        }
        self._prefix = max(filter(self._begins_with, possible), key=self._rank, default=None)
        self._completed = next(filter(self._completes, self._latest.values()), None)

    def _rank(self, content: Content) -> tuple[int, bool, bool]:
        has_same_bytes = content.bytes_digest == self._input.file_print[1]
        return content.n_rows, has_same_bytes, content.source in self._namesakes

    def _begins_with(self, content: Content) -> bool:
        if self._digests[_order(content)].get(content.n_rows) != content.rows_digest:
            return False
        if content.is_distinctive:
            return True
        # A few rows can agree by chance, so they need the name or the bytes to agree too.
        is_whole = content.n_rows == self._rows.n_rows
        if not (is_whole or content is self._latest[content.source]):
            return False
        if self._input.path is None:
            return content.source in self._namesakes or (is_whole and not self._input.address)
        is_namesake = content.source in self._namesakes and not self._as_new
        return is_namesake or self._input.begins_with(content)

    def _completes(self, content: Content) -> bool:
        """Whether the file was caught in the middle of a line, which is now whole."""
        digests = self._digests.get(_order(content), {})
        return bool(
            content.open_end
            and digests.get(content.n_rows) != content.rows_digest
            and digests.get(content.n_rows - 1, "") == content.open_end["digest"]
            and self._input.begins_with(content)
        )

    @property
    def half_row(self) -> dict[str, Any] | None:
        """What was counted of a line that has since been finished."""
        content = self._completed
        is_counted = content and self._marks[content.source].rows_done >= content.n_rows
        return content.open_end if content and is_counted else None

    @property
    def known_source(self) -> str | None:
        """The source of which this is an edition, old or new."""
        if self._completed:
            return self._completed.source
        prefix = self._prefix
        if prefix and (prefix is self._latest[prefix.source] or prefix.n_rows == self._rows.n_rows):
            return prefix.source
        return None

    def relatives(self) -> list[tuple[Mark, Content]]:
        """All that the verdict on these rows rests on."""
        sources = {self.known_source, *self._namesakes, *self._twins}
        return [(self._marks[c.source], c) for c in self._contents if c.source in sources]

    def is_earlier_edition(self) -> bool:
        source = self.known_source
        return source is not None and self._latest[source].n_rows > self._rows.n_rows

    def name(self) -> str:
        """What labels call these rows."""
        found = self._input
        made_up = f"{found.name} {self._rows.digest[:12]}".strip()
        return self.known_source or (found.name if found.address else made_up)

    def mark(self) -> Mark:
        mark = self._mark()
        if not self._as_new and 0 < mark.rows_done < self._rows.n_rows:
            self._require_new_tail(mark)
        return mark

    def _require_new_tail(self, mark: Mark) -> None:
        """Sources that were counted one by one, and come back joined, only look like growth."""
        others: dict[str | None, str] = {
            each.opening: name for name, each in self._marks.items() if each.opening
        }
        others.pop(self._rows.opening, None)
        tail = Opening()
        if others and mark.rows_done >= self._rows.first_row:
            tail.update(next(self._rows.batches(start=mark.rows_done)))
        if tail.digest in others:
            raise SourceError(
                f"from row {mark.rows_done + 1:,}, {self._input.name} repeats the rows of "
                f"{others[tail.digest]}, which are counted. If they are new, pass --as-new"
            )

    def _mark(self) -> Mark:
        found, opening = self._input, self._rows.opening
        path = found.name if found.address else None
        if source := self.known_source:
            mark = self._marks[source]
            if self._completed:
                done = min(mark.rows_done, self._completed.n_rows - 1)
                mark = replace(mark, rows_done=done, opening=opening)
            return replace(mark, path=path or mark.path, opening=mark.opening or opening)
        if self._rows.n_rows and not self._as_new:
            self._require_new()
        prefix = self._prefix
        shared = min(prefix.n_rows, self._marks[prefix.source].rows_done) if prefix else 0
        return Mark(marks.free_name(self.name(), self._marks), path, shared, opening=opening)

    def _require_new(self) -> None:
        found = self._input
        if self._namesakes:
            what = "was rewritten: it no longer begins with the rows already counted"
        elif self._twins:
            what = (
                f"begins like {min(self._twins)}, but does not hold all its counted rows in order"
            )
        else:
            return
        how = "--key or --cursor" if found.table else "--key"
        raise SourceError(
            f"{found.name} {what}, and without a key those cannot be told apart. If all its rows "
            f"are new, pass --as-new; to follow changes, load it into a new tree with {how}; or "
            "drop the tree and start again"
        )

    def edition(self, source: str) -> int:
        if self._completed:
            return self._completed.edition
        if self.known_source and self._prefix and self._prefix.n_rows == self._rows.n_rows:
            return self._prefix.edition
        return self._latest[source].edition + 1 if source in self._latest else 1
