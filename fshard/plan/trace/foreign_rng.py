"""Refuses draws from Python's and NumPy's generators, which a plan would repeat on every call.

Draws are observed, with their thread, so that a data loader's are not blamed on the function.
NumPy's `Generator` cannot be patched: those that the function holds are compared by their state.
"""

import contextlib
import functools
import os
import pickle
import random
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from fshard.plan.trace.overrides import Patch, replaced
from fshard.utils import CannotRecordError, reachable

_PYTHONS, _NUMPYS = (cast(Any, module.random).__self__ for module in (random, np.random))
"""The generators behind the functions of each module."""
_BYSTANDERS = ("torch", "sympy", *sys.stdlib_module_names)
"""These draw for their own ends, such as a temporary file's name."""


class _Watch:
    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._seeded: list[random.Random] = []
        self.ours: list[Any] = []
        self.others: list[Any] = []

    def patches(self) -> Iterator[Patch]:
        for name in ("random", "getrandbits"):
            yield random.Random, name, self._noting(getattr(random.Random, name), None)
            yield random, name, self._noting(getattr(random, name), _PYTHONS)
        yield np.random, "__class__", self._numpy()
        yield random, "_urandom", self._noting(os.urandom, os)  # It seeds NumPy's new generators.
        yield random.Random, "seed", self._seeding(random.Random.seed)

    def _numpy(self) -> type:
        """A class for the module `numpy.random`, whose functions are methods of one generator."""

        def attribute(module: types.ModuleType, name: str) -> Any:
            x = types.ModuleType.__getattribute__(module, name)
            draws = getattr(x, "__self__", None) is _NUMPYS and "state" not in name
            return self._noting(x, _NUMPYS) if draws else x

        return type("module", (types.ModuleType,), {"__getattribute__": attribute})

    def _noting(self, real: Callable[..., Any], source: Any) -> Callable[..., Any]:
        def draw(*args: Any, **kwargs: Any) -> Any:
            drawn = source or args[0]
            if threading.get_ident() != self._thread:
                self.others.append(drawn)
            elif drawn not in self._seeded and _called_by_user():
                self.ours.append(drawn)
            return real(*args, **kwargs)

        return draw

    def _seeding(self, real: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(real)
        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            real(generator, a, version)
            if a is not None:  # It would draw the same on every call.
                self._seeded.append(generator)

        return seed


@contextlib.contextmanager
def refusing_foreign_draws(f: Callable[..., Any]) -> Iterator[None]:
    kinds = (random.Random, np.random.Generator, np.random.RandomState)
    held = [_PYTHONS, _NUMPYS, *reachable(f, kinds)]
    before, watch = list(map(_state, held)), _Watch()
    with replaced(list(watch.patches())):
        yield
    moved = [x for x, state in zip(held, before, strict=True) if _state(x) != state]
    if used := watch.ours or [x for x in moved if x not in watch.others]:
        pythons = isinstance(used[0], random.Random)
        whose = "Python's `random`" if pythons else "NumPy's or the system's random generator"
        raise CannotRecordError(
            f"{getattr(f, '__name__', 'The function')} drew from {whose} while jit recorded it, so "
            "every call would repeat that draw. Use torch's generator, or pass the draw as an "
            "argument."
        )


def _called_by_user() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("random", "secrets", "fshard"):
            return package not in _BYSTANDERS and frame.f_code.co_name != "<module>"
    return False


def _state(generator: Any) -> object:
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps((getattr(generator, "getstate", None) or generator.get_state)())
