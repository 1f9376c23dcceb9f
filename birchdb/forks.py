"""Whether Polars can run in this process. Loaded with the package, so that it hears every fork."""

import os
import sys

from birchdb.errors import SourceError

_is_polars_stranded = False


def _note_fork() -> None:
    global _is_polars_stranded
    _is_polars_stranded = "polars" in sys.modules


os.register_at_fork(after_in_child=_note_fork)


def is_polars_usable() -> bool:
    """Not in a process forked after Polars was loaded: it would wait for its threads for ever."""
    return not _is_polars_stranded


def require_polars(task: str) -> None:
    if not is_polars_usable():
        raise SourceError(
            f"cannot {task} in a process forked after Polars was loaded, since Polars "
            "would hang; start worker processes with the 'spawn' or 'forkserver' method"
        )
