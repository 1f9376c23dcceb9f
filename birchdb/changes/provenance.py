"""The sources that a merged tree has counted, so that its new home never counts them again."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from birchdb.changes.append.merging import carry_records
from birchdb.changes.cursor.recognition import have_same_rows
from birchdb.changes.inputs import table_label
from birchdb.errors import ConflictError, SourceError
from birchdb.handle.open_tree import Access, Writer
from birchdb.store import bands, marks
from birchdb.store.marks import KEYED_ROWS, Mark
from birchdb.store.records import RecordStore
from birchdb.store.source_tables import table_name

_TABLE_LABEL = re.compile(
    r"((?:table|query) .*?)(?: in (/.*|postgresql://.*|:memory:))?", re.DOTALL
)


@dataclass(frozen=True)
class Provenance:
    """`origin` and `home` are the trees' databases. A table's name depends on which reads it."""

    source: Access
    origin: str
    writer: Writer
    home: str

    def stored_source(self) -> dict[str, Any]:
        """A table that lay beside the old tree is read from there, unless it has moved along."""
        stored = self.source.record.source
        address = stored.get("address", {})
        if not address.keys() & {"table", "query"}:
            return stored
        moved = {name: address[name] for name in address if name != "source_db"}
        moved |= self._elsewhere(address.get("source_db"))
        if address.keys() == {"table"}:
            with suppress(SourceError):
                if table_name(self.writer.tx, address["table"], self.home) == address["table"]:
                    moved = {"table": address["table"]}
        logging.getLogger("birchdb").info(f"from now on, `run` reads {table_label(moved)}")
        return {**stored, "address": moved, "name": table_label(moved)}

    def readdress_marks(self) -> None:
        """A moved tree's marks keep their names, and answer to a table's old address as well."""
        for mark in _counted(self.source):
            if _TABLE_LABEL.fullmatch(mark.source):
                self._save(replace(mark, path=self._place(mark)))

    def require_no_shared_source(self) -> None:
        ours = set(_prints(self.writer))
        for evidence, name in _prints(self.source).items():
            if evidence in ours:
                raise self._shared(name)
        counted = _counted(self.writer)
        for mark in _counted(self.source):
            places = {self._place(mark), self._from_home(mark.source)}
            for other in counted:
                if places & {other.source, other.path} and not _are_different_files(mark, other):
                    raise self._shared(mark.source)
                if have_same_rows((self.source, mark), (self.writer, other)):
                    raise self._shared(mark.source)

    def carry_marks(self, positions: list[int]) -> None:
        """`positions` says where each of the new home's features was."""
        source, writer = self.source, self.writer
        taken = {mark.source for mark in marks.all_marks(writer.tx, writer.tree_id)}
        names, places = {}, {was: now for now, was in enumerate(positions)}
        for mark in _counted(source):
            name = self._from_home(mark.source)
            names[mark.source] = name + f" ({source.record.uid[:8]})" * (name in taken)
            path = self._place(mark) if mark.path or mark.cursor else None
            self._save(replace(mark, source=names[mark.source], path=path))
            for band in bands.band_numbers(source.tx, source.tree_id, mark.source):
                hashes = bands.read_band(source.tx, source.tree_id, mark.source, band)
                bands.save_band(writer.tx, writer.tree_id, names[mark.source], band, hashes)
        for content in marks.all_contents(source.tx, source.tree_id):
            if content.source not in names:
                continue
            if end := content.open_end:
                rows: Any = end["values"]
                end = {**end, "values": [[row[place] for place in positions] for row in rows]}
            unchanged = list(range(len(positions)))
            order = [places[place] for place in content.column_order or unchanged]
            carried = replace(
                content,
                source=names[content.source],
                open_end=end,
                column_order=None if order == unchanged else order,
            )
            marks.save_content(writer.tx, writer.tree_id, carried)

    def carry_records(self, positions: list[int]) -> None:
        """Marks are set against records by where they were read, since nothing else compares."""
        source, writer = self.source, self.writer
        theirs = [place.path for place in RecordStore(source.tx, source.tree_id).places()]
        ours = {place.path for place in RecordStore(writer.tx, writer.tree_id).places()}
        marked = {name for mark in _counted(writer) for name in (mark.source, mark.path)}
        for name in {*map(self._from_home, theirs)} & marked | ours & {
            *map(self._place, _counted(source))
        }:
            raise self._shared(str(name))
        if shared := carry_records(self.source, self.writer, positions):
            raise self._shared(shared)

    def _place(self, mark: Mark) -> str:
        """Where a mark's source was last read, as the new home names it."""
        is_stored = mark.source == self.source.record.source.get("name")
        return self._from_home(mark.source if is_stored else mark.path or mark.source)

    def _from_home(self, name: str) -> str:
        match = _TABLE_LABEL.fullmatch(name)
        return " in ".join([match[1], *self._elsewhere(match[2]).values()]) if match else name

    def _elsewhere(self, database: str | None) -> dict[str, str]:
        database = database or self.origin
        return {} if database == self.home else {"source_db": database}

    def _save(self, mark: Mark) -> None:
        marks.save_mark(self.writer.tx, self.writer.tree_id, mark)

    def _shared(self, name: str) -> ConflictError:
        return ConflictError(
            f"trees {self.source.record.name!r} and {self.writer.record.name!r} have both read "
            f"{name}, whose rows would count twice; ingest the sources into one tree instead"
        )


def _counted(access: Access) -> list[Mark]:
    every = marks.all_marks(access.tx, access.tree_id)
    return [mark for mark in every if mark.source != KEYED_ROWS and mark.rows_done]


def _are_different_files(one: Mark, other: Mark) -> bool:
    """A file can be written anew under its old name. A table that begins otherwise may only
    have lost its oldest rows."""
    is_file = not _TABLE_LABEL.fullmatch(one.source)
    return is_file and None not in (one.opening, other.opening) and one.opening != other.opening


def _prints(access: Access) -> dict[str, str]:
    """The digests that identify the tree's sources whatever they are called, with their names."""
    counted = _counted(access)
    names = {mark.source for mark in counted}
    return {mark.opening: mark.source for mark in counted if mark.opening} | {
        content.bytes_digest: content.source
        for content in marks.all_contents(access.tx, access.tree_id)
        if content.bytes_digest and content.source in names
    }
