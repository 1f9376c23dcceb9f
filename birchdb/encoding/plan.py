"""Which of a source's columns a job reads, and the layout that a new tree takes from them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from birchdb.errors import InvalidValueError, SourceError
from birchdb.handle.open_tree import Writer
from birchdb.handle.tree_options import contradiction, kind_of, require_agreement, settings_for
from birchdb.limits import MAX_NARROW_FEATURES
from birchdb.options import ColumnOptions, IngestOptions
from birchdb.sources.columns import Choice, choose_columns, match_columns
from birchdb.sources.interface import Selection, Source
from birchdb.store.catalog import TreeRecord
from birchdb.store.layout import LABEL_FIELDS, Key, Layout, feature_names, sql_names
from birchdb.store.source_tables import SourceTable
from birchdb.tree.settings import Block, TreeSettings


@dataclass(frozen=True)
class Plan:
    layout: Layout
    settings: TreeSettings
    selection: Selection
    options: dict[str, Any] = field(default_factory=dict)
    skipped_columns: dict[str, str] = field(default_factory=dict)

    def adopt(self, writer: Writer) -> None:
        writer.adopt(self.layout, self.settings, self.options)


def require_same_columns(record: TreeRecord, given: ColumnOptions) -> None:
    layout = record.shape
    left_out = _folded(given.exclude or [])
    stored = {"columns": layout.columns, "key": [key.name for key in layout.keys]}
    stored["weight"] = [layout.weight] if layout.weight else []
    asked = {"columns": given.columns, "key": given.key, "weight": given.weight and [given.weight]}
    for option, names in asked.items():
        ignored = left_out if option == "columns" else set()
        if names and _folded(names) - ignored != _folded(stored[option]):
            raise contradiction(record, option, ",".join(stored[option]), ",".join(names))
    for name in layout.columns:
        if name in (given.exclude or []) or _folded([name]) <= left_out - _folded(
            record.options.get("exclude", [])
        ):
            raise InvalidValueError(
                f"tree {record.name!r} uses {name!r}; to exclude it, use a new tree"
            )


def _folded(names: Any) -> set[str]:
    return {name.strip().casefold() for name in names}


def plan_ingest(
    record: TreeRecord,
    source: Source,
    given: ColumnOptions,
    tree_options: dict[str, Any],
    ingesting: IngestOptions,
) -> Plan:
    from birchdb.sources.arrays import ArraySource

    require_agreement(record, tree_options)
    if record.layout and record.settings:
        require_same_columns(record, given)
        return Plan(record.layout, record.settings, select(record, source))
    options, cursor = {**record.options, **tree_options}, ingesting.cursor
    kind = kind_of(options)
    table: SourceTable | None = getattr(source, "table", None)
    keys = match_columns(given.key or (table.primary_key if table else []), source)
    weight = match_columns([given.weight], source)[0] if given.weight else None
    reserved = dict.fromkeys(keys, "key") | ({weight: "weight"} if weight else {})
    reserved |= {cursor: "cursor"} if cursor else {}
    choice = choose_columns(
        source.columns(),
        include=given.columns,
        exclude=given.exclude,
        reserved=reserved,
        categorical=kind != "numeric",
    )
    names = [column.name for column in choice.used]
    if kind == "baskets" and len(names) > 1:
        raise SourceError(f"{source.name} has several columns; name the baskets' with --columns")
    selection = Selection(tuple(names), tuple(keys), weight, kind != "numeric")
    tracks_rows = bool(keys) and not ingesting.only_appends(keys) and ingesting.mode != "append"
    layout = _layout(kind, source, choice, _keys(source, table, selection), tracks_rows, weight)
    if table and cursor and not keys:
        (name,) = match_columns([cursor], source)
        (sql,) = sql_names([name], (*LABEL_FIELDS, "source", "row_number", "probability"))
        layout = replace(
            layout, cursor=Key(name, sql, table.is_integer(name), table.key_cast(name))
        )
    is_plain = layout.has_value_columns and not isinstance(source, ArraySource)
    settings = settings_for(options, layout.width, "standard" if is_plain else "none")
    if settings.scale == "standard" and options.get("scale", "auto") == "auto":
        settings = replace(
            settings, blocks=[Block([each], "number") for each in range(layout.width)]
        )
    remembered = {**tree_options, **({"exclude": given.exclude} if given.exclude else {})}
    return Plan(layout, settings, selection, remembered, choice.skipped)


def _layout(
    kind: Any,
    source: Source,
    choice: Choice,
    keys: list[Key],
    tracks_rows: bool,
    weight: str | None,
) -> Layout:
    names = [column.name for column in choice.used]
    widths = {c.name: c.width for c in choice.used if c.kind == "vector" and kind == "numeric"}
    features = feature_names(names, widths)
    has_fields = len(features) <= MAX_NARROW_FEATURES and kind != "baskets"
    fields = sql_names(features) if has_fields else []
    unnamed = 0 if source.is_named else len(source.names)
    return Layout(kind, names, widths, unnamed, fields, keys, tracks_rows, weight)


def _keys(source: Source, table: SourceTable | None, selection: Selection) -> list[Key]:
    names = selection.keys
    named = list(zip(names, sql_names(names, (*LABEL_FIELDS, "entry_id")), strict=True))
    if table:
        return [Key(n, f, table.is_integer(n), table.key_cast(n)) for n, f in named]
    first = next(source.batches(selection), None) if names else None
    return [
        Key(name, sql, first is not None and first.keys[position].dtype != object)
        for position, (name, sql) in enumerate(named)
    ]


def select(
    record: TreeRecord, source: Source, *, keys: bool = True, weight: bool = True
) -> Selection:
    """The source's columns for the tree's: by name, or by position where one side has none."""
    layout = record.shape
    key_names = [key.name for key in layout.keys] if keys else []
    if key_names and layout.tracks_rows and not has_columns(source, key_names):
        raise SourceError(
            f"tree {record.name!r} is keyed by {', '.join(map(repr, key_names))}, "
            f"and {source.name} lacks that key"
        )
    key_names = match_columns(key_names, source)
    weight_name = match_columns([layout.weight], source)[0] if layout.weight and weight else None
    if (layout.is_named and source.is_named) or _has_made_up_names(layout, source):
        names = match_columns(layout.columns, source)
        found = source.columns(names) if layout.is_numeric else []
        for column, stored in zip(found, layout.columns, strict=False):
            if column.kind != "empty":
                _require_width(
                    record,
                    f"{source.name}'s {column.name!r}",
                    column.width,
                    layout.vector_widths.get(stored, 1),
                )
    else:
        columns = {column.name: column for column in source.columns()}
        names = [name for name in columns if name not in (*key_names, weight_name)]
        if source.is_named:
            reserved = dict.fromkeys(columns.keys() - names, "key")
            choice = choose_columns(
                source.columns(), reserved=reserved, categorical=not layout.is_numeric
            )
            names = [column.name for column in choice.used]
        _require_width(
            record, source.name, sum(columns[name].width for name in names), layout.width
        )
    return Selection(tuple(names), tuple(key_names), weight_name, not layout.is_numeric)


def selection_for(record: TreeRecord, source: Source, *, keys: bool = True) -> Selection:
    """A label needs no weight, but a row that ingest skips for its weight is skipped here too."""
    weight = record.shape.weight
    return select(record, source, keys=keys, weight=bool(weight and has_columns(source, [weight])))


def _has_made_up_names(layout: Layout, source: Source) -> bool:
    """Whether x0, x1, ... name the same columns on both sides."""
    if layout.is_named:
        return False
    if source.is_named:
        return has_columns(source, layout.columns)
    return layout.unnamed_columns == len(source.names) != layout.width


def is_bare_matrix(layout: Layout, data: Any) -> bool:
    """Whether the data is an array of just the tree's features, which needs no reader or copy."""
    import numpy as np

    return isinstance(data, np.ndarray) and layout.is_numeric and data.shape[1:] == (layout.width,)


def has_columns(source: Source, names: list[str]) -> bool:
    return _folded(names) <= _folded(source.names)


def _require_width(record: TreeRecord, what: str, found: int, wanted: int) -> None:
    if found != wanted:
        raise SourceError(
            f"{what} has {found:,} columns of values, where tree {record.name!r} takes {wanted:,}"
        )
