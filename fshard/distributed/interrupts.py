"""Keeps Ctrl-C from being lost.

Python prints and drops an exception that is raised in a finalizer or a weak reference's callback,
and an interrupt can land in one. A rank is interrupted only once, so it would then run on for ever.
"""

import _thread
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

_LEAVING_SECONDS = 0.005
"""How long a thread gets to leave the hook, which would drop the next interrupt too."""


@contextlib.contextmanager
def repeating_dropped_interrupts(
    rearm: Callable[[], Callable[[], object] | None],
) -> Iterator[None]:
    """Calls `rearm` in a thread that has dropped an interrupt. Unless that thread is not its own,
    `rearm` returns a function that interrupts it again, which another thread then calls."""

    def later(repeat: Callable[[], object]) -> None:
        time.sleep(_LEAVING_SECONDS)
        repeat()

    def hook(dropped: Any) -> None:
        if dropped.exc_type is KeyboardInterrupt and (repeat := rearm()):
            _thread.start_new_thread(later, (repeat,))  # `threading` would wait here for its start.
        else:
            before(dropped)

    before, sys.unraisablehook = sys.unraisablehook, hook
    try:
        yield
    finally:
        sys.unraisablehook = before
