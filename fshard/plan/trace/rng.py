"""Keeps random draws under `jit` what they would have been without it.

Draws from torch's default generators are operators, and are replayed in order. Saving, restoring
and seeding those generators are not, and no mode sees them, so they are patched while recording.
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
import torch
from torch import Tensor

from fshard.core.context import TensorMeta, recorder
from fshard.plan.trace.overrides import Patch, patched, replaced
from fshard.sharding.draws import seed_now
from fshard.utils.errors import CannotRecordError, FshardError, user_frame
from fshard.utils.object_graph import reachable
from fshard.utils.rng_state import generator_states, set_generators

_CPU = torch.device("cpu")


def _generator(at: torch.device) -> torch.Generator:
    return torch.default_generator if at == _CPU else torch.cuda.default_generators[at.index]


def get_state(device: torch.device) -> list[Tensor]:
    return [_generator(device).get_state()]


def set_state(device: torch.device, state: Tensor) -> None:
    _generator(device).set_state(state)


def generators_set_by(target: Any) -> list[str]:
    """The types of device whose generators a recorded operation seeds or restores."""
    function = getattr(target, "func", target)
    if function is set_state:
        return [target.args[0].type]
    if function is seed_now:
        return ["cpu", "cuda"]
    if getattr(function, "__name__", "").startswith("manual_seed"):
        return ["cpu" if function == torch.default_generator.manual_seed else "cuda"]
    return []


def _saving(device: torch.device) -> Tensor:
    active = recorder.get()
    assert active is not None
    blank = TensorMeta((_STATE_BYTES[device.type],), torch.uint8, _CPU)
    return active.call(functools.partial(get_state, device), [], [blank])[0]


def _later(fn: Callable[..., Any], *tensors: Tensor) -> None:
    active = recorder.get()
    assert active is not None
    active.call(fn, tensors)


def _gpu(device: Any = "cuda") -> torch.device:
    index = device if isinstance(device, int) else torch.device(device).index
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


_STATE_BYTES = {"cpu": torch.default_generator.get_state().numel(), "cuda": 16}


def _seeding(module: Any, name: str) -> Patch:
    real = getattr(module, name)
    return module, name, lambda seed: _later(functools.partial(real, int(seed)))


def _restoring(device: torch.device, state: Tensor) -> None:
    _later(functools.partial(set_state, device), state)


class _CpuGenerator:
    """Stands in for the generator that `torch.manual_seed` and its kin use, under any name."""

    def __getattr__(self, name: str) -> Any:
        recorded = _OF_CPU.get(name) if recorder.get() is not None else None
        return recorded or getattr(torch.default_generator, name)


def _seed_cpu(seed: int) -> torch.Generator:
    _later(functools.partial(torch.default_generator.manual_seed, seed))
    return torch.default_generator


def _initial_seed() -> int:
    seed = torch.default_generator.initial_seed()
    _later(functools.partial(_require_seed, user_frame(), seed))
    return seed


def _require_seed(line: str, seed: int) -> None:
    if torch.default_generator.initial_seed() != seed:
        raise FshardError(
            f"{line}: the plan has the seed that this read when it was recorded, and torch has "
            "been seeded since. Pass the seed as an argument."
        )


_OF_CPU: dict[str, Callable[..., Any]] = {
    "initial_seed": _initial_seed,
    "get_state": functools.partial(_saving, _CPU),
    "set_state": functools.partial(_restoring, _CPU),
    "manual_seed": _seed_cpu,
}


def _patches() -> Iterator[Patch]:
    for module in (torch.cuda, torch.cuda.random):
        yield module, "get_rng_state", lambda device="cuda": _saving(_gpu(device))
        yield module, "set_rng_state", lambda x, device="cuda": _restoring(_gpu(device), x)
        yield from (_seeding(module, name) for name in ("manual_seed", "manual_seed_all"))


_RECORDED = list(_patches())


@contextlib.contextmanager
def recorded_generators(f: Callable[..., Any]) -> Iterator[None]:
    """The context in which to record `f`."""
    before = generator_states()
    cpu = torch.random, "default_generator", _CpuGenerator()
    with refusing_foreign_draws(f), patched(_RECORDED), replaced([cpu]):
        yield
    if any(not x.get_state().equal(state) and _was_set(x) for x, state in before):
        set_generators(before)
        raise CannotRecordError(
            f"{getattr(f, '__name__', 'The function')} set the state of torch's generator in a way "
            "that jit cannot record. Call torch.manual_seed or torch.set_rng_state."
        )


def _was_set(moved: torch.Generator) -> bool:
    """Another thread, such as a data loader's, may have drawn. Then only a seeding is telling."""
    others = (x for x in threading.enumerate() if x is not threading.current_thread())
    if moved is not torch.default_generator or all(x.name.startswith("fshard ") for x in others):
        return True
    return moved.get_state().equal(torch.Generator().manual_seed(moved.initial_seed()).get_state())


# Refuses draws from Python's and NumPy's generators, which a plan would repeat on every call.
#
# Draws are observed, with their thread, so that a data loader's are not blamed on the function.
# NumPy's `Generator` cannot be patched: those that the function holds are compared by their state.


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
