"""The records that a tree has counted, with this job's changes on top until they are committed.

1. A counted record belongs to one source, the last in which it was read.
2. The index has a word for each of them, and may have others.
3. All that is read is of one version, and a commit that finds another is overtaken.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, count, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from birchdb.arrays import Flags, Ints
from birchdb.changes.append import index
from birchdb.changes.append.evidence import Recurrence
from birchdb.changes.append.orders import outlines
from birchdb.changes.append.prints import (
    IDENTIFIER,
    OTHERS,
    VALUES,
    Prints,
    handles,
    in_order,
    records,
    tally,
    unnumbered,
    widened,
)
from birchdb.changes.append.rounding import probes_of
from birchdb.changes.digests import Hashes, mixed
from birchdb.changes.tracker import OvertakenError
from birchdb.errors import StorageError
from birchdb.handle.open_tree import Access, Writer
from birchdb.store.records import Counted, LedgerHead, Place, RecordStore
from birchdb.tree.errors import damage

if TYPE_CHECKING:
    from birchdb.changes.append.sieve import Sieve

PIECE_ROWS = 2**18
OPENING_ROWS = 32
RECURRING = -1  # In place of a column of handles, where those have come again as other rows.
_FEW_ROWS = 4096
_MANY_ROWS = 2**19  # To look up as many costs more than to make the sieve from all the records.
_WHOLES = 50
_MOST_ALIKE = 8
_WORDS_PER_RUN = 2**21
_RUNS_AHEAD = 3  # All those of a file's commit. A stream's has no bound.


class Held(NamedTuple):
    prints: Prints
    numbers: Ints  # Of the rows in their source, from 1; negative for one that was forgotten.

    def only(self, rows: Flags | slice) -> "Held":
        return Held(self.prints[rows], self.numbers[rows])


def joined(pieces: Iterable[Held]) -> Held:
    if len(pieces := list(pieces)) == 1:
        return pieces[0]
    pieces.append(Held(np.empty((0, 3), np.uint64), np.empty(0, np.int64)))
    width = max(each.prints.shape[1] for each in pieces)
    prints = np.concatenate([widened(each.prints, width) for each in pieces])
    return Held(prints, np.concatenate([each.numbers for each in pieces]))


def landmarks(total: int, opening: Prints | None) -> Hashes:
    """Words for a source as a whole, which single it out even where its records are common."""
    marks = [total] if opening is None else [total, in_order(opening[:OPENING_ROWS])]
    return mixed(np.array(marks, np.uint64))


Piece = Callable[[], Held]


class Ledger:
    def __init__(
        self,
        reading: Callable[[], AbstractContextManager[Access]] | None,
        *,
        is_checked: bool = True,
    ) -> None:
        """Without a way to read, it is a new tree's. A job that only reads need not check."""
        self._is_checked = is_checked
        self._reading = reading
        self.head = LedgerHead()
        if reading:
            with reading() as access:
                self.head = RecordStore(access.tx, access.tree_id).head()
        self._sieve: Sieve | None = None
        self._n_asked = 0
        self._clear()

    def _clear(self) -> None:
        self._sources: dict[int, Counted | None] = {}
        self._places: dict[str, Place] = {}
        self._pieces: dict[int, list[Piece]] = defaultdict(list)
        self._dead_tags: list[int] = []
        self._must_purge = False
        self._unindexed: list[Callable[[], Hashes]] = []
        self._words = np.empty(0, np.uint64)
        self._chores: list[Callable[[Writer], None]] = []
        self._first_new_tag = self.head.next_tag

    @property
    def is_empty(self) -> bool:
        return self.head.next_tag == 1

    def _ask(self, question: Callable[..., Any], *arguments: Any) -> Any:
        """Nothing, where nothing is stored."""
        if not (self._reading and self.head.version):
            return []
        with self._reading() as access:
            store = RecordStore(access.tx, access.tree_id)
            if self._is_checked and store.version() != self.head.version:
                raise OvertakenError
            return question(store, *arguments)

    def sources(self, column: str = "", values: Sequence[Any] = ()) -> list[Counted]:
        """Those with one of these values in a column, or all."""
        stored = self._ask(RecordStore.sources, column, values)
        changed = filter(None, self._sources.values())
        ours = (each for each in changed if not column or getattr(each, column) in values)
        return [*(each for each in stored if each.number not in self._sources), *ours]

    def source(self, number: int | None) -> Counted | None:
        return None if number is None else next(iter(self.sources("number", [number])), None)

    def places(self, column: str, values: Sequence[Any]) -> list[Place]:
        stored = self._ask(RecordStore.places, column, values)
        wanted = set(values)
        ours = (each for each in self._places.values() if getattr(each, column) in wanted)
        return [*(each for each in stored if each.path not in self._places), *ours]

    def place(self, path: str | None) -> Place | None:
        return None if path is None else next(iter(self.places("path", [path])), None)

    def free_name(self, name: str) -> str:
        names = (name if number == 1 else f"{name} ({number})" for number in count(1))
        while True:
            some = [next(names) for _ in range(100)]
            taken = {source.name for source in self.sources("name", some)}
            if free := next((each for each in some if each not in taken), None):
                return free

    def pieces(self, source: Counted, after: int = 0) -> Iterator[Held]:
        """Its records in order, from the piece that holds the first row past `after`."""
        tag = source.tag
        ends = [] if tag >= self._first_new_tag else self._ask(RecordStore.piece_ends, tag, after)
        together = defaultdict(list)  # Many nights' small pieces come in one read.
        for end in ends:
            together[end // PIECE_ROWS].append(end)
        for some in together.values():
            yield joined(map(_decoded, self._ask(RecordStore.pieces, tag, some[0], some[-1])))
        yield from (piece() for piece in self._pieces.get(tag, ()))

    def held(self, source: Counted) -> Held:
        held = joined(self.pieces(source))
        if len(held.numbers) != source.n_kept:
            raise damage(f"the records of {source.name or 'a source'} are incomplete")
        return held

    def likely(self, hashes: Hashes) -> Hashes:
        """Those that are worth a look-up. Landmarks always are."""
        self._n_asked += len(hashes)
        if self._n_asked < _MANY_ROWS:
            return hashes
        if not self._sieve or self._sieve.is_outgrown:
            from birchdb.changes.append.sieve import Sieve  # It loads numba.

            self._sieve, sources = None, self.sources()
            sieve = Sieve(len(hashes) + sum(source.n_kept for source in sources))
            for source in sources:
                for held in self.pieces(source):
                    sieve.add(self._findable(source, held.prints))
            self._sieve = sieve
        return self._sieve.passing(hashes)

    def holders(self, hashes: Iterable[Hashes]) -> list[int]:
        """The tags of the sources that may hold any of these, the likeliest first."""
        if self._unindexed:
            self._words = np.concatenate([self._words, *(words() for words in self._unindexed)])
            self._unindexed = []
        hits: Counter[int] = Counter()
        for some in filter(len, hashes):
            wanted, runs = index.distinct(index.words_of(some, 0)), self.head.runs
            found = [index.tags_among(self._words, wanted)]
            if runs:
                found.append(self._ask(index.look_up, runs, wanted))
            tags, counts = np.unique(np.concatenate(found), return_counts=True)
            hits.update(dict(zip(tags.tolist(), counts.tolist(), strict=True)))
        return sorted(hits, key=lambda tag: (-hits[tag], -tag))

    def newest_or_alike(self, count: int, traits: dict[str, Any]) -> list[int]:
        """The tags of so many of the newest sources, and of older ones with a column like these."""
        first = max(self.head.next_tag - count, 1)
        older = [tag for tag in self.holders([outlines(traits)] * (first > 1)) if tag < first]
        return [*older[:_MOST_ALIKE], *range(first, self.head.next_tag)]

    def index_handles(self, signature: str, column: int) -> None:
        """Of the sources with this signature, those that there are and those to come."""
        self.head = replace(self.head, handles=self.head.handles | {signature: column})
        self._sieve = None
        for source in self.sources("signature", [signature]) if column != RECURRING else ():
            for held in self.pieces(source):
                words = index.words_of(handles(held.prints, column), source.tag)
                self._unindexed.append(words.copy)

    def recurrence(self, signature: str) -> Recurrence:
        return Recurrence(self.head.handles.get(f"{signature} records", 0))

    def note_recurrence(self, signature: str, found: Recurrence) -> None:
        noted = {f"{signature} records": int(max(found, self.recurrence(signature)))}
        self.head = replace(self.head, handles=self.head.handles | noted)

    def begin(
        self, name: str | None, signature: str, chance: float, traits: dict[str, Any] | None
    ) -> Counted:
        tag = self._new_tag()
        if signature not in self.head.signatures:
            self.head = replace(self.head, signatures=[*self.head.signatures, signature])
        return Counted(tag, tag, name, signature, chance, traits=traits)

    def extend(
        self, source: Counted, rows: Callable[[int, int], Held], stop: int, n_forgotten: int = 0
    ) -> Counted:
        """Add the source's rows up to `stop`. They are fetched again when they are written."""
        total, opening = source.tally, None
        for start in range(source.n_rows, stop, PIECE_ROWS):
            piece = partial(rows, start, min(start + PIECE_ROWS, stop))
            self._add(source, piece)
            prints = piece().prints
            total, opening = tally(prints, total), opening if start else prints
        self._mark(source, total, opening)
        n_kept, n_forgotten = source.n_kept + stop - source.n_rows, source.n_forgotten + n_forgotten
        return self.save(
            replace(source, n_rows=stop, n_kept=n_kept, n_forgotten=n_forgotten, tally=total)
        )

    def rewrite(self, source: Counted, held: Held) -> Counted:
        """Give a source other records. With none, it is gone."""
        self._dead_tags.append(source.tag)
        self._pieces.pop(source.tag, None)
        n_kept, n_forgotten = len(held.numbers), int((held.numbers < 0).sum())
        source = replace(
            source,
            tag=self._new_tag(),
            n_kept=n_kept,
            n_forgotten=n_forgotten,
            tally=tally(held.prints),
        )
        self._sources[source.number] = source if n_kept else None
        for start in range(0, n_kept, PIECE_ROWS):
            self._add(source, partial(held.only, slice(start, start + PIECE_ROWS)))
        self._mark(source, source.tally, held.prints)
        return source

    def drop_probes(self, source: Counted) -> None:
        """From its traits, and from the index."""
        traits = {name: value for name, value in (source.traits or {}).items() if name != "digits"}
        self.rewrite(replace(source, traits=traits), self.held(source))
        self._must_purge = True

    def note_whole(self, total: int) -> None:
        """The tally of all that a job has read."""
        self.head = replace(self.head, wholes=[*self.head.wholes, total][-_WHOLES:])
        self.also(lambda writer: None)

    def save(self, source: Counted) -> Counted:
        self._sources[source.number] = source
        return source

    def note(self, place: Place) -> None:
        self._places[place.path] = place

    def also(self, chore: Callable[[Writer], None]) -> None:
        """Something that must be in the same commit."""
        self._chores.append(chore)

    @contextmanager
    def commit(self, writer: Writer) -> Iterator[None]:
        store = RecordStore(writer.tx, writer.tree_id)
        if not (self._sources or self._places or self._chores):
            yield
            return
        if store.version() != self.head.version:
            raise OvertakenError
        runs = self._sorted_runs()
        with ThreadPoolExecutor(1, "birchdb-sorter") as sorter:  # Beside the tree's insertion.
            first = sorter.submit(list, islice(runs, _RUNS_AHEAD))
            yield
        for tag in self._dead_tags:
            store.delete_pieces(tag)
        store.add_pieces(
            (tag, *_encoded(piece())) for tag, pieces in self._pieces.items() for piece in pieces
        )
        store.save_sources(self._sources)
        store.save_places(self._places.values())
        for chore in self._chores:
            chore(writer)
        indexed = reduce(partial(index.add, store), chain(first.result(), runs), self.head.runs)
        indexed = index.purged(store, indexed) if self._must_purge else indexed
        self.head = replace(self.head, version=self.head.version + 1, runs=indexed)
        store.save_head(self.head)
        self._clear()

    def _sorted_runs(self) -> Iterator[index.Cut]:
        waiting = [self._words]
        for words in chain((each() for each in self._unindexed), [None]):
            if words is not None:
                waiting.append(words)
            if (size := sum(map(len, waiting))) and (words is None or size >= _WORDS_PER_RUN):
                yield index.Cut.of(np.concatenate(waiting))
                waiting = []

    def _mark(self, source: Counted, total: int, opening: Prints | None) -> None:
        traits = {} if opening is None else source.traits or {}
        marks = landmarks(total, opening), outlines(traits), probes_of(traits.get("digits", {}))
        words = index.words_of(np.concatenate(marks), source.tag)
        self._unindexed.append(lambda: words)

    def _add(self, source: Counted, piece: Piece) -> None:
        def findable() -> Hashes:
            return self._findable(source, piece().prints)

        self._pieces[source.tag].append(piece)
        self._unindexed.append(lambda: index.words_of(findable(), source.tag))
        if self._sieve:
            self._sieve.add(findable())

    def _findable(self, source: Counted, prints: Prints) -> Hashes:
        """The records, and what is left of them under other columns, row numbers or values."""
        if not prints[0, OTHERS]:
            return prints[:, VALUES]
        found = [records(prints), sampled(prints[:, VALUES])]
        traits = source.traits or {}
        if traits.get("cells") is not None and prints[0, IDENTIFIER]:
            found.append(sampled(unnumbered(prints, traits["identifier"])))
        if (column := self.head.handles.get(source.signature, RECURRING)) != RECURRING:
            found.append(handles(prints, column))  # All, since a correction may be of any one.
        return np.concatenate(found)

    def _new_tag(self) -> int:
        tag = self.head.next_tag
        if tag >> index.TAG_BITS:
            raise StorageError(
                f"the tree has counted {tag:,} sources, the most that it can; rebuild it"
            )
        self.head = replace(self.head, next_tag=tag + 1)
        return tag


def sampled(hashes: Hashes) -> Hashes:
    """Enough of them to find their source by."""
    return hashes if len(hashes) <= _FEW_ROWS else hashes[hashes & 15 == 0]


def _encoded(held: Held) -> tuple[int, int, bytes, bytes]:
    prints, numbers = held
    width = next((at + 1 for at in range(prints.shape[1] - 1, 0, -1) if prints[:, at].any()), 1)
    last = abs(int(numbers[-1]))
    is_plain = numbers.min() == last - len(numbers) + 1
    listed = b"" if is_plain else numbers.astype("<i8").tobytes()
    return last, width, np.ascontiguousarray(prints[:, :width], "<u8").tobytes(), listed


def _decoded(row: tuple[Any, ...]) -> Held:
    last, width, stored, listed = row
    try:
        prints = widened(np.frombuffer(stored, "<u8").reshape(-1, width))
        plain = np.arange(last - len(prints), last) + 1
        return Held(prints, np.frombuffer(listed, "<i8").reshape(len(prints)) if listed else plain)
    except (TypeError, ValueError):
        raise damage("a row of birchdb_records is unreadable") from None
