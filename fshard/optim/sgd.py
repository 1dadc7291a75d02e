"""Stochastic gradient descent."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.optim.base import LearningRate, Optimizer, elementwise, require
from fshard.utils.errors import FshardError


def sgd(
    lr: LearningRate,
    *,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: float = 0,
    nesterov: bool = False,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Optimizer:
    """`torch.optim.SGD`.

    Args:
        lr, state_dtype: As for `adamw`.
        momentum, dampening, weight_decay, nesterov, maximize: As in torch.

    Returns:
        An optimizer, like that of `adamw`.

    Example:
        >>> sgd = fshard.optim.sgd(0.1, momentum=0.9)
        >>> new_params, moments = sgd.step(params, grads, sgd.init(params))
    """
    for name, value in (("lr", lr), ("momentum", momentum), ("weight_decay", weight_decay)):
        require(name, value)
    if nesterov and (not momentum or dampening):
        raise FshardError("Nesterov momentum needs momentum above 0 and dampening of 0.")

    def directions(p: Tensor, g: Tensor, moments: Sequence[Tensor], number: Tensor) -> list[Tensor]:
        """The direction to move in, then the new moments."""
        g = -g if maximize else g
        g = g + weight_decay * p if weight_decay else g
        if not momentum:
            return [g]
        damped = torch.where(number == 1, g, (1 - dampening) * g) if dampening else g
        buffer = momentum * moments[0] + damped
        return [g + momentum * buffer if nesterov else buffer, buffer]

    def formula(p: Tensor, g: Tensor, moments: Sequence[Tensor], rate: Any, number: Tensor) -> Any:
        direction, *moments = directions(p, g, moments, number)
        return [p - rate * direction, *moments]

    def kernel(p: Tensor, g: Tensor, moments: Sequence[Tensor], rate: Any, number: Tensor) -> None:
        direction, *updated = directions(p, g, moments, number)
        # In 16 bits, `alpha` rounds a shard's last elements otherwise than the rest.
        if isinstance(rate, Tensor) or p.itemsize < 4:
            p.sub_(rate * direction)
        else:
            p.sub_(direction, alpha=rate)
        for moment, value in zip(moments, updated, strict=True):
            moment.copy_(value)

    return elementwise(lr, ["momentum_buffer"] if momentum else [], formula, kernel, state_dtype)
