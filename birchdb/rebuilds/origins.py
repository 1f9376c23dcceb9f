"""The sources that a rebuild reads, each held still, since it reads them more than once."""

import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from birchdb.changes.again import address_in
from birchdb.changes.inputs import Input, file_input, resolved, with_stored
from birchdb.changes.tracked import tracking
from birchdb.errors import NotFoundError, SourceError
from birchdb.handle.open_tree import OpenTree
from birchdb.options import IngestOptions, ReadingOptions, WorkerOptions
from birchdb.store import marks
from birchdb.store.db.connection import Store
from birchdb.store.db.temporary import held_still
from birchdb.store.records import RecordStore


@dataclass(frozen=True)
class Origin:
    found: Input
    options: IngestOptions  # Those with which the tree has read it, or would.
    scheduler: str | None = None

    @property
    def files(self) -> list[Input]:
        return self.found.files or [self.found]


class _StillInput(Input):
    """What is appended to a file after the first look is left for the next ingest."""

    def look_again(self, length: int | None = None) -> None:
        if not self._status:
            super().look_again(length)


@dataclass
class Origins:
    tree: OpenTree
    cleanup: ExitStack
    gone: list[str] = field(default_factory=list)
    _stores: dict[str, Store] = field(default_factory=dict)

    def given(self, source: Any, reading: ReadingOptions, workers: WorkerOptions) -> list[Origin]:
        rows = self.cleanup.enter_context(tracking(self.tree, source, reading, workers))
        return [self._origin(rows.found, rows.scheduler)] if rows.found else []

    def known(self, reading: ReadingOptions) -> list[Origin]:
        """All that the tree has read and can find again, with the stored source last."""
        stored, last = self.tree.record.source, []
        if address := stored.get("address"):
            last = self._find(stored["name"], address, reading)
        covered = {each.name for found in last for each in found.files or [found]}
        others = []
        for name, address in self._addresses().items():
            if name not in covered and name != stored.get("name"):
                others += self._find(name, address, reading)
        return [self._origin(found) for found in (*others, *last)]

    def _addresses(self) -> dict[str, dict[str, Any] | None]:
        with self.tree.reading() as access:
            records = RecordStore(access.tx, access.tree_id)
            held = {each.number for each in records.sources() if each.n_kept > each.n_forgotten}
            places = sorted(records.places(), key=lambda place: (place.number or 0, place.path))
            counted = marks.all_marks(access.tx, access.tree_id)
        names = [mark.path or mark.source for mark in counted if mark.source != marks.KEYED_ROWS]
        return {name: address_in(name) for name in names} | {
            place.path: place.address or address_in(place.path)
            for place in places
            if place.number is None or place.number in held
        }

    def _find(
        self, name: str, address: dict[str, Any] | None, reading: ReadingOptions
    ) -> list[Input]:
        if address:
            # A stored address has no password, so its database may have to be named again.
            options = reading if "source_db" in address else replace(reading, source_db=None)
            path, options = address.get("path"), options.over(address)
            if isinstance(path, str) and os.path.isfile(path):
                return [file_input(path, options.given())]
            with suppress(SourceError, NotFoundError):
                found = self.cleanup.enter_context(resolved(self.tree, path, options))
                return [found] if found else []
        self.gone += [name] * (name not in self.gone)
        return []

    def _origin(self, found: Input, scheduler: str | None = None) -> Origin:
        options = with_stored(self.tree, found, IngestOptions())
        if found.table and not options.cursor:
            with self.tree.reading() as access:
                mark = marks.table_mark(access.tx, access.tree_id, found.name)
            if mark and mark.cursor:
                lookback = mark.cursor.get("lookback")
                options = replace(options, cursor=mark.cursor["column"], lookback=lookback)
        return Origin(self._still(found), options, scheduler)

    def _still(self, found: Input) -> Input:
        if store := found.store:
            if store.address not in self._stores:
                self._stores[store.address] = self.cleanup.enter_context(held_still(store))
            return replace(found, store=self._stores[store.address])
        if found.files:
            return replace(found, files=list(map(self._still, found.files)))
        return _StillInput(**vars(found)) if found.path else found
