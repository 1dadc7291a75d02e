"""Learning rates as functions of the step tensor, so that a change never causes a new recording."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fshard.utils.errors import FshardError


def warmup_cosine(
    peak: float, warmup_steps: int, total_steps: int, *, final: float = 0.0
) -> Callable[[Tensor], Tensor]:
    """A learning rate that rises in equal steps, and then follows half a cosine.

    With `final=peak` it is a warm-up alone, and with no warm-up it is torch's `CosineAnnealingLR`.

    Args:
        peak: The highest rate.
        warmup_steps: How long it rises. The first update already has `peak / warmup_steps`.
        total_steps: When it reaches `final`.
        final: The last rate.

    Returns:
        A function of the step, to pass as an optimizer's `lr`.

    Example:
        >>> fshard.optim.warmup_cosine(1.0, 4, 100)(0).item()
        0.25
    """
    if not (0 <= warmup_steps <= total_steps and peak >= 0 and final >= 0):
        raise FshardError(
            f"Cannot warm up to {peak} in {warmup_steps} of {total_steps} steps and end at "
            f"{final}. Pass rates of 0 or more, and 0 <= warmup_steps <= total_steps."
        )

    def rate(step: Tensor) -> Tensor:
        step = torch.as_tensor(step, dtype=torch.float64)
        progress = ((step - warmup_steps) / max(total_steps - warmup_steps, 1)).clamp(0, 1)
        falling = final + (peak - final) * (1 + torch.cos(math.pi * progress)) / 2
        return torch.where(step < warmup_steps, peak * (step + 1) / max(warmup_steps, 1), falling)

    return rate
