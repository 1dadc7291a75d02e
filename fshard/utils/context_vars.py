"""Setting a context variable for the length of a block."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any


@contextlib.contextmanager
def set_context_var(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """With `reset`, an interrupt as `set` returned would lose the token, and leave `value` set."""
    before = variable.get()
    try:
        variable.set(value)
        yield
    finally:
        variable.set(before)
