"""One tree's records, carried into the tree that merges it."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

from birchdb.changes.append.evidence import Chances
from birchdb.changes.append.ledger import Held, Ledger
from birchdb.changes.append.matching import Match
from birchdb.changes.append.parts import Part
from birchdb.changes.append.prints import Printer, Prints
from birchdb.changes.inputs import Input
from birchdb.handle.open_tree import Access, Writer
from birchdb.sources.interface import Selection
from birchdb.store.records import Counted, RecordStore


@dataclass
class _StoredPart(Part):
    held: Held

    def prints(self, start: int, stop: int) -> Prints:
        return self.held.prints[start:stop]


def carry_records(other: Access, writer: Writer, positions: list[int]) -> str | None:
    """Returns the name of a source whose rows both trees have, and then carries nothing.

    `positions` says where each of the writer's features is among the other's.
    """
    theirs, ours = Ledger(lambda: nullcontext(other)), Ledger(lambda: nullcontext(writer))
    store = RecordStore(other.tx, other.tree_id)
    sources, numbers = store.sources(), {}
    for source in sources if not ours.is_empty else ():
        if _is_shared(ours, source, theirs.held(source)):
            return source.name or "the same source"
    for source in sources:
        name = source.name and ours.free_name(source.name)
        if end := source.open_end:
            end = end | {"values": [[row[place] for place in positions] for row in end["values"]]}
        new = ours.begin(name, source.signature, source.chance, source.traits)
        ours.rewrite(replace(new, n_rows=source.n_rows, open_end=end), theirs.held(source))
        numbers[source.number] = new.number
        with ours.commit(writer):
            pass
    files = (place for place in store.places() if place.digest and not ours.place(place.path))
    for place in files:
        ours.note(replace(place, number=numbers.get(place.number or 0)))
    with ours.commit(writer):
        return None


def _is_shared(ledger: Ledger, source: Counted, held: Held) -> bool:
    held = held.only(held.numbers > 0)
    chances = Chances(source.chance, source.chance)
    printer = Printer(Selection(), source.signature, (), chances=chances)
    part = _StoredPart(Input(""), printer, 0, len(held.numbers), None, None, held)
    match = Match(ledger, part, as_new=True, is_guess=True)
    if not len(held.numbers):
        return False
    match.find_edition()
    match.share_edition()
    match.find_shared()
    return any((each.held.numbers[each.theirs] > 0).any() for each in match.shared)
