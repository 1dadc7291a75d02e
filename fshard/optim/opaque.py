"""An optimizer's kernel as a single operation of a plan."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fshard.core import effect
from fshard.core.foreach import Foreach


def opaque(update: Callable[..., None]) -> Callable[..., None]:
    """The kernel that runs `update(rate, number, grads, params, *moments)`, which writes in place.

    Those are lists, with a tensor of each leaf that a plan updates at that point.
    """

    def kernel(p: Tensor, g: Tensor, moments: Sequence[Tensor], rate: Any, number: Tensor) -> None:
        shared = [rate, number] if isinstance(rate, Tensor) else [number]
        constants = () if isinstance(rate, Tensor) else (rate,)
        tensors = [*shared, g, p, *moments]
        target = Foreach(update, constants, len(shared), 2 + len(moments))
        effect(target, *tensors, writes=range(len(shared) + 1, len(tensors)))

    return kernel
