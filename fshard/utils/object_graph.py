"""Finds what an object or a function holds on to."""

import contextlib
import functools
import gc
import types
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_OPAQUE = (type, types.ModuleType, types.FrameType, types.CodeType, torch.Tensor, str, bytes)
_ATOMS = {str, bytes, int, float, bool, types.NoneType}


def reachable(start: object, kinds: tuple[type, ...]) -> list[Any]:
    """The instances of `kinds` under `start`, nearest first.

    A function holds its closure, its defaults and the globals that it names, in modules too.
    """
    found, seen, queue = [], {id(start)}, deque([start])
    while queue:
        x = queue.popleft()
        if issubclass(type(x), kinds):
            found.append(x)
        elif not issubclass(type(x), _OPAQUE):
            for member in _held_by(x) if type(x) is types.FunctionType else gc.get_referents(x):
                if type(member) not in _ATOMS and id(member) not in seen:
                    seen.add(id(member))
                    queue.append(member)
    return found


def _held_by(function: types.FunctionType) -> list[object]:
    held: list[object] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            held.append(cell.cell_contents)
    names = global_names(function)
    held += [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [vars(x) for x in held if isinstance(x, types.ModuleType)]
    return held + [module[name] for module in modules for name in names if name in module]


def global_names(function: types.FunctionType) -> list[str]:
    """The names that may be of globals. None for torch's functions and ours."""
    is_library = (function.__module__ or "").startswith(("torch.", "fshard."))
    return [] if is_library else _names(function.__code__)


def _names(code: types.CodeType) -> list[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return [*code.co_names, *(name for names in inner for name in names)]


F = TypeVar("F", bound=Callable[..., Any])


def named_after(f: Callable[..., Any]) -> Callable[[F], F]:
    """`functools.wraps`, less the attributes: `f` may be a module, or the result of `jit`."""
    return functools.wraps(f, updated=())  # type: ignore[return-value]
