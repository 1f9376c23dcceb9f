"""Progress of long work. Silent unless an interface installs a display."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], None]
Display = Callable[[str, int | None], AbstractContextManager[Advance]]

_display: ContextVar[Display | None] = ContextVar("display", default=None)


def track(task: str, total: int | None = None) -> AbstractContextManager[Advance]:
    """Yield a function to call with each amount of work done."""
    display = _display.get()
    return display(task, total) if display else nullcontext(lambda amount: None)


@contextmanager
def shown_on(display: Display | None) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
