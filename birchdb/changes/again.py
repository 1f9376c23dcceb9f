"""Finding a source again by the name that its labels carry."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from birchdb.changes.tracked import Tracked, tracking
from birchdb.errors import BirchDBError
from birchdb.handle.open_tree import Access, OpenTree
from birchdb.options import ReadingOptions, WorkerOptions
from birchdb.store import marks
from birchdb.store.records import RecordStore

Address = dict[str, Any]


@contextmanager
def tracking_again(tree: OpenTree, source: str) -> Iterator[Tracked | None]:
    """The place where the source was last read, or None if nothing can be read there."""
    with tree.reading() as access:
        addresses = _addresses(access, source)
    with ExitStack() as cleanup:
        rows = None
        for address in addresses:
            reading = ReadingOptions(**{name: address[name] for name in address.keys() - {"path"}})
            with suppress(BirchDBError):
                opened = tracking(tree, address.get("path"), reading, WorkerOptions())
                rows = cleanup.enter_context(opened)
                break
        yield rows


def is_counted(access: Access, source: str) -> bool:
    """Whether the tree holds the source's rows, and has not only labelled them."""
    if marks.find_mark(access.tx, access.tree_id, source).rows_done:
        return True
    return bool(RecordStore(access.tx, access.tree_id).sources("name", [source]))


def _addresses(access: Access, source: str) -> list[Address]:
    """The likeliest first."""
    records, stored = RecordStore(access.tx, access.tree_id), access.record.source
    places = records.places("number", [each.number for each in records.sources("name", [source])])
    name = marks.find_mark(access.tx, access.tree_id, source).path or source
    found = [
        *(place.address for place in sorted(places, key=lambda place: -place.n_rows)),
        stored["address"] if stored.get("name") == name else None,
        *(each.address for each in reversed(access.labels.generations.of([source]))),
        address_in(name),
    ]
    return [address for address in found if address]


def address_in(name: str) -> Address | None:
    """Format 0001 kept only the name."""
    if name.startswith("table "):
        table, _, database = name.removeprefix("table ").partition(" in ")
        return {"table": table, "source_db": database or None}
    return {"path": name} if name.startswith("/") else None
