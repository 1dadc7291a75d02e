"""Keeps random draws under `jit` what they would have been without it.

Draws from torch's default generators are operators, and are replayed in order. Saving, restoring
and seeding those generators are not, so the functions that do so are replaced while recording.
Any other generator would have its draw frozen in the plan, and is refused.
"""

import contextlib
import functools
import os
import pickle
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fshard.core import TensorMeta, recorder
from fshard.plan.trace.patches import Patch, patched
from fshard.utils import USE_LAZY, FshardError, reachable
from fshard.utils.rng_state import generator_states, set_generators

_CPU = torch.device("cpu")


def _generator(at: torch.device) -> torch.Generator:
    return torch.default_generator if at == _CPU else torch.cuda.default_generators[at.index]


def get_state(device: torch.device) -> list[Tensor]:
    return [_generator(device).get_state()]


def set_state(device: torch.device, state: Tensor) -> None:
    _generator(device).set_state(state)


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
_seed = random.Random.seed


def _seeding(module: Any, name: str) -> Patch:
    real = getattr(module, name)
    return module, name, lambda seed: _later(functools.partial(real, int(seed)))


def _restoring(device: torch.device, state: Tensor) -> None:
    _later(functools.partial(set_state, device), state)


def _patches() -> Iterator[Patch]:
    for module in (torch, torch.random):
        yield module, "get_rng_state", lambda: _saving(_CPU)
        yield module, "set_rng_state", lambda new_state: _restoring(_CPU, new_state)
        yield _seeding(module, "manual_seed")
    for module in (torch.cuda, torch.cuda.random):
        yield module, "get_rng_state", lambda device="cuda": _saving(_gpu(device))
        yield module, "set_rng_state", lambda x, device="cuda": _restoring(_gpu(device), x)
        yield from (_seeding(module, name) for name in ("manual_seed", "manual_seed_all"))


_RECORDED = list(_patches())


@contextlib.contextmanager
def recorded_generators(f: Callable[..., Any]) -> Iterator[None]:
    """The context in which to record `f`."""
    kinds = (random.Random, np.random.Generator, np.random.RandomState)
    watched = [random, np.random, *reachable(f, kinds)]
    before, torchs = list(map(_state, watched)), generator_states()
    fresh: list[int] = []

    def entropy(count: int) -> bytes:  # NumPy seeds a new generator with this, unless told how.
        fresh.append(count)
        return os.urandom(count)

    def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
        _seed(generator, a, version)
        if a is None and _called_by_user():
            watched.append(generator)
            before.append(_state(generator))

    with patched([*_RECORDED, (random, "_urandom", entropy), (random.Random, "seed", seed)]):
        yield
    name = getattr(f, "__name__", "The function")
    used = [g for g, state in zip(watched, before, strict=True) if _state(g) != state]
    if used or fresh:
        pythons = used and (used[0] is random or isinstance(used[0], random.Random))
        whose = "Python's `random`" if pythons else "NumPy's or the system's random generator"
        raise FshardError(
            f"{name} drew from {whose} while jit recorded it, so every call would repeat that "
            f"draw. Use torch's generator, or pass the draw as an argument. {USE_LAZY}"
        )
    if not all(torch.equal(state, generator.get_state()) for generator, state in torchs):
        set_generators(torchs)
        raise FshardError(
            f"{name} set the state of torch's generator in a way that jit cannot record. "
            f"Call torch.manual_seed or torch.set_rng_state. {USE_LAZY}"
        )


def _called_by_user() -> bool:
    """Python's own modules, such as `tempfile`, and imports make generators for other ends."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("random", "fshard"):
            return package not in sys.stdlib_module_names and frame.f_code.co_name != "<module>"
    return False


def _state(generator: Any) -> object:
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps((getattr(generator, "getstate", None) or generator.get_state)())
