"""Replaces, while a function is recorded, calls that reach data without running an operator."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fshard.core import recorder

Patch = tuple[Any, str, Callable[..., Any]]
"""A module or class, the name of a function in it, and what a recording calls in its place."""


def patched(patches: Iterable[Patch]) -> contextlib.AbstractContextManager[None]:
    """Applies `patches`. Other threads go on reaching the real functions."""
    return replaced((x, name, _either(new, getattr(x, name))) for x, name, new in patches)


@contextlib.contextmanager
def replaced(patches: Iterable[Patch]) -> Iterator[None]:
    """Applies `patches` for every thread."""
    with contextlib.ExitStack() as undo:
        for owner, name, new in patches:
            real = getattr(owner, name)
            if name in vars(owner):
                undo.callback(setattr, owner, name, real)
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, new)
        yield


def _either(recorded: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (real if recorder.get() is None else recorded)(*args, **kwargs)
