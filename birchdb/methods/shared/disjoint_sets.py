"""Union-find over an array of parents."""

from birchdb.arrays import Ints
from birchdb.compiled.jit import subroutine


@subroutine(_nrt=False)
def find_root(parent: Ints, member: int) -> int:
    while parent[member] != member:
        parent[member] = parent[parent[member]]
        member = parent[member]
    return member
