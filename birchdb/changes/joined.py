"""Several files as one source, with the first one's columns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from birchdb.sources.columns import match_columns
from birchdb.sources.interface import Batch, Column, Selection, Source


@dataclass(frozen=True)
class JoinedSource:
    name: str
    first: Source
    openers: Sequence[Callable[[], AbstractContextManager[Source]]]

    @property
    def is_named(self) -> bool:
        return self.first.is_named

    @property
    def names(self) -> list[str]:
        return self.first.names

    def columns(self, names: Sequence[str] | None = None) -> list[Column]:
        return self.first.columns(names)

    def batches(self, selection: Selection) -> Iterator[Batch]:
        for opened in self.openers:
            with opened() as source:
                yield from source.batches(_spelled_for(source, selection))


def _spelled_for(source: Source, selection: Selection) -> Selection:
    changes = {
        name: tuple(match_columns(value, source))
        for name, value in vars(selection).items()
        if isinstance(value, tuple)
    }
    weight = selection.weight and match_columns([selection.weight], source)[0]
    return replace(selection, weight=weight, **changes)  # type: ignore[arg-type]
