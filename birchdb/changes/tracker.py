"""What every tracker offers: given a position in its source, what has changed since.

1. A change and the position after it are stored in one commit, so a job may stop anywhere.
2. That commit first checks that the position before it is still the stored one.
3. Whatever can be refused is refused before the source's first change.
4. Labels keep a position of their own, so a kill between ingest and label loses none.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from birchdb.sources.interface import Batch

if TYPE_CHECKING:
    from birchdb.changes.change import Change
    from birchdb.changes.load import Load

Position = dict[str, Any]
PositionOf = Callable[[str], Position | None]  # By the source's name. None asks for every row.
# Done where the rows are, which may be on a worker. A row without a key has its number as one.
Work = Callable[[Iterable[Batch]], Iterable[Any]]


class OvertakenError(Exception):
    """Another job has read the same source in the meantime, so this one must read it again."""


@dataclass(frozen=True)
class Span:
    """The rows of one source that lie past a position."""

    source: str
    results: Iterable[Any]  # Of the work on them.
    count: int | None
    position: Position  # After them.
    is_whole: bool  # The source has no other rows.
    is_spooled: bool = True  # The results need no database, so another thread may take them.


class Tracker(Protocol):
    def changes(self, load: Load) -> Iterator[Change]:
        """From the position that the tree has stored."""

    def since(self, position_of: PositionOf, work: Work) -> Iterator[Span]: ...
