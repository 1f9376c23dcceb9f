"""Which sources may hold a record, at a cost that follows the question and not the tree's size.

A word is the top bits of a hash, and then a source's tag. Each commit adds a sorted run of words,
cut into blocks by their top bits, so that a look-up reads only the blocks that it needs. Runs of
like size are merged, which also drops the words of tags that are gone.

A large load's words share their tag, and within a block their top byte. Such a block is *short*: it
has those once, then the other four bytes of each word, and a last byte that makes its length odd.
"""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from birchdb.arrays import Ints
from birchdb.changes.digests import Hashes, LowBits
from birchdb.store.records import RecordStore

TAG_BITS = 24
_TAGS = np.uint64(2**TAG_BITS - 1)
_SHARED = np.uint64(255 << 56) | _TAGS  # The bits that a short block has once.
_BLOCK_WORDS = 512
_BLOCKS_AT_ONCE = 64  # They stay in the processor's cache, and need no fresh memory.
_MERGED_RUNS = 8
_WORDS_AT_ONCE = 2**21

Run = list[int]  # Its number, how many top bits name a block, and its size.


def words_of(hashes: Hashes, tag: int) -> Hashes:
    return hashes & ~_TAGS | np.uint64(tag)


def distinct(words: Hashes) -> Hashes:
    return _once_each(np.sort(words))


def _once_each(words: Hashes) -> Hashes:
    is_first = np.ones(len(words), bool)
    is_first[1:] = words[1:] != words[:-1]
    return words if is_first.all() else words[is_first]


def do_repeat(hashes: Hashes) -> bool:
    return len(distinct(hashes)) < len(hashes)


def tags_among(words: Hashes, wanted: Hashes) -> Ints:
    """A tag for each word whose hash is wanted. `wanted` are distinct words with the tag 0."""
    hashes = words & ~_TAGS
    if len(words) > 16 * len(wanted):  # A sieve is quicker than a search for each.
        passes = LowBits(wanted >> np.uint64(TAG_BITS)).passes(hashes >> np.uint64(TAG_BITS))
        words, hashes = words[passes], hashes[passes]
    is_wanted = wanted.take(np.searchsorted(wanted, hashes), mode="clip") == hashes
    return (words[is_wanted] & _TAGS).astype(np.int64)


def look_up(store: RecordStore, runs: list[Run], wanted: Hashes) -> Ints:
    keys = np.concatenate([run << 32 | np.unique(_blocks(wanted, bits)) for run, bits, _ in runs])
    step = _WORDS_AT_ONCE // _BLOCK_WORDS
    pieces = (_read(store, keys[at : at + step]) for at in range(0, len(keys), step))
    return np.concatenate([tags_among(words, wanted) for words in pieces])


class Cut(NamedTuple):
    """Words, each once, cut into the blocks of a run."""

    blocks: Ints
    data: list[bytes]
    bits: int
    size: int

    @classmethod
    def of(cls, words: Hashes, most: int = 0) -> Self:
        """Sorts them in place. `most` is the size of the run, if these are only a part of it."""
        words.sort()
        bits = _bits(most or len(words), _BLOCK_WORDS)
        first, last = _blocks(words[[0, -1]], bits).tolist()
        blocks = np.arange(first, last + 1)
        lowest, data, size = blocks.astype(np.uint64) << 32 - bits << 32, [], 0
        starts = range(0, len(blocks), _BLOCKS_AT_ONCE)
        slabs = np.split(words, np.searchsorted(words, lowest[starts[1:]]))
        for start, slab in zip(starts, map(_once_each, slabs), strict=True):
            some = lowest[start : start + _BLOCKS_AT_ONCE]
            data += _encoded(slab, np.searchsorted(slab, some), bits)
            size += len(slab)
        return cls(blocks, data, bits, size)


def add(store: RecordStore, runs: list[Run], cut: Cut) -> list[Run]:
    """The runs, with this one among them."""
    number = runs[-1][0] + 1 if runs else 1
    store.add_blocks(number << 32 | cut.blocks, cut.data)
    runs = [*runs, [number, cut.bits, cut.size]]
    while len(runs) >= _MERGED_RUNS:
        last = runs[-_MERGED_RUNS:]
        # Once they are alike, or the newest has outgrown the others.
        if _level(last[0]) > max(map(_level, last[1:])):
            break
        runs[-_MERGED_RUNS:] = [_merged(store, last)]
    return runs


def purged(store: RecordStore, runs: list[Run]) -> list[Run]:
    """Without the words of tags that are gone."""
    return [_merged(store, runs)] if runs else runs


def _level(run: Run) -> int:
    return int(math.log(max(run[2] / _BLOCK_WORDS, 1), _MERGED_RUNS))


def _bits(size: int, each: int) -> int:
    return max((size - 1) // each, 0).bit_length()


def _blocks(words: Hashes, bits: int) -> Ints:
    return (words >> 64 - bits).view(np.int64)  # NumPy shifts by 64 to 0.


def _read(store: RecordStore, keys: Ints) -> Hashes:
    blocks = list(store.blocks(keys))
    words = np.frombuffer(b"".join(each for each in blocks if not len(each) % 2), "<u8")
    if not (short := [each for each in blocks if len(each) % 2]):
        return words
    shared = np.frombuffer(b"".join(each[:8] for each in short), "<u8")
    own = np.frombuffer(b"".join(each[8:-1] for each in short), "<u4").astype(np.uint64)
    own <<= np.uint64(TAG_BITS)
    own |= np.repeat(shared, [len(each) // 4 - 2 for each in short])
    return np.concatenate([words, own])


def _encoded(words: Hashes, starts: Ints, bits: int) -> list[bytes]:
    spans = pairwise([*starts.tolist(), len(words)])
    tags = words.astype(np.uint32) << np.uint32(32 - TAG_BITS)
    if bits < 8 or not len(words) or (tags != tags[0]).any():
        data = words.astype("<u8", copy=False).data
        return [data[a:b].tobytes() for a, b in spans]
    shared = (words.take(starts, mode="clip") & _SHARED).astype("<u8").data
    own = (words >> np.uint64(TAG_BITS)).astype("<u4").data
    return [b"".join([shared[at : at + 1], own[a:b], b"\0"]) for at, (a, b) in enumerate(spans)]


def _write(store: RecordStore, number: int, most: int, pieces: Iterable[Hashes]) -> Run:
    bits, size = _bits(most, _BLOCK_WORDS), 0
    for words in filter(len, pieces):
        cut = Cut.of(words, most)
        store.add_blocks(number << 32 | cut.blocks, cut.data)
        size += cut.size
    return [number, bits, size]


def _merged(store: RecordStore, runs: list[Run]) -> Run:
    size = sum(run[2] for run in runs)
    slice_bits, is_live = _bits(size, _WORDS_AT_ONCE), np.zeros(2**TAG_BITS, bool)
    is_live[store.tags()] = True

    def piece(number: int) -> Hashes:
        keys = []
        for run, bits, _ in runs:
            first, last = (number << bits) >> slice_bits, ((number + 1 << bits) - 1) >> slice_bits
            keys.append(run << 32 | np.arange(first, last + 1))
        words = _read(store, np.concatenate(keys))
        is_kept = is_live.take((words & _TAGS).view(np.int64))
        is_kept &= _blocks(words, slice_bits) == number
        return words[is_kept]

    merged = _write(store, runs[-1][0] + 1, size, map(piece, range(2**slice_bits)))
    store.delete_blocks(runs[0][0] << 32, (merged[0] << 32) - 1)
    return merged
