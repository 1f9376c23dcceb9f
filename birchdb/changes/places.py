"""Which of a source's files are as they were when they were counted. None is parsed to tell."""

import os
from dataclasses import dataclass, field, replace
from typing import Self

from birchdb.changes.inputs import Input
from birchdb.changes.tracker import Position
from birchdb.handle.open_tree import OpenTree
from birchdb.store.records import Place, RecordStore


@dataclass
class Survey:
    changed: list[Input] = field(default_factory=list)
    # By the name of their rows, unless later files have taken them all. Not as tuples, thousands
    # of which would set off the garbage collector.
    settled: dict[str, Input] = field(default_factory=dict)
    positions: dict[str, Position] = field(default_factory=dict)
    n_settled_rows: int = 0
    at_rest: list[Place] = field(default_factory=list)  # Whose status will do from now on.

    @classmethod
    def of(cls, tree: OpenTree, found: Input, *, as_new: bool = False) -> Self:
        """With `as_new`, a file whose rows were forgotten has them to add again."""
        inputs, survey = found.files or [found], cls()
        if not (tree.record.layout and inputs[0].path):
            return cls(inputs)
        names = [each.name for each in inputs]
        with tree.reading() as access:
            store = RecordStore(access.tx, access.tree_id)
            standing = store.standing(names)
            unsure = [
                each.name
                for each in inputs
                if (row := standing.get(each.name))
                and not (row[0] and row[0] == (each.listed or each.status))
            ]
            places = {place.path: place for place in store.places("path", unsure)}
            originals = [row[2] for path, row in standing.items() if row[2] not in (path, None)]
            orphaned = {
                (place.path, place.number)
                for place in store.places("path", originals)
                if os.path.isabs(place.path) and not os.path.exists(place.path)
            }
        for each in inputs:
            place, row = places.get(each.name), standing.get(each.name)
            if not row or (as_new and row[-1]) or (place and not each.holds(place)):
                survey.changed.append(each)
                continue
            _, n_rows, name, tag, source_rows, number, _ = row
            if n_rows == source_rows and (name, number) in orphaned:
                survey.changed.append(each)  # A copy takes over the labels of a file that is gone.
                continue
            if name and n_rows == source_rows and name not in survey.settled:
                survey.settled[name], survey.positions[name] = each, {"tag": tag, "rows": n_rows}
            survey.n_settled_rows += n_rows
            if place and found.files and each.status:
                survey.at_rest.append(replace(place, status=each.status))
        return survey

    @classmethod
    def if_settled(cls, tree: OpenTree, found: Input, *, as_new: bool) -> Self | None:
        """If any file is new, the last one usually is, which spares a look at the others."""
        for some in [*(found.files or [])[-1:], found]:
            survey = cls.of(tree, some, as_new=as_new)
            if survey.changed or survey.at_rest:
                return None
        return survey
