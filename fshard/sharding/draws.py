"""Choosing which ranks draw the same random numbers, whatever their generators hold."""

import contextlib
import functools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core.context import effect
from fshard.utils import torch_compat
from fshard.utils.rng_state import default_generators


def new_key(rank: int) -> Tensor:
    """A key that differs by `rank`, even if generators do not. It is drawn and read on the host."""
    with torch_compat.no_transforms():
        return torch.randint(2**62, (), device="cpu") + rank


def seed(key: Any) -> None:
    """Seeds the default generators, now or each time that a plan runs."""
    if isinstance(key, numbers.Integral):
        effect(functools.partial(seed_now, key))
    else:
        effect(seed_now, torch_compat.bare(key) if isinstance(key, Tensor) else key)


@contextlib.contextmanager
def drawing_from(key: Any) -> Iterator[None]:
    """Seeds the default generators, and afterwards leaves them as they were."""
    before = saved_states()
    try:
        seed(key)
        yield
    finally:
        restore(before)


def saved_states() -> list[Tensor]:
    """The states of the default generators, as tensors that a plan reads on each call."""
    with torch_compat.no_transforms():
        return [module.get_rng_state() for module in _modules()]


def restore(states: Sequence[Tensor]) -> None:
    with torch_compat.no_transforms():
        for module, state in zip(_modules(), states, strict=False):
            module.set_rng_state(state)


def _modules() -> list[Any]:
    """`jit` records their `get_rng_state` and `set_rng_state`."""
    return [torch, torch.cuda] if torch.cuda.is_initialized() else [torch]


def seed_now(key: Any) -> None:
    with torch_compat.no_transforms():
        value = int(key) % 2**64
    for generator in default_generators():
        generator.manual_seed(value)
