"""Which of a source's rows to take out of a keyless tree, so that each leaves once."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from birchdb.arrays import Flags
from birchdb.changes.append import rounding
from birchdb.changes.append.counting import drop_labels
from birchdb.changes.append.ledger import Held, Ledger
from birchdb.changes.append.matching import Match
from birchdb.changes.append.parts import LocalPart, Parser
from birchdb.changes.append.reader import LocalReader, compile_for
from birchdb.changes.append.tracker import enter_readable, open_ledger
from birchdb.changes.digests import are_among
from birchdb.changes.inputs import Input
from birchdb.encoding.encoder import Encoder
from birchdb.encoding.plan import has_columns, selection_for
from birchdb.handle.open_tree import OpenTree


def read_parts(tree: OpenTree, found: Input, cleanup: ExitStack) -> list[LocalPart]:
    record, parts = tree.record, []
    parser = Parser(Encoder.stored(record, found.name), cleanup)
    for each in found.files or [found]:
        compile_for(each)
        with each.opened(record.shape.kind) as source:
            has_keys = has_columns(source, [key.name for key in record.shape.keys])
            parts.append(parser.parse(each, source, selection_for(record, source, keys=has_keys)))
    return parts


def mark_forgotten(
    tree: OpenTree, parts: list[LocalPart], cleanup: ExitStack
) -> tuple[Ledger, list[Flags]]:
    """The ledger to commit with the subtraction, and each part's rows that are still held."""
    ledger, editions = open_ledger(tree)
    enter_readable(ledger, editions, LocalReader(tree, cleanup), but=set())
    return ledger, [_mark(ledger, part) if part.n_rows else np.ones(0, bool) for part in parts]


def _mark(ledger: Ledger, part: LocalPart) -> Flags:
    match = Match(ledger, part, as_new=True, is_guess=True)
    match.find_edition()
    match.share_edition()
    match.find_shared()
    is_held, is_known = np.ones(part.n_rows, bool), np.zeros(part.n_rows, bool)
    for source, held, theirs, ours in match.shared:
        is_held[ours], is_known[ours] = held.numbers[theirs] > 0, True
        if is_held[ours].any():
            numbers = held.numbers.copy()
            numbers[theirs] = -np.abs(numbers[theirs])
            ledger.rewrite(source, Held(held.prints, numbers))
            drop_labels(match, source, numbers[theirs], ours, leave_tree=True)
    # `insert` keeps no records, and takes the same rows again; so only a file's are remembered.
    if part.place and (count := int((~is_known).sum())):
        held = Held(part.prints(0, part.n_rows)[~is_known], -1 - np.arange(count))
        source = part.begin_in(ledger, None)
        source = ledger.extend(
            source, lambda start, stop: held.only(slice(start, stop)), count, count
        )
        if not match.namesake and count == part.n_rows:
            ledger.note(replace(part.place, number=source.number))
    _drop_probes(ledger, part)
    return is_held


def _drop_probes(ledger: Ledger, part: LocalPart) -> None:
    """A row's hashes at each number of decimals would give it away, one digit after another."""
    columns = [*part.printer.some_features.values()]
    for level in range(rounding.N_LEVELS if part.printer.digits else 0):
        batches = part.batches(0, part.n_rows, filled=False)
        words = np.concatenate([rounding.words_of(b.values[:, columns], level) for b in batches])
        for source in ledger.sources("tag", ledger.holders([words])):
            finest = rounding.probes_of((source.traits or {}).get("digits", {}), slice(-1, None))
            if are_among(finest, words).any():
                ledger.drop_probes(source)
