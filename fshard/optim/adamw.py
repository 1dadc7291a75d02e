"""Adam with decoupled weight decay."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.optim.base import LearningRate, Optimizer, elementwise, require
from fshard.optim.kernels import opaque
from fshard.utils import torch_compat
from fshard.utils.vectors import in_whole_vectors


def adamw(
    lr: LearningRate = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    amsgrad: bool = False,
    maximize: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Optimizer:
    """`torch.optim.AdamW`, by its fused kernel.

    Args:
        lr: A number, a tensor, or a function of the number of steps taken so far.
        betas, eps, weight_decay, amsgrad, maximize: As in torch.
        state_dtype: The dtype in which moments are stored: `torch.bfloat16`, `torch.float32`, or
            by default each parameter's own.

    Returns:
        An optimizer: `init(params)` gives its moments, and `step(params, grads, moments)` new
        parameters and moments.

    Example:
        >>> adamw = fshard.optim.adamw(1e-3)
        >>> new_params, moments = adamw.step(params, grads, adamw.init(params))
    """
    beta1, beta2 = betas
    for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
        require(name, value)
    for beta in betas:
        require("A beta", beta, below=1)

    def formula(p: Tensor, g: Tensor, moments: Sequence[Tensor], rate: Any, number: Tensor) -> Any:
        g = -g if maximize else g
        mean = beta1 * moments[0] + (1 - beta1) * g
        squares = [beta2 * moments[1] + (1 - beta2) * g * g]
        squares += [torch.maximum(moments[2], squares[0])] if amsgrad else []
        # The root has no derivative at zero, which is where an unused parameter stays.
        zero = squares[-1] == 0
        root = torch.where(zero, 0, torch.where(zero, 1, squares[-1]).sqrt())
        direction = mean / (1 - beta1**number) / (root / (1 - beta2**number) ** 0.5 + eps)
        return [p * (1 - rate * weight_decay) - rate * direction, mean, *squares]

    def fused(rate: Any, number: Tensor, *columns: Sequence[Tensor]) -> None:
        reals = [
            [torch.view_as_real(x) if x.is_complex() else x for x in xs if x.numel()]
            for xs in columns
        ]
        if reals[0]:
            in_whole_vectors(functools.partial(update, rate, number), *reals)

    def update(rate: Any, number: Tensor, *columns: Sequence[Tensor]) -> None:
        g, p, mean, square, *most = columns
        torch_compat.fused_adamw_(
            *(p, g, mean, square, most[0] if amsgrad else [], [number] * len(p)),
            lr=rate.item() if isinstance(rate, Tensor) and rate.is_cpu else rate,
            beta1=beta1,
            beta2=beta2,
            weight_decay=weight_decay,
            eps=eps,
            amsgrad=amsgrad,
            maximize=maximize,
        )

    def kernel(p: Tensor, g: Tensor, moments: Sequence[Tensor], rate: Any, number: Tensor) -> None:
        # A GPU reads the rate itself, so that the host need not wait.
        rate = rate.float() if isinstance(rate, Tensor) and not rate.is_cpu else rate
        # Opaque, since the operator's schema wrongly says that it writes the gradient.
        opaque(fused)(p, g, moments, rate, number.float())

    names = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if amsgrad else [])]
    return elementwise(lr, names, formula, kernel, state_dtype)
