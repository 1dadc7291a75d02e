"""`seeded`: a function whose random draws depend only on a key."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fshard.core import effect
from fshard.sharding import is_inexact
from fshard.transforms._common import named_after
from fshard.utils import FshardError, torch_compat
from fshard.utils.rng_state import default_generators

R = TypeVar("R")


def seeded(f: Callable[..., R]) -> Callable[..., R]:
    """Makes a function's random draws depend only on a key.

    Ranks that pass one key draw alike, as dropout on replicated activations must.

    Args:
        f: A function that draws from torch's default generators.

    Returns:
        A function of a key and the arguments of `f`. It draws as after `torch.manual_seed(key)`,
        and leaves the generators as they were. The key is an integer or a 0-d integer tensor, which
        is best kept on the CPU. Under `jit`, a new tensor needs no new recording.

    Example:
        >>> noisy = fshard.seeded(lambda x: torch.dropout(x, 0.5, True))
        >>> torch.equal(noisy(7, x), noisy(torch.tensor(7), x))
        True
    """

    @named_after(f)
    def transformed(key: Any, /, *args: Any, **kwargs: Any) -> R:
        _check_key(key)
        # `jit` records these two functions of each module, so that they run on every call.
        modules: list[Any] = [torch, torch.cuda] if torch.cuda.is_initialized() else [torch]
        with torch_compat.no_transforms():
            states = [module.get_rng_state() for module in modules]
        try:
            if isinstance(key, numbers.Integral):
                effect(functools.partial(_seed, key))
            else:
                effect(_seed, torch_compat.layers(key)[-1] if isinstance(key, Tensor) else key)
            return f(*args, **kwargs)
        finally:
            with torch_compat.no_transforms():
                for module, state in zip(modules, states, strict=True):
                    module.set_rng_state(state)

    return transformed


def _seed(key: Any) -> None:
    with torch_compat.no_transforms():
        seed = int(key) % 2**64
    for generator in default_generators():
        generator.manual_seed(seed)


def _check_key(key: object) -> None:
    if not isinstance(key, Tensor):
        if not isinstance(key, numbers.Integral | torch.SymInt):
            raise FshardError(
                f"A seeded function takes its key first, but got a {type(key).__name__}. "
                "Pass an integer, or a 0-d integer tensor."
            )
    elif key.ndim or is_inexact(key):
        raise FshardError(
            f"A seeded function takes its key first, but got a {key.dtype} tensor of shape "
            f"{tuple(key.shape)}. Pass an integer, or a 0-d integer tensor."
        )
    elif torch_compat.batch_dims(key):
        raise FshardError(
            'vmap cannot map over a key. Pass one key, and give vmap randomness="different".'
        )
