"""Digests that recognise a source again: of its bytes, and of the rows read from it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import orjson
import xxhash

if TYPE_CHECKING:
    from birchdb.sources.interface import Batch

_BLOCK_BYTES = 2**20


def file_digest(path: str, n_bytes: int) -> str:
    """The digest of a file's first bytes."""
    digest = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while n_bytes and (block := file.read(min(n_bytes, _BLOCK_BYTES))):
            digest.update(block)
            n_bytes -= len(block)
    return digest.hexdigest()


class RowsDigest:
    """The same for the same rows, however they are cut into batches."""

    def __init__(self) -> None:
        self._parts: list[Any] = []

    def update(self, batch: Batch) -> None:
        arrays = [batch.values, *batch.keys, *([] if batch.weights is None else [batch.weights])]
        self._parts = self._parts or [xxhash.xxh3_128() for _ in arrays]
        for part, array in zip(self._parts, arrays, strict=True):
            if array.dtype != object:
                part.update(array.ravel().data)
            elif len(array):
                part.update(orjson.dumps(array.tolist())[1:-1] + b",")

    def hexdigest(self) -> str:
        return xxhash.xxh3_128_hexdigest(b"".join(part.digest() for part in self._parts))


def prefix_digests(batches: Iterable[Batch], lengths: Iterable[int]) -> dict[int, str]:
    """The digest of the first n rows, for each n that the batches reach."""
    pending = sorted(set(lengths), reverse=True)
    digests: dict[int, str] = {}
    digest, position = RowsDigest(), 0
    for batch in batches if pending else ():
        while pending and pending[-1] <= position + len(batch):
            length = pending.pop()
            digest.update(batch[: length - position])
            batch, position = batch[length - position :], length
            digests[length] = digest.hexdigest()
        if not pending:
            break
        digest.update(batch)
        position += len(batch)
    return digests
