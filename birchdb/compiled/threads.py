"""A fork-aware thread pool for serial kernels that release the GIL.

numba's own `parallel=True` kills forked children and aborts when two threads call it.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_count() -> int:
    """`BIRCHDB_THREADS`, or else the cores that this process may use."""
    setting = os.environ.get("BIRCHDB_THREADS", "")
    if setting.isdecimal() and int(setting) > 0:
        return int(setting)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(thread_count(), os.cpu_count() or 1), "birchdb")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def map_in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `work` to each item and keep their order. `work` must not call this in turn."""
    if len(items) <= 1 or (workers := min(thread_count(), len(items))) == 1:
        return [work(item) for item in items]
    results: dict[int, Result] = {}
    unclaimed = iter(range(len(items)))

    def drain() -> None:
        for position in unclaimed:
            results[position] = work(items[position])

    helpers = [_pool().submit(drain) for _ in range(workers - 1)]
    try:
        drain()
    finally:
        for _ in unclaimed:  # After a failure, leave the helpers nothing more to start.
            pass
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
    return [results[position] for position in range(len(items))]


def map_ranges(work: Callable[[int, int], Result], total: int, chunk: int) -> list[Result]:
    """Call `work(start, stop)` on fixed chunks, so that no result depends on the thread count."""
    return map_in_threads(
        lambda start: work(start, min(start + chunk, total)), range(0, total, chunk)
    )
