"""An optimizer's kernel as a single operation of a plan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fshard.core import effect


def opaque(update: Callable[..., None]) -> Callable[..., None]:
    """The kernel that runs `update(rate, number, grad, param, *moments)`, which writes in place."""

    def kernel(p: Tensor, g: Tensor, moments: Sequence[Tensor], rate: Any, number: Tensor) -> None:
        tensors = [number, g, p, *moments]
        if isinstance(rate, Tensor):
            effect(update, rate, *tensors, writes=range(3, 1 + len(tensors)))
        else:
            effect(functools.partial(update, rate), *tensors, writes=range(2, len(tensors)))

    return kernel
