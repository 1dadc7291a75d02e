"""`seeded`: a function whose random draws depend only on a key."""

import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fshard.sharding.autograd import is_inexact
from fshard.sharding.draws import drawing_from
from fshard.sharding.streaming import Streaming
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError
from fshard.utils.object_graph import named_after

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
    if isinstance(f, Streaming):
        return f.under(seeded)

    @named_after(f)
    def transformed(key: Any, /, *args: Any, **kwargs: Any) -> R:
        _check_key(key)
        with drawing_from(key):
            return f(*args, **kwargs)

    return transformed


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
