"""Giving back their digits to keys that are real numbers on SQLite, where format 0001 cut them."""

from dataclasses import replace

from birchdb.changes.load import Load
from birchdb.encoding.keys import exact_number
from birchdb.encoding.plan import has_columns
from birchdb.errors import InvalidValueError
from birchdb.sources.columns import match_columns
from birchdb.sources.table import TableSource
from birchdb.store import rekeying
from birchdb.store.layout import REAL_KEY


def respell_real_keys(load: Load) -> None:
    """Once, when such a tree next reads its table. Only the table has the digits."""
    tree, found = load.tree, load.input
    if not (found.table and tree.record.layout):
        return
    for position, key in enumerate(tree.record.layout.keys):
        if key.is_integer or key.cast or (exact := _exact_keys(load, key.name)) is None:
            continue
        with tree.reading() as access:
            stored = set(rekeying.stored_keys(access.tx, access.record, position))
        new = {old: exact.get(old) or exact_number(old) or "" for old in stored}
        if not all(new.values()) or len(set(new.values())) < len(new):
            continue  # They are text, from some other source.
        if load.dry_run:
            raise InvalidValueError(
                f"tree {tree.record.name!r} must first store the key {key.name!r} with all its "
                "digits; run once without --dry-run"
            )
        with tree.writing() as writer:
            layout = writer.record.shape
            keys = [replace(key, cast=REAL_KEY) if each == key else each for each in layout.keys]
            rekeying.respell(writer.tx, writer.record, position, new)
            writer.record = rekeying.with_layout(
                writer.tx, writer.record, replace(layout, keys=keys)
            )


def _exact_keys(load: Load, name: str) -> dict[str, str | None] | None:
    """Each of the table's keys by its rounded text, if they are real numbers."""
    with load.input.opened(load.tree.record.shape.kind) as source:
        assert isinstance(source, TableSource)
        if not has_columns(source, [name]):
            return None
        table, (name,) = source.table, match_columns([name], source)
        if table.key_cast(name) != REAL_KEY:
            return None
        chunks = table.read([table.key(name, rounded=True), table.key(name)], 10_000)
        return {old: exact_number(str(value)) for rows in chunks for old, value in rows}
