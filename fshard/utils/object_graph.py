"""Finds what an object or a function holds on to."""

import contextlib
import gc
import types
from collections import deque
from typing import Any

import torch

_OPAQUE = (type, types.ModuleType, types.FrameType, types.CodeType, torch.Tensor, str, bytes)
_MOST_OBJECTS = 200_000


def reachable(start: object, kinds: tuple[type, ...]) -> list[Any]:
    """The instances of `kinds` under `start`, nearest first, among the first 200,000 objects.

    A function holds its closure, its defaults and the globals that it names.
    """
    found, seen, queue = [], {id(start)}, deque([start])
    while queue and len(seen) < _MOST_OBJECTS:
        x = queue.popleft()
        if issubclass(type(x), kinds):
            found.append(x)
        elif not issubclass(type(x), _OPAQUE):
            for member in _held_by(x) if type(x) is types.FunctionType else gc.get_referents(x):
                if id(member) not in seen:
                    seen.add(id(member))
                    queue.append(member)
    return found


def _held_by(function: types.FunctionType) -> list[object]:
    held: list[object] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            held.append(cell.cell_contents)
    if not (function.__module__ or "").startswith(("torch.", "fshard.")):
        names = _names(function.__code__)
        held += [function.__globals__[name] for name in names if name in function.__globals__]
    return held


def _names(code: types.CodeType) -> list[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return [*code.co_names, *(name for names in inner for name in names)]
