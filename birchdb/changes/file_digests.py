"""Digests of a file's bytes, which recognise it again without parsing it."""

from collections.abc import Iterable

import xxhash

_BLOCK_BYTES = 2**20


def file_digests(path: str, lengths: Iterable[int], salt: bytes = b"") -> dict[int, str]:
    """The digest of the first n bytes for each n, in one pass."""
    digest, digests = xxhash.xxh3_128(salt), {}
    with open(path, "rb") as file:
        for length in sorted(lengths):
            while block := file.read(min(length - file.tell(), _BLOCK_BYTES)):
                digest.update(block)
            digests[length] = digest.hexdigest()
    return digests
